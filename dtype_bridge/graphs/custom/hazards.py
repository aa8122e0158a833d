"""What in a user's graph cuDNN would get wrong without a word, or crash on."""

from collections import Counter
from typing import Any

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.custom.declared import overlaps_itself
from dtype_bridge.graphs.custom.reference.block_scales import block_sizes
from dtype_bridge.graphs.custom.reference.graph import CudnnGraph, GraphNode, GraphTensor
from dtype_bridge.graphs.routes.cudnn.known_faults import (
    AttentionTraits,
    Feature,
    attention_features,
)
from dtype_bridge.tensors.storage import ceil_div

_PRODUCTS = "MATMUL", "CONV_FPROP", "CONV_DGRAD", "CONV_WGRAD", "MOE_GROUPED_MATMUL"
# cuDNN takes three times as long to read a graph with each further branch: 2 seconds for these.
_MOST_BRANCHES = 12


def _check_swizzled_scale_dims(node: GraphNode) -> None:
    """Refuses a dequantize node whose swizzled scales are not declared with their padding."""
    codes = node.inputs["input"]
    scales = node.inputs["descale"]
    # The block's size along each axis, such as [1, 1, 32].
    block = block_sizes(node.attributes["block_size"], codes.shape, scales.shape)
    # One scale for each block, and then the last two axes are rounded up to whole tiles.
    full_shape = [ceil_div(length, size) for length, size in zip(codes.shape, block, strict=True)]
    for axis in (-2, -1):
        # A tile is 128 rows by 4 columns, and its columns run along the axis with unit stride.
        tile = 4 if scales.strides[axis] == 1 else 128
        full_shape[axis] = ceil_div(full_shape[axis], tile) * tile
    if list(scales.shape[-2:]) != full_shape[-2:]:
        raise ArgumentError(
            f"The swizzled scales {scales.name} have dims {list(scales.shape)}, but whole tiles "
            f"for {list(codes.shape)} values are {full_shape}. cudnn_matmul declares them for you."
        )


def _check_not_empty(tensors: list[GraphTensor]) -> None:
    """Refuses a tensor that has no dims, or an axis of size 0."""
    for tensor in tensors:
        if not tensor.dims or 0 in tensor.dims:
            raise ArgumentError(f"{tensor.name} is empty, and cuDNN takes no empty tensor.")


def _check_unique_names(tensors: list[GraphTensor]) -> None:
    """Refuses a missing or repeated name, since a call gives and gets its tensors by name."""
    names = [tensor.name for tensor in tensors]
    if "" in names or len(set(names)) < len(names):
        raise ArgumentError(f"Each input and output needs a name of its own, but they are {names}.")


def _check_outputs(outputs: list[GraphTensor]) -> None:
    """Refuses a graph with no output, and an output whose values would overlap in memory."""
    if not outputs:
        raise ArgumentError(
            "The graph has no output. Mark one with cudnn_output or set_output(True)."
        )
    for output in outputs:
        if overlaps_itself(output):
            raise ArgumentError(
                f"The output {output.name} has strides {list(output.strides)}, so its values would "
                "share memory. cuDNN copies the strides of an expanded input: pass that input "
                "unexpanded, as cuDNN broadcasts, or give the output strides with set_stride."
            )


def check_tensors(graph: CudnnGraph) -> None:
    """Raises for declarations that are invalid on any device.

    Those are an empty tensor, swizzled scales without their padding, a missing or repeated name,
    a graph with no output, and an output whose values would overlap in memory.
    """
    tensors = [*graph.inputs, *graph.outputs]
    _check_not_empty(tensors)
    for node in graph.nodes:
        if node.kind == "BLOCK_SCALE_DEQUANTIZE" and node.inputs["descale"].reordering:
            _check_swizzled_scale_dims(node)
    _check_unique_names(tensors)
    _check_outputs(graph.outputs)


def too_many_branches(pygraph: Any) -> str | None:
    """Returns why cuDNN would run out of memory in reading the graph, or None if it would not.

    Its branches are counted as the most nodes that lie at one depth. A node's depth is the number
    of nodes on the longest path from an input to it.
    """
    depth_of_tensor: dict[int, int] = {}  # By uid. The graph's inputs are absent, and count as 0.
    nodes_by_depth: Counter[int] = Counter()
    for node in pygraph.nodes:
        depths = [depth_of_tensor.get(tensor.uid, 0) for tensor in node.inputs.values()]
        depth = max(depths, default=0) + 1
        depth_of_tensor |= {tensor.uid: depth for tensor in node.outputs.values()}
        nodes_by_depth[depth] += 1
    branches = max(nodes_by_depth.values(), default=0)
    if branches <= _MOST_BRANCHES:
        return None
    return f"It has {branches} branches side by side, and cuDNN can read {_MOST_BRANCHES}."


def crash_in(graph: CudnnGraph) -> str | None:
    """Returns why planning the graph would kill the process, or None if it would not."""
    is_block_scaled = any(node.kind == "BLOCK_SCALE_DEQUANTIZE" for node in graph.nodes)
    for node in graph.nodes:
        if is_block_scaled and node.attributes.get("mode") == "SCATTER":
            return "cuDNN crashes on block-scaled experts with SCATTER. Scatter afterwards."
        if node.kind == "SDPA_MXFP8" and node.inputs["q"].shape[2] == 1:
            return "cuDNN crashes on MXFP8 attention with one query row. Use attention()."
    return None


def _traits_of(attention: GraphNode, takes_fp8: bool) -> AttentionTraits:
    """Returns what decides which of cuDNN's known faults apply to an attention node."""
    inputs = attention.inputs
    q, k, v = (inputs[port] for port in "qkv")  # Each is [batch, heads, tokens, size].
    bias = inputs.get("bias")
    has_lengths = bool(attention.attributes.get("use_padding_mask"))
    return AttentionTraits(
        is_fp8=takes_fp8,
        queries=q.shape[2],
        key_size=q.shape[3],
        value_size=v.shape[3],
        has_lengths=has_lengths,
        may_be_empty=has_lengths,
        is_paged=any(port.startswith("paged") for port in inputs),
        has_ragged_queries=q.ragged_offsets is not None,
        has_ragged_keys=k.ragged_offsets is not None or v.ragged_offsets is not None,
        has_float32_bias=bias is not None and bias.format.name == "float32",
        is_backward="dO" in inputs,
    )


def features_of(graph: CudnnGraph) -> frozenset[Feature]:
    """Returns the graph's features for which some of cuDNN's plans are known to be wrong.

    A feature is a trait such as FP8 attention. Only attention (SDPA) and experts have any.
    """
    features: set[Feature] = set()
    for node in graph.nodes:
        takes_fp8 = any(tensor.format.is_fp8 for tensor in node.inputs.values())
        if node.kind.startswith("SDPA"):
            features |= attention_features(_traits_of(node, takes_fp8))
        elif node.kind == "MOE_GROUPED_MATMUL" and takes_fp8:
            features.add(Feature.FP8_EXPERTS)
    return frozenset(features)


def multiplied_types(graph: CudnnGraph) -> set[str]:
    """Returns the names of the formats of all inputs of matmuls, convolutions and experts.

    An input that comes from a block-scale dequantize node is left out.
    """
    factors: list[GraphTensor] = []
    for node in graph.nodes:
        if node.kind in _PRODUCTS:
            factors += node.inputs.values()
    names = set()
    for factor in factors:
        maker = graph.maker_of(factor)
        if maker is None or maker.kind != "BLOCK_SCALE_DEQUANTIZE":
            names.add(factor.format.name)
    return names
