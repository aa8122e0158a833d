"""What each reader of ONNX can run, and the opset that a scheme needs."""

from collections.abc import Iterable
from typing import NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError, suggest
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.storage import format_of

ONNX, ONNX_RUNTIME, TENSORRT = TARGETS = "onnx", "onnxruntime", "tensorrt"
LOWEST_OPSET = 18  # Of torch's exporter.
_OPSET_FOR_BLOCKS = 21
# The first in which DequantizeLinear takes each type.
_OPSETS = {
    "float32": 13,
    "int8": 13,
    "uint8": 13,
    "float8_e4m3fn": 19,
    "float8_e5m2": 19,
    "int4": 21,
    "uint4": 21,
    "float4_e2m1fn": 23,
    "float8_e8m0fnu": 24,
}
_NEWEST_IN_ONNX_RUNTIME = 21  # It has no CPU kernels for the later types.
_TENSORRT_INPUTS = [PRESETS[name] for name in ("int8", "fp8", "mxfp8", "nvfp4")]
_TENSORRT_WEIGHTS = [*_TENSORRT_INPUTS, PRESETS["int8_row"], PRESETS["fp8_row"]]
_WAYS_OUT = {
    ONNX: "Use int8_row, fp8_row, int4_group, mxfp8, mxfp4 or nvfp4.",
    ONNX_RUNTIME: 'Use int8_row, fp8_row or int4_group, or for another runtime, target="onnx".',
    TENSORRT: "Use int8_row, fp8_row, int4_group, mxfp8 or nvfp4 for weights. For inputs, use "
    "mxfp8, or calibrate int8, fp8 or nvfp4.",
}


class SchemeUse(NamedTuple):
    """One use of a scheme, for the weights or the inputs of the module `owner`."""

    owner: str
    scheme: Scheme
    is_input: bool
    is_static: bool = False  # An input's scale is calibrated, and not computed in each call.
    is_matrix: bool = True  # The layer's weight is 2-D. False also for a functional operator.
    has_groups: bool = False  # A grouped transposed convolution's weight, whose rows span two axes.


def target_named(given: object) -> str:
    """Returns the target's name in lower case, and raises for an unknown one."""
    name = str(given).strip().lower()
    if name not in TARGETS:
        raise ArgumentError(f"Unknown target {given!r}. {suggest(name, list(TARGETS))}")
    return name


def _has_blocks(scheme: Scheme) -> bool:
    """Returns whether a scheme's scales are neither one for the tensor nor one for each row."""
    return scheme.block not in ((), (-1,))


def _opset_for(use: SchemeUse) -> int | None:
    """Returns the lowest opset that holds this use of a scheme, or None if none does.

    That is the latest of the opsets that the codes' type, the scales' type and any blocks need.
    """
    scheme = use.scheme
    for_codes = _OPSETS.get(format_of(scheme.element).name)
    for_scales = _OPSETS.get(format_of(scheme.scale).name)
    if for_codes is None or for_scales is None:
        return None
    has_blocks = _has_blocks(scheme) or use.has_groups
    for_layout = _OPSET_FOR_BLOCKS if has_blocks else LOWEST_OPSET
    return max(for_codes, for_scales, for_layout)


def _runs_in_tensorrt(use: SchemeUse) -> bool:
    """Returns whether TensorRT runs this use of a scheme. It takes blocks only for matrices."""
    scheme = use.scheme
    if _has_blocks(scheme) and not use.is_matrix:
        return False
    if use.is_input:
        # All but MXFP8 have a scale for the whole tensor, which has to be calibrated.
        return scheme in _TENSORRT_INPUTS and (use.is_static or scheme == PRESETS["mxfp8"])
    is_int4 = scheme in (Scheme("int4", 64), Scheme("int4", 128))  # The numbers are block sizes.
    return (is_int4 or scheme in _TENSORRT_WEIGHTS) and not use.has_groups


def _runs_in(target: str, use: SchemeUse, opset: int) -> bool:
    """Returns whether the target runs this use of a scheme, which needs `opset`."""
    if target == ONNX_RUNTIME:
        return opset <= _NEWEST_IN_ONNX_RUNTIME
    if target == TENSORRT:
        return _runs_in_tensorrt(use)
    return True


def lowest_opset(uses: Iterable[SchemeUse], target: str) -> int:
    """Returns the lowest opset that holds all the uses. Raises if the target cannot run one."""
    lowest = LOWEST_OPSET
    for use in uses:
        opset = _opset_for(use)
        if opset is None or not _runs_in(target, use, opset):
            role = "inputs" if use.is_input else "weights"
            raise ArgumentError(
                f"{use.owner} has {role} in {use.scheme}, which the target {target!r} cannot run. "
                f"{_WAYS_OUT[target]}"
            )
        lowest = max(lowest, opset)
    return lowest
