"""A product's epilogue as nodes of its graph, or else as a step in torch after the graph.

The epilogue is what follows the sums: the bias, the activation, the residual, and rounding or
quantizing. A `value` is the name of a tensor in the graph, and a port is its type, shape and
strides. `out_scale` is the caller's scale for the result, staged: `then(f)` has each call apply f
to it, and `value(operands)` gets it in a call. A final step runs in torch, on cuDNN's outputs.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dtype_bridge.graphs.gpus import Ability, Gpu
from dtype_bridge.graphs.ops.epilogue import (
    FP8_OUTPUT_SCHEMES,
    FP8_OUTPUTS,
    NO_EPILOGUE,
    EpilogueOptions,
    ProductOperator,
    is_plain,
    sum_dtype,
    with_fixed_scale,
)
from dtype_bridge.graphs.ops.operands import Operand, compute_dtype
from dtype_bridge.graphs.ops.operator import Output
from dtype_bridge.graphs.routes.cudnn.description import (
    Description,
    EnumMember,
    GraphOutput,
    Port,
    dense_port,
)
from dtype_bridge.graphs.routes.cudnn.staging import Staged
from dtype_bridge.graphs.runtime.problem import Problem
from dtype_bridge.graphs.runtime.route import Fusion
from dtype_bridge.tensors.quantized import assembled
from dtype_bridge.tensors.schemes import PRESETS, Scheme
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import format_of, holder
from dtype_bridge.tensors.swizzle import padded_grid

_FUSED_BLOCK_SCHEMES = [PRESETS[name] for name in ("mxfp8", "mxfp4", "nvfp4")]
_ACTIVATION_NODES = {
    "relu": "relu",
    "gelu": "gelu",
    "gelu_tanh": "gelu_approx_tanh",
    "silu": "swish",
}


def add_activation(graph: Description, options: EpilogueOptions, value: str) -> str:
    """Adds any activation, and returns the name of its result."""
    if options.activation:
        value = graph.node(_ACTIVATION_NODES[options.activation], value)
    # cuBLASLt would take a graph that ends in gelu, and compute the tanh approximation instead.
    # An identity node after the gelu stops it from taking the graph.
    return graph.node("identity", value) if options.activation == "gelu" else value


def _add_block_outputs(
    graph: Description,
    value: str,
    port: Port,
    output: Output,
    scheme: Scheme,
    out_scale: Staged | None,
) -> None:
    """Quantizes `value` in blocks along its rows. The codes and scales are the first outputs.

    `port` is the layout of `value`, [1, rows, columns]. `output` has the shape and dtype that the
    caller gets, and `out_scale` is any global scale. A final step is added, which makes one
    QuantizedTensor of the codes and scales.
    """
    element = format_of(scheme.element)
    scale_format = format_of(scheme.scale)
    (block_size,) = scheme.block
    if out_scale is not None:
        reciprocal_scale = graph.scalar("1/out_scale", out_scale.then(torch.reciprocal), rank=3)
        value = graph.node("mul", value, reciprocal_scale)
    _, rows, columns = port.shape
    # The grid is the matrix of scales. It is swizzled: stored in whole tiles of 128 rows by 4.
    grid_rows, grid_columns = padded_grid(rows, columns // block_size)
    codes_port = port._replace(dtype=element.name)
    scales_port = dense_port(
        "out.scale", scale_format.name, (1, grid_rows, grid_columns), swizzled=True
    )
    codes, scales = graph.call(
        "block_scale_quantize", [value], [codes_port, scales_port], block_size=block_size, axis=2
    )
    # The ports are what cuDNN is told. The shapes below are those of the buffers in torch.
    row_bytes = columns * element.bits // 8
    codes_shape = (*output.shape[:-1], row_bytes)
    # These columns are the next product's K. It reads the scales that pad them too, and one NaN
    # among those would spoil its sums, so the buffer is zeroed.
    pads_k = grid_columns * block_size != columns
    scales_shape = (grid_rows * grid_columns,)
    # `holder` gives the torch dtype in which a format is stored.
    graph.outputs = [
        GraphOutput(codes_port, codes, codes_shape, holder(element)),
        GraphOutput(scales_port, scales, scales_shape, holder(scale_format), is_zeroed=pads_k),
        *graph.outputs,
    ]
    last_axis = len(output.shape) - 1
    spec = QuantizedSpec(scheme, torch.Size(output.shape), last_axis, output.dtype, swizzled=True)

    def assemble(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        data, scale, *amax = buffers  # There is one amax, or none.
        global_scale = None
        if out_scale is not None:
            global_scale = out_scale.value(operands).detach().reshape(()).clone()
        return [assembled(spec, data, scale, global_scale), *amax]

    graph.final_steps.append(assemble)


def _add_amax(graph: Description, value: str, rank: int) -> None:
    """Adds the largest magnitude of `value` as an output."""
    port = dense_port("amax", "float32", (1,) * rank)
    (amax,) = graph.call("reduction", [value], [port], mode=EnumMember("reduction_mode", "AMAX"))
    # cuDNN includes the buffer's old content in the maximum, so the buffer starts at zero.
    graph.outputs.append(GraphOutput(port, amax, shape=(), dtype=torch.float32, is_zeroed=True))


def _without_amax(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
    return buffers[:1]


def add_outputs(
    graph: Description,
    value: str,
    port: Port,
    options: EpilogueOptions,
    output: Output,
    out_scale: Staged | None,
) -> None:
    """Makes `value` the first output, laid out as `port`, and adds any amax.

    `output` has the shape, dtype and scheme that the caller gets. If it has a scheme, this also
    adds the nodes that quantize, and a final step that joins the codes to their scales.
    """
    if out_scale is not None and out_scale.sample is None:  # The call leaves this operand out.
        out_scale = None
    rank = len(port.shape)
    scheme = output.scheme
    # FP8 under one scale is written as its codes. The scale is attached at the end.
    written_dtype = output.dtype if scheme is None else FP8_OUTPUT_SCHEMES.get(scheme, output.dtype)
    # cuBLASLt writes FP8 only if the graph also outputs the amax of the unscaled values. So a
    # matmul (which sets `graph.product`) gets one even if the caller does not want it.
    is_fp8_product = written_dtype in FP8_OUTPUTS and graph.product is not None
    has_amax = options.amax or is_fp8_product
    if has_amax:
        _add_amax(graph, value, rank)
    if scheme is not None and scheme in _FUSED_BLOCK_SCHEMES:
        _add_block_outputs(graph, value, port, output, scheme, out_scale)
        return
    # The rest is for one plain buffer. FP8 is divided by `out_scale`, or by 1 if there is none.
    if written_dtype in FP8_OUTPUTS:
        reciprocal_scale = None if out_scale is None else out_scale.then(torch.reciprocal)
        value = graph.node("mul", value, graph.scalar("1/out_scale", reciprocal_scale, rank))
    elif has_amax:  # `value` feeds the amax node, and cuDNN does not let it be an output too.
        value = graph.node("identity", value)
    port = port._replace(dtype=format_of(written_dtype).name)
    graph.outputs.insert(
        0, GraphOutput(port, value, output.shape, written_dtype, output.memory_format)
    )
    if has_amax and not options.amax:  # Only cuBLASLt asked for it.
        graph.final_steps.append(_without_amax)
    if out_scale is not None:

        def attach_scale(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
            codes, *amax = buffers  # There is one amax, or none.
            return [with_fixed_scale(codes, out_scale.value(operands), output.dtype), *amax]

        graph.final_steps.append(attach_scale)


def add_bare_output(
    graph: Description, value: str, port: Port, factors: Sequence[Operand], shape: tuple[int, ...]
) -> None:
    """Makes the sums the output, for torch to finish."""
    output = Output(shape, sum_dtype(factors, torch.float32))
    add_outputs(graph, value, port, NO_EPILOGUE, output, out_scale=None)


def _can_write(output: Output, has_out_scale: bool, gpu: Gpu) -> bool:
    """Returns whether a graph can write this output itself.

    A tensor-level scale that is not given can be found only once the whole result is there.
    """
    if output.scheme is None:
        return True
    if output.scheme in FP8_OUTPUT_SCHEMES:
        return has_out_scale
    # The rest is for a scheme with blocks. 32 columns are whole blocks in each that can be fused.
    has_whole_blocks = len(output.shape) > 1 and output.shape[-1] % 32 == 0
    knows_scale = has_out_scale or not output.scheme.global_scale
    has_node = output.scheme in _FUSED_BLOCK_SCHEMES and gpu.has(Ability.BLOCK_SCALED)
    return has_node and has_whole_blocks and knows_scale


def _note_on_quantizing(output: Output, has_out_scale: bool, gpu: Gpu) -> str:
    """Returns what to add to the reason of a graph whose result torch finishes.

    That is "" unless the result is quantized.
    """
    if output.scheme is None:
        return ""
    note = " The result is quantized afterwards."
    lacks_global_scale = output.scheme.global_scale and not has_out_scale
    if lacks_global_scale and _can_write(output, has_out_scale=True, gpu=gpu):
        note += " With its global scale as out_scale=, that would be fused."
    return note


def fused_then_unfused(
    problem: Problem, gpu: Gpu, describe: Callable[[bool], Iterator[Description]]
) -> Iterator[Description]:
    """Yields the graphs with the epilogue fused, and then those that leave it to torch.

    `describe(True)` yields the fused graphs. `describe(False)` yields graphs of the bare sums, and
    this function adds to each a final step in which torch applies the epilogue.
    """
    operator = problem.operator
    options = problem.options
    output = problem.outputs[0]
    assert isinstance(operator, ProductOperator)
    # The addends are the bias and the residual, if the call has them.
    addends = [x for x in map(problem.sample_named, operator.addend_names) if x is not None]
    has_out_scale = problem.sample_named("out_scale") is not None
    # A float64 result or bias with operands of fewer bits is torch's to compute.
    has_doubles = any(x.dtype == torch.float64 for x in (output, *addends))
    widens_to_float64 = has_doubles and compute_dtype(problem.factors) != torch.float64
    if _can_write(output, has_out_scale, gpu) and not widens_to_float64:
        yield from describe(True)  # Fused.

    # `is_plain` says that the options ask for no activation, amax or quantized result.
    has_epilogue = addends or not is_plain(options, problem.factors[0])
    # Bare sums are float32, or float64 if the operands are.
    sums_have_output_dtype = output.dtype == sum_dtype(problem.factors, torch.float32)
    if output.dtype == torch.int32 or (sums_have_output_dtype and not has_epilogue):
        return  # torch would have nothing to do.
    operand_count = len(problem.samples)

    def finish(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        # The graph's shared values follow the operator's own operands, and are left out.
        return operator.finish(options, buffers[0], operands[:operand_count])

    for graph in describe(False):  # Unfused.
        graph.name += ", finished by torch"
        graph.fusion = Fusion.PRODUCTS
        graph.reason += _note_on_quantizing(output, has_out_scale, gpu)
        graph.final_steps.append(finish)
        yield graph
