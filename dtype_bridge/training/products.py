"""A linear layer's three products: y = x W^T, dx = dy W and dW = dy^T x.

A recipe says how x, W and dy are quantized, and a Caster does so. A tensor quantized by rows has
its blocks along its last axis. One quantized by columns is its transpose, quantized by rows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dtype_bridge._compat.torch import are_function_transforms_active, is_exporting
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs import functional
from dtype_bridge.graphs.ops.operands import Operand
from dtype_bridge.models.layers.activations import autocast_dtype
from dtype_bridge.tensors.base import tensors_of
from dtype_bridge.tensors.gradients import refusing_gradient
from dtype_bridge.tensors.quantized import QuantizedTensor, assembled
from dtype_bridge.tensors.shards import Cuts
from dtype_bridge.tensors.spec import QuantizedSpec
from dtype_bridge.tensors.storage import as_bytes, check_tensor, format_of, holder
from dtype_bridge.training.aware import Details, forward_operands
from dtype_bridge.training.casts import Caster, Hardware, hardware_of
from dtype_bridge.training.recipes import Recipe, as_recipe


def _product(
    a: Operand | None,
    b: Operand | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    hardware: Hardware,
) -> Tensor:
    """Returns a b^T + bias in this dtype.

    `a` and `b` are never None. Their types allow it because a cast's result by columns is optional.
    """
    assert a is not None and b is not None
    # On an NVIDIA GPU, `linear` picks the back end. Elsewhere "torch" is forced, since the "cpu"
    # back end spends time to avoid a dequantized copy of the weight. That is no use here, where
    # both operands are temporaries anyway.
    route = None if hardware.is_nvidia_gpu else "torch"
    y = functional.linear(a, b, bias, out_dtype=dtype, route=route)
    assert isinstance(y, Tensor)
    return y


def _as_saved_tensors(q: QuantizedTensor | None) -> list[Tensor | None]:
    """Returns q's codes, scales, global scale and zero points, for `save_for_backward`.

    Saved-tensor hooks and checkpointing can handle these plain tensors, whose 8-bit types are
    viewed as bytes. An absent part is None, and so are all four if `q` is.
    """
    parts = [None] * 4 if q is None else tensors_of(q)
    return [None if part is None else as_bytes(part) for part in parts]


def _from_saved_tensors(spec: QuantizedSpec, saved: Sequence[Any]) -> QuantizedTensor:
    """Rebuilds a QuantizedTensor from its four saved tensors. `spec` has its scheme and shape."""
    data, scale, global_scale, zero_point = saved
    # `holder` gives the torch dtype that a format is stored in, which undoes the view as bytes.
    codes_dtype = holder(format_of(spec.scheme.element))
    scale_dtype = holder(format_of(spec.scheme.scale))
    scale = scale.view(scale_dtype)
    zero_point = None if zero_point is None else zero_point.view(codes_dtype)
    return assembled(spec, data.view(codes_dtype), scale, global_scale, zero_point)


class _QuantizedProducts(torch.autograd.Function):
    """It saves only the quantized transposes of x and W."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        caster: Caster,
        wants_dx: bool,
        wants_dw: bool,
    ) -> Tensor:
        """Returns y, from x and W quantized by rows.

        The backward pass needs W quantized by columns for dx, and x quantized by columns for dW.
        Each is made and saved only if that gradient is wanted, and is otherwise None.
        """
        x_rows, x_columns = caster.input(x, both=wants_dw)
        w_rows, w_columns = caster.weight(w, both=wants_dx)
        # Each is saved as four plain tensors. Its spec has the scheme and shape that rebuild it.
        ctx.save_for_backward(*_as_saved_tensors(x_columns), *_as_saved_tensors(w_columns))
        ctx.x_spec = None if x_columns is None else x_columns._spec
        ctx.w_spec = None if w_columns is None else w_columns._spec
        ctx.caster = caster
        ctx.weight_dtype = w.dtype
        ctx.has_bias = bias is not None
        return _product(x_rows, w_rows, bias, x.dtype, caster.hardware)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """Returns dx, dW and the bias's gradient, and None for each of the other arguments.

        Raises ArgumentError for `create_graph=True`.
        """
        creates_graph = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        if creates_graph:
            raise ArgumentError(
                "A quantized backward pass has no gradient of its own, so create_graph=True is not "
                "supported. A recipe with gradient=None has one."
            )
        caster = ctx.caster
        saved = ctx.saved_tensors  # Four of x, and then four of W.
        saved_x = saved[:4]
        saved_w = saved[4:]
        wants_dx = ctx.w_spec is not None  # Each operand was saved only for the other's gradient.
        wants_dw = ctx.x_spec is not None
        dy_rows, dy_columns = caster.gradient(dy, both=wants_dw)
        dx = None
        if wants_dx:  # dy W, as dy (W^T)^T.
            w_columns = _from_saved_tensors(ctx.w_spec, saved_w)
            dx = _product(dy_rows, w_columns, bias=None, dtype=dy.dtype, hardware=caster.hardware)
        dw = None
        if wants_dw:  # dy^T x, as dy^T (x^T)^T, which sums along the tokens.
            x_columns = _from_saved_tensors(ctx.x_spec, saved_x)
            dw = _product(
                dy_columns, x_columns, bias=None, dtype=ctx.weight_dtype, hardware=caster.hardware
            )
        dbias = dy.sum(0) if ctx.has_bias else None
        return dx, dw, dbias, None, None, None


