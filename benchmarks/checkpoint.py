"""Converting SmolLM2's checkpoint to nvfp4, beside compressed-tensors, and the memory it takes."""

import tempfile
import time
from pathlib import Path

import torch
from compressed_tensors import quantization as ct
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from huggingface_hub import snapshot_download
from safetensors.torch import save_file
from timing import duration, in_new_process, print_table
from transformers import AutoModelForCausalLM

from dtype_bridge import checkpoints

PEAK = """
from dtype_bridge import checkpoints
checkpoints.convert("{0}", "{0}-out", "nvfp4", shard_bytes=20_000_000)
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
LOADING = """
from transformers import AutoModelForCausalLM
from dtype_bridge.integrations.transformers import DTypeBridgeConfig
def kibibytes(key):
    return int(next(line.split()[1] for line in open("/proc/self/status") if key in line))
def load():
    config = DTypeBridgeConfig("nvfp4")
    return AutoModelForCausalLM.from_pretrained("{0}", quantization_config=config)
import transformers.models.llama.modeling_llama
before = kibibytes("VmRSS")
model = load()
model.lm_head.weight.max()  # It is mapped from the file, and counts only once it is read.
print(kibibytes("VmHWM") - before, sum(each.nbytes for each in model.parameters()) / 1024)
"""


def by_us(source: str, folder: Path) -> None:
    checkpoints.convert(source, folder, "nvfp4")


@torch.no_grad()
def by_compressed_tensors(source: str, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(source)
    config = ct.QuantizationConfig(config_groups={"NVFP4A16": ["Linear"]}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for layer in [m for m in model.modules() if hasattr(m, "quantization_scheme")]:
        low, high = layer.weight.unflatten(1, (-1, 16)).aminmax(dim=2)
        layer.weight_global_scale.data = second = generate_gparam(low.min(), high.max())
        scale, _ = calculate_qparams(low, high, layer.quantization_scheme.weights, second)
        layer.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


def peak(shards: int, folder: Path) -> list[object]:
    folder.mkdir()
    weight = torch.randn(8192, 4096, dtype=torch.bfloat16)
    for number in range(shards):
        save_file({f"layers.{number}.weight": weight}, folder / f"{number}.safetensors")
    return [shards, f"{in_new_process(PEAK.format(folder))[0] / 1024:.0f} MiB"]


def peak_while_loading(name: str) -> list[object]:
    source = snapshot_download(name, allow_patterns=["model.safetensors", "config.json"])
    original = Path(source, "model.safetensors").stat().st_size / 1024
    added, held = in_new_process(LOADING.format(source))
    return ["SmolLM2 to nvfp4", *[f"{size / 1024:.0f} MiB" for size in (original, held, added)]]


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    source = snapshot_download(name, allow_patterns=["model.safetensors", "config.json", "token*"])
    with tempfile.TemporaryDirectory() as scratch:
        times = []
        for work in (by_us, by_compressed_tensors):
            runs = []
            for number in range(3):
                start = time.perf_counter()
                work(source, Path(scratch, f"{work.__name__}{number}"))
                runs.append(time.perf_counter() - start)
            times.append(sorted(runs)[1])
        row = ["SmolLM2 to nvfp4", *map(duration, times), f"{times[1] / times[0]:.1f}x"]
        print_table(["Checkpoint", "Ours", "compressed-tensors", "Speed-up"], [row])
        rows = [peak(count, Path(scratch, str(count))) for count in (2, 8, 32)]
        print_table(["Shards of 64 MiB", "Peak memory of the process"], rows)
    titles = ["DTypeBridgeConfig", "Unquantized", "Quantized", "Peak memory that loading adds"]
    print_table(titles, [peak_while_loading(name)])
