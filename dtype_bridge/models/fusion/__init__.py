"""Fuses batch norms and relus into the quantized operators of a compiled or exported graph.

A graph shows every use of a result, for the very call that runs. Nothing is fused in eager mode,
where a hook, another branch or a view may read what lies between two layers.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.nn import functional

from dtype_bridge._compat.torch import compile_with_inductor
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.dtypes.formats import DataType
from dtype_bridge.graphs.runtime.flat_arguments import (
    FlatOperands,
    flatten_operands,
    unflatten_operands,
)
from dtype_bridge.graphs.runtime.torch_operators import TORCH_OPERATORS, wants_gradient
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import with_block
from dtype_bridge.tensors.storage import with_trailing_axes

_ATEN = torch.ops.aten
_CONV = TORCH_OPERATORS["conv"]
_PRODUCTS = [TORCH_OPERATORS[name] for name in ("conv", "conv_transpose", "linear", "matmul")]
_RELUS = torch.relu, functional.relu, "relu", _ATEN.relu.default
_RELUS_IN_PLACE = torch.relu_, "relu_", _ATEN.relu_.default
_IN_ATEN = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"
_IN_FUNCTIONAL = "input", "running_mean", "running_var", "weight", "bias", *_IN_ATEN[5:]
# Each spelling of a batch norm -> the names of its arguments.
_NORMS: dict[object, tuple[str, ...]] = {
    functional.batch_norm: _IN_FUNCTIONAL,
    torch.batch_norm: _IN_ATEN,
    _ATEN.batch_norm.default: _IN_ATEN,
}
_ACTIVATION = 5  # Its place among a product's arguments. The output's dtype and scheme follow.


class _Norm(NamedTuple):
    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    @property
    def needs_gradient(self) -> bool:
        learned = [t for t in (self.weight, self.bias) if t is not None]
        return torch.is_grad_enabled() and any(t.requires_grad for t in learned)


def _operands(arguments: Sequence[Any]) -> list[Any]:
    """Returns the operands among the arguments of a product."""
    operands, _ = unflatten_operands(FlatOperands(*arguments[:3]), with_proxies=True)
    return list(operands)


def conv_with_norm(norm_arguments: Sequence[Any], *arguments: Any) -> list[Tensor]:
    """Runs a convolution with a norm's gain in the weight's scales, and its shift in the bias."""
    norm = _Norm(*norm_arguments)
    x, w, bias, out_scale = _operands(arguments)
    if norm.needs_gradient or wants_gradient(w):
        raise ArgumentError(
            "This graph was fused for inference, so its batch norms get no gradient. Call it "
            "under torch.no_grad(), or fuse it with gradients enabled."
        )
    assert isinstance(w, QuantizedTensor) and not isinstance(bias, QuantizedTensor)
    gain = (norm.running_var.float() + norm.eps).rsqrt()
    if norm.weight is not None:
        gain = gain * norm.weight
    centered = -norm.running_mean if bias is None else bias.float() - norm.running_mean
    shift = centered * gain if norm.bias is None else centered * gain + norm.bias
    scale = w.scale * with_trailing_axes(gain, w.ndim)
    by_channel = w._with(scheme=with_block(w.scheme, -1), axis=tuple(range(1, w.ndim)), scale=scale)
    return _CONV(*flatten_operands((x, by_channel, shift, out_scale)), *arguments[3:])


def _examples(arguments: Any) -> Any:
    """Returns the arguments with the fake tensors that the tracer gave their nodes."""
    return fx.map_arg(arguments, lambda node: node.meta.get("example_value", node.meta.get("val")))


def _result_of(product: fx.Node) -> fx.Node | None:
    """Returns the node of a product's only output, if nothing is fused into the product yet."""
    if product.target not in _PRODUCTS or product.kwargs or len(product.users) != 1:
        return None
    operands = _operands(_examples(product.args[:3]))
    has_epilogue = any(product.args[_ACTIVATION : _ACTIVATION + 4])
    has_only_bias = all(extra is None for extra in operands[3:])  # No residual or output scale.
    (result,) = product.users
    return (
        result if has_only_bias and not has_epilogue and result.target is operator.getitem else None
    )