def _exported_product(x: Tensor, w: Tensor, bias: Tensor | None, caster: Caster) -> Tensor:
    """Returns y, which refuses a backward pass: torch.export would lose the quantized one."""
    x_rows, _ = caster.input(x, both=False)
    w_rows, _ = caster.weight(w, both=False)
    y = _product(x_rows, w_rows, bias, x.dtype, caster.hardware)
    reason = (
        "An exported program has no quantized backward pass. Train the model itself, under "
        "torch.compile if you like, or export it on a recipe with gradient=None."
    )
    return refusing_gradient(y, [x, w], reason)


def multiply(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    recipe: Recipe,
    details: Details,
    fused_weights: Sequence[Tensor] = (),
    cuts: Cuts | None = None,
) -> Tensor:
    """Returns x w^T + bias, computed as the recipe says.

    `cuts` says how the weight is sharded: `w` is then this rank's part, and `x` what it multiplies.
    Only quantization-aware training uses `details`, the layer's static scales and rotation, and
    `fused_weights`, the other weights that share a tensor-level scale with w.

    Raises ArgumentError if the shapes or dtypes do not fit, and for a quantized backward pass under
    vmap or torch.func.
    """
    check_tensor(x, "x")
    check_tensor(w, "w")
    if w.dim() != 2 or x.dim() == 0 or x.shape[-1] != w.shape[1]:
        raise ArgumentError(
            f"x [..., in] and w [out, in] cannot be {list(x.shape)} and {list(w.shape)}."
        )
    autocast_to = autocast_dtype(x) if x.is_floating_point() else None
    if autocast_to is not None:  # w is not cast, so it is quantized from all of its precision.
        x = x.to(autocast_to)
        bias = None if bias is None else bias.to(autocast_to)
    elif x.dtype != w.dtype:
        raise ArgumentError(f"x is {x.dtype} and w is {w.dtype}. Cast one, or use torch.autocast.")

    caster = Caster(recipe, hardware_of(x.device), cuts)
    if recipe.gradient is None:  # Quantization-aware training: autograd does the backward pass.
        # Gradients pass straight through these two.
        forward_x, forward_w = forward_operands(x, w, caster, details, fused_weights)
        y = functional.linear(forward_x, forward_w, bias)
        assert isinstance(y, Tensor)
        return y
    if not torch.compiler.is_compiling() and are_function_transforms_active():
        raise ArgumentError("vmap and torch.func take only a recipe with gradient=None.")
    x_matrix = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])  # [tokens, in]
    if is_exporting():
        # torch.export would lose the quantized backward pass, so this y refuses to have one.
        y = _exported_product(x_matrix, w, bias, caster)
    else:
        wants_dx = torch.is_grad_enabled() and x.requires_grad
        wants_dw = torch.is_grad_enabled() and w.requires_grad
        y = _QuantizedProducts.apply(x_matrix, w, bias, caster, wants_dx, wants_dw)
    return y.view(*x.shape[:-1], w.shape[0])


def linear(x: Tensor, w: Tensor, bias: Tensor | None, recipe: Recipe | str) -> Tensor:
    """torch's `linear`, with its output and its gradients computed as the recipe says."""
    return multiply(x, w, bias, as_recipe(recipe), Details())
