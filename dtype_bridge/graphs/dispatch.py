"""A call goes straight to its runner, unless autograd or a tracer has to see it."""

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs.ops import epilogue as eager
from dtype_bridge.graphs.problem import FP8_OUTPUTS, Operands, Options, output_of
from dtype_bridge.graphs.selection import runner_for
from dtype_bridge.tensors.kernels.operators import define
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled, tensors_of
from dtype_bridge.tensors.schemes import Scheme, to_fields
from dtype_bridge.tensors.storage import TORCH_DTYPES, format_of

_PLAIN = (Tensor, torch.nn.Parameter)


def _flatten(options: Options, operands: Operands) -> tuple[Any, ...]:
    """An operator takes tensors, sizes and strings. Each of a and b takes four of the tensors."""
    tensors, facts = [], []
    sizes = [0]  # Autograd would take an empty list for one of tensors.
    for x in (operands.a, operands.b):
        if isinstance(x, QuantizedTensor):
            tensors += tensors_of(x)
            sizes += x.shape
            scheme = tuple(to_fields(x.scheme).values())
            facts.append((scheme, x.ndim, x.axis, format_of(x.dtype).name, x.swizzled))
        else:
            tensors += [x, None, None, None]
            facts.append(())  # type: ignore[arg-type]
    return str((tuple(options), *facts)), sizes, *tensors, operands.bias, operands.out_scale


@functools.lru_cache(maxsize=1024)
def _parse(spec: str) -> tuple[Options, list[Any]]:
    options, *facts = ast.literal_eval(spec)
    return Options(*options), [fact and (Scheme(*fact[0]), *fact[1:]) for fact in facts]


def _unflatten(spec: str, sizes: list[int], tensors: Sequence[Any]) -> tuple[Options, Operands]:
    options, facts = _parse(spec)
    pair, sizes = [], sizes[1:]
    for own, fact in zip((tensors[:4], tensors[4:8]), facts, strict=True):
        if fact:
            scheme, rank, axis, dtype, swizzled = fact
            shape, sizes = torch.Size(sizes[:rank]), sizes[rank:]
            pair.append(assembled(*own, scheme, shape, axis, TORCH_DTYPES[dtype], swizzled))
        else:
            pair.append(own[0])
    return options, Operands(pair[0], pair[1], *tensors[8:])


def _run(spec: str, sizes: list[int], *tensors: Any) -> list[Tensor]:
    options, operands = _unflatten(spec, sizes, tensors)
    return runner_for(options, operands).run(operands)[: 1 + options.amax]


def _fake(spec: str, sizes: list[int], *tensors: Any) -> list[Tensor]:
    options, operands = _unflatten(spec, sizes, tensors)
    y = output_of(options, operands).empty(operands.a.device)
    return [y, y.new_empty((), dtype=torch.float32)][: 1 + options.amax]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.spec, ctx.sizes, *tensors = inputs
    if output[0].dtype in FP8_OUTPUTS:
        raise ArgumentError(
            "No gradient flows through an FP8 output, and an operand requires one. "
            "Detach it, or call under torch.no_grad()."
        )
    ctx.mark_non_differentiable(*output[1:])
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
    tensors, places = ctx.saved_tensors, (0, 4, 8)
    options, operands = _unflatten(ctx.spec, ctx.sizes, tensors)
    wanted = [tensors[n] is not None and tensors[n].requires_grad for n in places]
    with torch.autocast(grads[0].device.type, enabled=False):
        found = dict(zip(places, eager.gradients(options, operands, grads[0], wanted), strict=True))
    return None, None, *[found.get(n) for n in range(len(tensors))]


_TENSORS = ", ".join(f"Tensor? t{n}" for n in range(10))
_operator = define(f"product(str spec, SymInt[] sizes, {_TENSORS}) -> Tensor[]", _run, _fake)
torch.library.register_autograd("dtype_bridge::product", _backward, setup_context=_save)


def is_watched(operands: Operands) -> bool:
    recording = torch.is_grad_enabled()
    for x in operands:
        x = x.data if isinstance(x, QuantizedTensor) else x
        if x is not None and (
            type(x) not in _PLAIN or (recording and x.requires_grad) or x.is_meta
        ):
            return True
    return is_in_torch_dispatch_mode() or torch._C._is_tracing()


def call(options: Options, operands: Operands) -> Any:
    if torch.compiler.is_compiling() or is_watched(operands):
        results = _operator(*_flatten(options, operands))
    elif forward_ad._current_level >= 0:
        raise ArgumentError("Forward-mode gradients are not supported. Use reverse mode.")
    else:
        results = runner_for(options, operands).run(operands)
    y = results[0]
    if operands.out_scale is not None:
        scale, dtype = operands.out_scale.detach().reshape(()).clone(), operands.a.dtype
        facts = Scheme(y.dtype), y.shape, max(y.dim() - 1, 0)
        dtype = dtype if dtype.itemsize > 1 else torch.float32
        y = assembled(torch.atleast_1d(y), scale, None, None, *facts, dtype, False)
    return (y, results[1]) if options.amax else y
