"""What a user's graph declares, read from cuDNN's JSON, and the checks that cuDNN leaves out."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import Format
from dtype_bridge.dtypes.registry import info
from dtype_bridge.graphs.routes.cudnn.known_faults import Feature, attention_features
from dtype_bridge.graphs.runtime.problem import ALIGNMENT
from dtype_bridge.tensors.interop.tensor_spec import describe
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes, ceil_div, holder

_FP8 = "FP8_E4M3", "FP8_E5M2"
_PRODUCTS = "MATMUL", "CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD", "MOE_GROUPED_MATMUL"


def _layout(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    return [(size, stride) for size, stride in zip(shape, strides, strict=True) if size != 1]


class DeclaredTensor(NamedTuple):
    uid: int
    name: str
    format: Format
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    swizzled: bool
    by_value: bool
    is_reduction: bool

    @property
    def _packed_axis(self) -> int:
        """The longest axis with unit stride."""
        return max(
            range(len(self.shape)), key=lambda axis: (self.strides[axis] == 1, self.shape[axis])
        )

    @property
    def overlaps_itself(self) -> bool:
        reach = 1
        for size, stride in sorted(_layout(self.shape, self.strides), key=operator.itemgetter(1)):
            if stride < reach:
                return True
            reach += (size - 1) * stride
        return False

    def allocate(self, device: torch.device) -> Tensor:
        shape, strides = list(self.shape), list(self.strides)
        per_byte = max(8 // self.format.bits, 1)
        if per_byte > 1:  # cuDNN counts 4-bit values where torch counts bytes.
            axis = self._packed_axis
            shape[axis] = ceil_div(shape[axis], per_byte)
            strides = [1 if n == axis else stride // per_byte for n, stride in enumerate(strides)]
        room = torch.empty_strided(shape, strides, dtype=holder(self.format), device=device)
        if self.is_reduction or self.swizzled:  # cuDNN adds to the one, and does not pad the other.
            as_bytes(room).zero_()
        return room

    def checked(self, given: Tensor | QuantizedTensor) -> Tensor:
        """Returns the buffer to bind. cuDNN takes its address, and looks at nothing else."""
        spec, data = describe(given, packed_axis=self._packed_axis), given.data
        fits = _layout(spec.shape, spec.strides) == _layout(self.shape, self.strides)
        if self.swizzled:
            fits = data.is_contiguous() or fits
            fits = fits and data.numel() == math.prod(self.shape)
        if spec.dtype != self.format.data_type or not fits:
            raise ArgumentError(
                f"{self.name} was declared as {self.format.name}{list(self.shape)} with strides "
                f"{list(self.strides)}, but is {info(spec.dtype).name}{list(spec.shape)} with "
                f"strides {list(spec.strides)}."
            )
        if spec.alignment < ALIGNMENT and not self.by_value:
            raise ArgumentError(f"{self.name} is not aligned to {ALIGNMENT} bytes. Pass a clone().")
        return data


class Declared(NamedTuple):
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]
    has_gelu: bool
    multiplies_fp8: bool
    multiplies_float32: bool
    features: frozenset[Feature]


def _check_node(node: dict[str, Any], inputs: dict[str, Any], block_scaled: bool) -> None:
    """Refuses the graphs on which cuDNN would read past the scales or kill the process."""
    if node["tag"] == "BLOCK_SCALE_DEQUANTIZE":
        codes, scale = inputs["X"], inputs["scale"]
        blocks = [1] * (len(codes["dim"]) - len(node["block_size"])) + node["block_size"]
        needed = [ceil_div(size, block) for size, block in zip(codes["dim"], blocks, strict=True)]
        if scale["reordering_type"] == "F8_128x4":
            for axis in (-2, -1):
                tile = 4 if scale["stride"][axis] == 1 else 128
                needed[axis] = ceil_div(needed[axis], tile) * tile
            if scale["dim"][-2:] != needed[-2:]:
                raise ArgumentError(
                    f"The swizzled scales {scale['name']} have dims {scale['dim']}, "
                    f"but whole tiles for {codes['dim']} values are {needed}. "
                    "cudnn_matmul declares them for you."
                )
    if node["tag"] == "MOE_GROUPED_MATMUL" and node.get("mode") == "SCATTER" and block_scaled:
        raise ArgumentError(
            "cuDNN crashes on block-scaled experts with SCATTER. Scatter afterwards."
        )
    has_mx_query = inputs.get("Descale_Q", {}).get("data_type") == "FP8_E8M0"
    if has_mx_query and inputs["Q"]["dim"][2] == 1:
        raise ArgumentError("cuDNN crashes on MXFP8 attention with one query row. Use attention().")


def _features_of(node: dict[str, Any], inputs: dict[str, Any]) -> frozenset[Feature]:
    takes_fp8 = any(tensor["data_type"] in _FP8 for tensor in inputs.values())
    if node["tag"].startswith("SDPA"):
        return attention_features(takes_fp8, inputs["Q"]["dim"][-1], inputs["V"]["dim"][-1])
    if node["tag"] == "MOE_GROUPED_MATMUL" and takes_fp8:
        return frozenset({Feature.FP8_EXPERTS})
    return frozenset()


def _restore_key_layout(key: dict[str, Any]) -> None:
    """The frontend transposes attention's K, which the user declared the other way round."""
    if key["stride"][-1] != 1:
        for field in "dim", "stride":
            *leading, rows, columns = key[field]
            key[field] = [*leading, columns, rows]


