"""Exported models in ONNX Runtime on one thread, beside those of its own quantizer.

python benchmarks/onnx_models.py [resnet] [minilm] [smollm2]
"""

import copy
import functools
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import timm
import torch
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from resnet import crops
from texts import SMOL, loaded, windows
from timing import decibels, print_table, race
from torch import Tensor, nn
from transformers import AutoModel

from dtype_bridge import models
from dtype_bridge.integrations.onnx import export

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
KERNELS = "QLinearConv", "MatMulIntegerToFloat", "MatMulNBits"
Quantizer = Callable[[Path, Path], None]


class FirstOutput(nn.Module):
    def __init__(self, model: nn.Module, **options: Any) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x, **self.options)[0]


class Batches(quantization.CalibrationDataReader):
    def __init__(self, images: Tensor) -> None:
        self.left = iter(images.split(1))

    def get_next(self) -> dict[str, Any] | None:
        image = next(self.left, None)
        return None if image is None else {"x": image.numpy()}


def runner(path: Path) -> Callable[[Tensor], Tensor]:
    """ONNX Runtime also writes the graph that it has chosen, as chosen.onnx."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.optimized_model_filepath = str(path.with_name("chosen.onnx"))
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: torch.from_numpy(session.run(None, {"x": x.numpy()})[0])


def row(plain: nn.Module, ours: nn.Module, inputs: Tensor, by_peer: Quantizer) -> list[str]:
    example = inputs[:1]
    with tempfile.TemporaryDirectory() as name:
        own_file, float_file, peer_file = (Path(name, f"{each}.onnx") for each in "abc")
        export(ours, (example,), own_file, input_names=["x"])
        onnx.checker.check_model(own_file, full_check=True)
        file_bytes = sum(file.stat().st_size for file in Path(name).iterdir())
        torch.onnx.export(plain, (example,), float_file, input_names=["x"], verbose=False)
        by_peer(float_file, peer_file)
        run_peers, run_ours = runner(peer_file), runner(own_file)
        chosen = [node.op_type for node in onnx.load(Path(name, "chosen.onnx")).graph.node]
    exact, *outputs = (
        torch.cat([each(x) for x in inputs.split(1)]) for each in (plain, ours, run_ours, run_peers)
    )
    our_time, peers_time = race(*[functools.partial(f, example) for f in (run_ours, run_peers)])
    tensors = {tensor.data_ptr(): tensor.nbytes for tensor in ours.state_dict().values()}
    return [
        *[decibels(exact, y) for y in outputs],
        ", ".join(f"{chosen.count(kernel)} {kernel}" for kernel in KERNELS if kernel in chosen),
        f"{peers_time / our_time:.2f}",
        f"{file_bytes / sum(tensors.values()):.3f}",
    ]


def resnet() -> list[str]:
    plain = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    images = crops("astronaut", "coffee", "immunohistochemistry")
    plan = models.plan(plain, "int8_row", activations="int8")
    ours = models.convert(copy.deepcopy(plain), models.calibrate(plain, plan, images.split(8)))

    def by_peer(source: Path, target: Path) -> None:
        options = {"per_channel": True, "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, target, Batches(images), **options)

    return row(plain, ours, crops("chelsea", "rocket"), by_peer)


def minilm() -> list[str]:
    plain = FirstOutput(AutoModel.from_pretrained(MINILM)).eval()
    ours, tokens = models.convert(copy.deepcopy(plain), "W8A8"), windows(MINILM, "test")[0]

    def by_peer(source: Path, target: Path) -> None:
        quantization.quantize_dynamic(source, target, ["MatMul"], per_channel=True)

    return row(plain, ours, tokens.view(4, 128), by_peer)


def smollm2() -> list[str]:
    plain = FirstOutput(loaded(SMOL), use_cache=False).eval()
    ours, tokens = models.convert(copy.deepcopy(plain), "int4_group"), windows(SMOL, "test")[0]

    def by_peer(source: Path, target: Path) -> None:
        quantizer = MatMulNBitsQuantizer(str(source), block_size=128, is_symmetric=True)
        quantizer.process()
        quantizer.model.save_model_to_file(str(target), use_external_data_format=True)

    return row(plain, ours, tokens[:, :128].view(4, 32), by_peer)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    cases = {
        "ResNet-18, static int8": resnet,
        "MiniLM, W8A8": minilm,
        "SmolLM2, int4_group": smollm2,
    }
    headings = [
        "Model",
        "SQNR in torch",
        "Exported",
        "Its quantizer's",
        "Kernels",
        "Speed",
        "Bytes",
    ]
    chosen = [name for name, case in cases.items() if case.__name__ in sys.argv[1:]] or list(cases)
    print_table(headings, ([name, *cases[name]()] for name in chosen))
