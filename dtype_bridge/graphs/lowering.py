"""From a problem and a card to its descriptions, in the order in which to try them."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from dtype_bridge.graphs.ops import conv
from dtype_bridge.graphs.ops import epilogue as eager
from dtype_bridge.graphs.problem import Operands, Options, Output, compute_dtype, is_wide
from dtype_bridge.graphs.routes.cudnn import products as matmul
from dtype_bridge.graphs.routes.cudnn.description import Description, Finish

# On Hopper and the B200, these engines of cuDNN take FP8 and quietly multiply it as float16.
_WIDENING_ENGINES = {9: (7,), 10: (7, 10)}


def is_empty(operands: Operands, output: Output) -> bool:
    """An empty axis must never reach cuDNN, which would divide by it and kill the process."""
    return math.prod(output.shape) == 0 or 0 in operands.a.shape


def _unfused(
    options: Options, samples: Operands, output: Output, card: int
) -> Iterator[Description]:
    """The product alone in cuDNN, and the rest in torch."""
    dtype = compute_dtype(samples)
    if dtype != torch.float64 and not (options.is_conv and any(map(is_wide, samples[:2]))):
        dtype = torch.float32
    if dtype == output.dtype and samples.bias is None and not (options.activation or options.amax):
        return
    bare = options._replace(activation=None, amax=False)
    lower = conv.lower if options.is_conv else matmul.lower
    for graph in lower(bare, Operands(*samples[:2]), output._replace(dtype=dtype), card):

        def finish(
            results: list[Tensor], operands: Operands, first: Finish | None = graph.finish
        ) -> list[Tensor]:
            product = (first(results, operands) if first else results)[0]
            return eager.epilogue(options, output, product, operands)

        graph.finish = finish
        yield graph


def descriptions(
    options: Options, samples: Operands, output: Output, card: int
) -> list[Description]:
    """Native before emulated, and within each, fused before unfused."""
    lower = conv.lower if options.is_conv else matmul.lower
    found: list[Description] = []
    # A float64 result of narrower operands, or a float64 bias, is torch's to compute.
    doubles = {output.dtype, getattr(samples.bias, "dtype", None)} & {torch.float64}
    if not doubles or compute_dtype(samples) == torch.float64:
        found += lower(options, samples, output, card)
    if output.dtype != torch.int32:
        found += _unfused(options, samples, output, card)
    for graph in found:
        if graph.status == "native" and graph.operand_dtype.startswith("float8"):
            graph.barred_engines = _WIDENING_ENGINES.get(card // 100, ())
    return sorted(found, key=lambda graph: graph.status != "native")