def _declared_tensor(spec: dict[str, Any], maker: str | None) -> DeclaredTensor:
    return DeclaredTensor(
        uid=spec["uid"],
        name=spec["name"],
        format=info(spec["data_type"], source="cudnn"),
        shape=tuple(spec["dim"]),
        strides=tuple(spec["stride"]),
        swizzled=spec["reordering_type"] == "F8_128x4",
        by_value=spec["is_pass_by_value"],
        is_reduction=maker == "REDUCTION",
    )


def read(content: dict[str, Any]) -> Declared:
    listed, nodes = content["tensors"], content["nodes"]
    specs = {
        spec["uid"]: spec for spec in (listed.values() if isinstance(listed, dict) else listed)
    }
    makers = {uid: node["tag"] for node in nodes for uid in node["outputs"].values()}
    for spec in specs.values():
        spec.setdefault("name", "")
        if 0 in spec["dim"]:
            raise ArgumentError(f"{spec['name']} is empty, and cuDNN takes no empty tensor.")

    factor_types: set[str] = set()
    features: set[Feature] = set()
    for node in nodes:
        uids = node["inputs"] if isinstance(node["inputs"], dict) else {}
        inputs = {key: specs[uid] for key, uid in uids.items() if uid in specs}
        _check_node(node, inputs, "BLOCK_SCALE_DEQUANTIZE" in makers.values())
        if node["tag"].startswith("SDPA"):
            _restore_key_layout(inputs["K"])
        features |= _features_of(node, inputs)
        if node["tag"] in _PRODUCTS:
            for spec in inputs.values():
                if makers.get(spec["uid"]) != "BLOCK_SCALE_DEQUANTIZE":
                    factor_types.add(spec["data_type"])

    tensors = [
        _declared_tensor(spec, makers.get(uid))
        for uid, spec in specs.items()
        if not spec["is_virtual"] and spec.get("pass_by_value") is None
    ]
    names = [tensor.name for tensor in tensors]
    if "" in names or len(set(names)) < len(names):
        raise ArgumentError(f"Each input and output needs a name of its own, but they are {names}.")
    outputs = [tensor for tensor in tensors if tensor.uid in makers]
    if not outputs:
        raise ArgumentError("The graph has no output. Mark one with set_output(True).")
    for output in outputs:
        if output.overlaps_itself:
            raise ArgumentError(
                f"The output {output.name} has strides {list(output.strides)}, so its values would "
                "share memory. cuDNN copies the strides of an expanded input: pass that input "
                "unexpanded, as cuDNN broadcasts, or give the output strides with set_stride."
            )
    return Declared(
        inputs=[tensor for tensor in tensors if tensor.uid not in makers],
        outputs=outputs,
        has_gelu=any(node.get("mode") == "GELU_FWD" for node in nodes),
        multiplies_fp8=not factor_types.isdisjoint(_FP8),
        multiplies_float32="FLOAT" in factor_types,
        features=frozenset(features),
    )
