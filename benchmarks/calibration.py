"""What calibrating from disk holds in memory, and what two ranks make of it."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers
from texts import SMOL, divergence, loaded, windows
from timing import duration, in_new_process, print_table

from dtype_bridge import checkpoints

T5 = "google/flan-t5-small"
PEAK = """
import torch, warnings
from dtype_bridge import checkpoints
warnings.simplefilter("ignore")
tokens = torch.randint(3, 1000, ({samples}, 512), generator=torch.Generator().manual_seed(0))
checkpoints.convert("{source}", "{out}", "int8_row", calibration=tokens)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
ON_RANKS = """
import sys, torch
from dtype_bridge import checkpoints
checkpoints.convert(sys.argv[1], sys.argv[2], "nvfp4", calibration=torch.load(sys.argv[3]))
"""


def peak_bytes(source: object, out: Path, samples: int) -> float:
    (kibibytes,) = in_new_process(PEAK.format(source=source, out=out, samples=samples))
    return 1024 * kibibytes


def bytes_for_each_sample(scratch: Path) -> float:
    few, many = (peak_bytes(T5, scratch / f"t5-{count}", count) for count in (4, 36))
    return (many - few) / 32


def growth_with_depth(scratch: Path) -> float:
    """Returns the growth of the peak, as a share of the weights that are added."""
    peaks, sizes = [], []
    for layers in 4, 64:
        config = transformers.LlamaConfig(
            hidden_size=512, intermediate_size=1536, num_attention_heads=8, num_hidden_layers=layers
        )
        source = scratch / f"llama-{layers}"
        transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(source)
        sizes.append((source / "model.safetensors").stat().st_size)
        peaks.append(peak_bytes(source, scratch / f"llama-{layers}-out", samples=4))
    return (peaks[1] - peaks[0]) / (sizes[1] - sizes[0])


def on_ranks(count: int, scratch: Path) -> list[object]:
    script, tokens, out = scratch / "ranks.py", scratch / "tokens.pt", scratch / f"ranks-{count}"
    script.write_text(ON_RANKS)
    torch.save(windows(SMOL, "calibration"), tokens)
    launch = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={count}"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", script, SMOL, out, tokens]
    start = time.perf_counter()
    one_thread = os.environ | {"OMP_NUM_THREADS": "1"}
    subprocess.run(list(map(str, command)), check=True, capture_output=True, env=one_thread)
    seconds = time.perf_counter() - start
    model = checkpoints.from_pretrained(out, dtype="float32")
    kls = [divergence(loaded(SMOL), model, windows(SMOL, kind)) for kind in ("test", "other")]
    return [count, *[f"{kl:.3f}" for kl in kls], duration(seconds)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        rows = [on_ranks(count, Path(folder)) for count in (1, 2)]
        print_table(["Ranks", "KL, same kind", "KL, other", "Time"], rows)
        # Without this, glibc keeps some 50 MB more in one run than in the next.
        os.environ["MALLOC_MMAP_THRESHOLD_"] = str(128 * 1024)
        per_sample, growth = bytes_for_each_sample(Path(folder)), growth_with_depth(Path(folder))
        print_table(
            ["Peak memory", "Grows by"],
            [
                ["For each sample of flan-t5-small", f"{per_sample / 1e6:.1f} MB"],
                ["From 4 to 64 layers of a Llama", f"{growth:.2f} of the weights added"],
            ],
        )