def _can_take_gain(convolution: fx.Node) -> bool:
    """Whether its input is a batch, and its weight has float32 scales that span whole channels."""
    x, w, *_ = _operands(_examples(convolution.args[:3]))
    if not isinstance(w, QuantizedTensor) or x.ndim != w.ndim or wants_gradient(w):
        return False
    is_by_channel = w.scheme.block == (-1,) and w.axis == tuple(range(1, w.ndim))
    is_by_tensor = not w.scheme.block and not w.batch_dims and w.data.shape == w.shape
    return (
        w.scheme.scale == DataType.FLOAT32
        and not w.scheme.zero_point
        and (is_by_channel or is_by_tensor)
    )


def _follows_at_once(first: fx.Node, second: fx.Node) -> bool:
    """Whether nothing runs between the two nodes, which could write to an operand."""
    node = first.next
    while node is not second and node.op in ("placeholder", "get_attr"):
        node = node.next
    return node is second


def _fold_norm(graph: fx.Graph, convolution: fx.Node, result: fx.Node) -> fx.Node:
    """Returns the node that computes the result now, which is the same one if no norm is folded."""
    users = list(result.users)
    if convolution.target is not _CONV or len(users) != 1 or users[0].target not in _NORMS:
        return convolution
    (norm,) = users
    given = dict(zip(_NORMS[norm.target], norm.args, strict=False)) | dict(norm.kwargs)
    given.setdefault("eps", 1e-5)
    arguments = [given.get(name) for name in _Norm._fields]
    is_frozen = not given.get("training") and given["running_var"] is not None
    if given["input"] is not result or not is_frozen or _Norm(*_examples(arguments)).needs_gradient:
        return convolution
    if not (_can_take_gain(convolution) and _follows_at_once(result, norm)):
        return convolution
    with graph.inserting_before(norm):
        fused = graph.call_function(conv_with_norm, (arguments, *convolution.args))
    norm.prepend(result)
    result.replace_input_with(convolution, fused)
    norm.replace_all_uses_with(result)
    graph.erase_node(norm)
    graph.erase_node(convolution)
    return fused


def _fuse_relu(graph: fx.Graph, product: fx.Node, result: fx.Node) -> None:
    """A relu in place is fused if it is the first use: every later one sees its result anyway."""
    relu = min(result.users, default=None)
    if relu is None or relu.target not in (*_RELUS, *_RELUS_IN_PLACE):
        return
    is_in_place = relu.target in _RELUS_IN_PLACE or any(
        [*relu.args[1:], relu.kwargs.get("inplace")]
    )
    if is_in_place or len(result.users) == 1:
        product.update_arg(_ACTIVATION + (product.target is conv_with_norm), "relu")
        relu.replace_all_uses_with(result)
        graph.erase_node(relu)


def _fuse_in_place(module: fx.GraphModule) -> fx.GraphModule:
    for node in list(module.graph.nodes):
        if (result := _result_of(node)) is not None:
            product = _fold_norm(module.graph, node, result)
            _fuse_relu(module.graph, product, result)
    module.recompile()
    return module


def fuse(program: torch.export.ExportedProgram) -> fx.GraphModule:
    """Returns an exported program's module, with norms and relus fused into our operators.

    A norm is folded only if it is in eval mode, and needs no gradient when this is called.
    """
    if not isinstance(program, torch.export.ExportedProgram):
        raise ArgumentError(
            f"fuse takes what torch.export.export returns, not a {type(program).__name__}. "
            'For a model, use torch.compile(model, backend="dtype_bridge").'
        )
    return _fuse_in_place(program.module())


def backend(module: fx.GraphModule, inputs: list[Any], **settings: Any) -> Callable[..., Any]:
    """What torch.compile calls for backend="dtype_bridge". It fuses, and Inductor does the rest."""
    return compile_with_inductor(_fuse_in_place(module), inputs, **settings)
