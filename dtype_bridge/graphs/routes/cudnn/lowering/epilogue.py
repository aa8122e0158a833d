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
    Step,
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
    if options.activation == "gelu":
        # cuBLASLt would take a graph that ends in gelu, and compute the tanh approximation instead.
        # An identity node after the gelu stops it from taking the graph.
        value = graph.node("identity", value)
    return value


def _add_division_by_scale(
    graph: Description, value: str, out_scale: Staged | None, rank: int
) -> str:
    """Multiplies `value` by 1 / `out_scale`, or by 1 if there is none. Returns the new name."""
    reciprocal = None if out_scale is None else out_scale.then(torch.reciprocal)
    return graph.node("mul", value, graph.scalar("1/out_scale", reciprocal, rank))


def _assembling_step(output: Output, scheme: Scheme, out_scale: Staged | None) -> Step:
    """Returns the final step that makes one QuantizedTensor of codes and swizzled block scales.

    A copy of any `out_scale` becomes its global scale.
    """
    last_axis = len(output.shape) - 1
    spec = QuantizedSpec(scheme, torch.Size(output.shape), last_axis, output.dtype, swizzled=True)

    def assemble(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        data, scale, *amax = buffers  # There is one amax, or none.
        global_scale = None
        if out_scale is not None:
            global_scale = out_scale.value(operands).detach().reshape(()).clone()
        return [assembled(spec, data, scale, global_scale), *amax]

    return assemble


def _scale_attaching_step(output: Output, out_scale: Staged) -> Step:
    """Returns the final step that makes one QuantizedTensor of FP8 codes and `out_scale`."""

    def attach_scale(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        codes, *amax = buffers  # There is one amax, or none.
        return [with_fixed_scale(codes, out_scale.value(operands), output.dtype), *amax]

    return attach_scale


def _add_block_outputs(
    graph: Description, value: str, port: Port, shape: tuple[int, ...], scheme: Scheme
) -> None:
    """Quantizes `value` in blocks along its rows. The codes and scales become the first outputs.

    `port` is the layout of `value`, [1, rows, columns], and `shape` is the one the caller gets.
    """
    element = format_of(scheme.element)
    scale_format = format_of(scheme.scale)
    (block_size,) = scheme.block
    _, rows, columns = port.shape
    # The grid is the matrix of scales. It is swizzled: stored in whole tiles of 128 rows by 4.
    grid_rows, grid_columns = padded_grid(rows, columns // block_size)

    # The node, and its results as cuDNN is told of them.
    codes_port = port._replace(dtype=element.name)
    scales_port = dense_port(
        "out.scale", scale_format.name, (1, grid_rows, grid_columns), swizzled=True
    )
    codes, scales = graph.call(
        "block_scale_quantize", [value], [codes_port, scales_port], block_size=block_size, axis=2
    )

    # Their buffers in torch. `holder` gives the torch dtype in which a format is stored.
    row_bytes = columns * element.bits // 8
    codes_output = GraphOutput(
        codes_port, codes, shape=(*shape[:-1], row_bytes), dtype=holder(element)
    )
    # These columns are the next product's K. It reads the scales that pad them too, and one NaN
    # among those would spoil its sums, so the buffer is zeroed.
    pads_k = grid_columns * block_size != columns
    scales_output = GraphOutput(
        scales_port,
        scales,
        shape=(grid_rows * grid_columns,),
        dtype=holder(scale_format),
        is_zeroed=pads_k,
    )
    graph.outputs = [codes_output, scales_output, *graph.outputs]


def _add_amax(graph: Description, value: str, rank: int) -> None:
    """Adds the largest magnitude of `value` as an output."""
    port = dense_port("amax", "float32", (1,) * rank)
    (amax,) = graph.call("reduction", [value], [port], mode=EnumMember("reduction_mode", "AMAX"))
    # cuDNN includes the buffer's old content in the maximum, so the buffer starts at zero.
    graph.outputs.append(GraphOutput(port, amax, shape=(), dtype=torch.float32, is_zeroed=True))


def _without_amax(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
    """A final step that drops the amax, which follows the result."""
    return buffers[:1]


def _add_plain_outputs(
    graph: Description,
    value: str,
    port: Port,
    wants_amax: bool,
    output: Output,
    out_scale: Staged | None,
) -> None:
    """Makes `value` the first output, as one buffer of floats or FP8 codes, and adds any amax."""
    rank = len(port.shape)
    written_dtype = output.dtype
    if output.scheme in FP8_OUTPUT_SCHEMES:  # FP8 under one scale is written as its codes.
        written_dtype = FP8_OUTPUT_SCHEMES[output.scheme]
    writes_fp8 = written_dtype in FP8_OUTPUTS
    # cuBLASLt writes FP8 only if the graph also outputs the amax of the unscaled values. So a
    # matmul (which sets `graph.product`) gets one even if the caller does not want it.
    cublas_needs_amax = writes_fp8 and graph.product is not None
    if wants_amax:
        _add_amax(graph, value, rank)
    elif cublas_needs_amax:
        _add_amax(graph, value, rank)
        graph.final_steps.append(_without_amax)

    if writes_fp8:
        value = _add_division_by_scale(graph, value, out_scale, rank)
    elif wants_amax:  # `value` feeds the amax node, and cuDNN does not let it be an output too.
        value = graph.node("identity", value)
    written_port = port._replace(dtype=format_of(written_dtype).name)
    result = GraphOutput(written_port, value, output.shape, written_dtype, output.memory_format)
    graph.outputs.insert(0, result)
    if out_scale is not None:
        graph.final_steps.append(_scale_attaching_step(output, out_scale))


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
    scheme = output.scheme
    if scheme is None or scheme not in _FUSED_BLOCK_SCHEMES:
        _add_plain_outputs(graph, value, port, options.amax, output, out_scale)
        return
    if options.amax:
        _add_amax(graph, value, rank=len(port.shape))
    if out_scale is not None:  # It is the global scale.
        value = _add_division_by_scale(graph, value, out_scale, rank=3)
    _add_block_outputs(graph, value, port, output.shape, scheme)
    graph.final_steps.append(_assembling_step(output, scheme, out_scale))


def add_bare_output(
    graph: Description, value: str, port: Port, factors: Sequence[Operand], shape: tuple[int, ...]
) -> None:
    """Makes the sums the output, for torch to finish."""
    output = Output(shape, sum_dtype(factors, torch.float32))
    add_outputs(graph, value, port, NO_EPILOGUE, output, out_scale=None)


def _can_write_output(output: Output, has_out_scale: bool, gpu: Gpu) -> bool:
    """Returns whether a graph can write this output itself, with any quantizing that it needs.

    A scheme with a tensor-level scale needs the caller's `out_scale`. Without it, that scale could
    be found only once the whole result is there.
    """
    if output.scheme is None:
        return True
    if output.scheme in FP8_OUTPUT_SCHEMES:
        return has_out_scale
    # The rest is for a scheme with blocks. 32 columns are whole blocks in each that can be fused.
    has_whole_blocks = len(output.shape) > 1 and output.shape[-1] % 32 == 0
    knows_scale = has_out_scale or not output.scheme.global_scale
    has_quantize_node = output.scheme in _FUSED_BLOCK_SCHEMES and gpu.has(Ability.BLOCK_SCALED)
    return has_quantize_node and has_whole_blocks and knows_scale


def _note_on_quantizing(output: Output, has_out_scale: bool, gpu: Gpu) -> str:
    """Returns what to add to the reason of a graph whose result torch finishes.

    That is "" unless the result is quantized.
    """
    if output.scheme is None:
        return ""
    note = " The result is quantized afterwards."
    lacks_global_scale = output.scheme.global_scale and not has_out_scale
    if lacks_global_scale and _can_write_output(output, has_out_scale=True, gpu=gpu):
        note += " With its global scale as out_scale=, that would be fused."
    return note


def _addends(problem: Problem) -> list[Operand]:
    """Returns the samples of the bias and the residual, as far as the call has them."""
    assert isinstance(problem.operator, ProductOperator)
    samples = [problem.sample_named(name) for name in problem.operator.addend_names]
    return [sample for sample in samples if sample is not None]


def _widens_to_float64(problem: Problem) -> bool:
    """Returns whether the result or an addend is float64, while the product is not."""
    has_doubles = any(x.dtype == torch.float64 for x in (problem.outputs[0], *_addends(problem)))
    return has_doubles and compute_dtype(problem.factors) != torch.float64


def _leaves_work_after_sums(problem: Problem) -> bool:
    """Returns whether torch would have anything to do to the bare sums."""
    output = problem.outputs[0]
    if output.dtype == torch.int32:  # The result is the exact sums themselves.
        return False
    # `is_plain` says that the options ask for no activation, amax or quantized result.
    if _addends(problem) or not is_plain(problem.options, problem.factors[0]):
        return True
    # Bare sums are float32, or float64 if the operands are.
    return output.dtype != sum_dtype(problem.factors, torch.float32)


def _finishing_step(problem: Problem) -> Step:
    """Returns the final step in which torch applies the whole epilogue to the bare sums."""
    operator = problem.operator
    assert isinstance(operator, ProductOperator)
    options = problem.options
    operand_count = len(problem.samples)

    def finish(buffers: list[Any], operands: Sequence[Any]) -> list[Operand]:
        # The graph's shared values follow the operator's own operands, and are left out.
        return operator.finish(options, buffers[0], operands[:operand_count])

    return finish


def fused_then_unfused(
    problem: Problem, gpu: Gpu, describe: Callable[[bool], Iterator[Description]]
) -> Iterator[Description]:
    """Yields the graphs with the epilogue fused, and then those that leave it to torch.

    `describe(True)` yields the fused graphs. `describe(False)` yields graphs of the bare sums, and
    this function adds to each a final step in which torch applies the epilogue.
    """
    output = problem.outputs[0]
    has_out_scale = problem.sample_named("out_scale") is not None
    can_fuse = _can_write_output(output, has_out_scale, gpu) and not _widens_to_float64(problem)
    if can_fuse:
        yield from describe(True)  # Fused.
    if not _leaves_work_after_sums(problem):  # An unfused graph would only repeat the fused one.
        return
    finish = _finishing_step(problem)
    for graph in describe(False):  # Unfused.
        graph.name += ", finished by torch"
        graph.fusion = Fusion.PRODUCTS
        graph.reason += _note_on_quantizing(output, has_out_scale, gpu)
        graph.final_steps.append(finish)
        yield graph
