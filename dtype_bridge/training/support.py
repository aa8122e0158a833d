"""check: how a GPU would run the three products of each layer.

They are y = x W^T, dx = dy W and dW = dy^T x. `linear(a, b)` is a b^T, so the last two take
transposes. A cast quantizes x, W or dy. Its result `by_rows` is the quantized tensor, and
`by_columns` is the quantized transpose. All tensors are on meta, so launches are only counted.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor, nn

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.graphs import gpus
from dtype_bridge.graphs.functional import graph, linear
from dtype_bridge.graphs.graph import Graph
from dtype_bridge.graphs.ops.matmul import LINEAR
from dtype_bridge.graphs.routes.cost import cost_of
from dtype_bridge.graphs.support import Support
from dtype_bridge.models.plans.inventory import check_model
from dtype_bridge.models.subclasses import LEFT_OUT
from dtype_bridge.plumbing.tables import aligned_text, alike
from dtype_bridge.tensors.storage import high_precision_dtype
from dtype_bridge.tensors.two_way import BothWays
from dtype_bridge.training.aware import Details, forward_operands
from dtype_bridge.training.casts import Caster, Hardware
from dtype_bridge.training.layers import LayerSettings, settings_of, weight_of
from dtype_bridge.training.recipes import Recipe


class LayerSupport(NamedTuple):
    y: Support
    dx: Support
    dw: Support


class Casts(NamedTuple):
    """The casts of one step of a layer."""

    tensors: int
    launches: int


class _Layer(NamedTuple):
    """All that decides how a layer runs."""

    recipe: Recipe
    details: Details
    out_features: int
    in_features: int
    has_bias: bool
    weight_dtype: torch.dtype
    dtype: torch.dtype


def _product_cells(support: Support) -> list[str]:
    """Returns a product's status, route, launches, staged bytes and reason, as text."""
    costs = [str(support.launches), f"{support.staged_bytes:,}"]
    return [support.status, support.route or "", *costs, support.reason]


def _table_rows(title: str, products: LayerSupport, casts: Casts) -> list[list[str]]:
    """Returns a layer's rows in a Report: one for each product, and one for its casts."""
    return [
        [title, "y", *_product_cells(products.y)],
        ["", "dx", *_product_cells(products.dx)],
        ["", "dW", *_product_cells(products.dw)],
        ["", f"{casts.tensors} casts", "", "", str(casts.launches), "", ""],
    ]


class Report(dict[str, LayerSupport]):
    """The three products of each layer that is on a recipe. It prints as a table."""

    def __init__(self) -> None:
        self.casts: dict[str, Casts] = {}
        self.unquantized: dict[str, str] = {}  # Each of the other layers, with the reason.

    def __repr__(self) -> str:
        """Returns a table of each layer's products and casts, and then the unquantized layers."""
        rows = [["layer", "product", "status", "route", "launches", "staged bytes", "reason"]]
        texts = {name: repr(products) for name, products in self.items()}
        # `alike` groups the layers with equal texts whose names differ only in numbers, such as
        # "layers.0.fc" and "layers.1.fc". Each group is shown once, under one title.
        for title, names in alike(texts):
            first = names[0]
            rows += _table_rows(title, products=self[first], casts=self.casts[first])
        for title, names in alike(self.unquantized):
            reason = self.unquantized[names[0]]
            rows.append([title, "", "unquantized", "", "", "", reason])
        return aligned_text(rows)


class _StepTensors(NamedTuple):
    """A layer's tensors in one training step, on the meta device."""

    x: Tensor
    w: Tensor
    bias: Tensor | None
    dy: Tensor


def _aware_graphs(layer: _Layer, step: _StepTensors, caster: Caster) -> tuple[list[Graph], Casts]:
    """Returns the graphs of y, dx and dW, and the casts' cost, in quantization-aware training.

    Only y has quantized operands there.
    """
    x, w, bias, dy = step
    cast_forward = functools.partial(forward_operands, x, w, caster, layer.details)
    cast_count = 1 if layer.recipe.input is None else 2  # The weight, and perhaps the input.
    casts = Casts(tensors=cast_count, launches=cost_of(cast_forward).launches)
    forward_x, forward_w = cast_forward()
    graphs = [
        graph(linear, forward_x, forward_w, bias),
        graph(linear, dy, w.to(layer.dtype).mT),  # dx = dy W, as `linear(a, b)` is a b^T.
        graph(linear, dy.mT, x.mT),  # dW = dy^T x
    ]
    return graphs, casts


def _quantized_graphs(
    layer: _Layer, step: _StepTensors, caster: Caster
) -> tuple[list[Graph], Casts]:
    """Returns the graphs of y, dx and dW, and the casts, when all three are quantized."""

    def cast_all() -> list[BothWays]:
        """Quantizes x, w and dy, each both by rows and by columns."""
        return [
            caster.input(step.x, both=True),
            caster.weight(step.w, both=True),
            caster.gradient(step.dy, both=True),
        ]

    cast_x, cast_w, cast_dy = cast_all()
    casts = Casts(tensors=3, launches=cost_of(cast_all).launches)
    graphs = [
        graph(linear, cast_x.by_rows, cast_w.by_rows, step.bias, out_dtype=layer.dtype),
        graph(linear, cast_dy.by_rows, cast_w.by_columns, out_dtype=layer.dtype),
        graph(linear, cast_dy.by_columns, cast_x.by_columns, out_dtype=layer.weight_dtype),
    ]
    return graphs, casts


def _check_layer(layer: _Layer, gpu: object, rows: int) -> tuple[LayerSupport, Casts]:
    """Returns how the GPU runs a layer's three products, and what their casts cost.

    `gpu` is a name, a description, or None for the current one. `rows` is the number of tokens.
    """
    empty = functools.partial(torch.empty, dtype=layer.dtype, device="meta")
    step = _StepTensors(
        x=empty(rows, layer.in_features),
        w=empty(layer.out_features, layer.in_features, dtype=layer.weight_dtype),
        bias=empty(layer.out_features) if layer.has_bias else None,
        dy=empty(rows, layer.out_features),
    )
    # `target.gpu` describes that GPU, which decides the form of the casts. The switch only names
    # torch's TF32 setting for matmuls.
    target = gpus.target_for(gpu, LINEAR.tf32_switch)
    caster = Caster(layer.recipe, Hardware.of(target.gpu))
    if layer.recipe.gradient is None:  # Quantization-aware training.
        graphs, casts = _aware_graphs(layer, step, caster)
    else:
        graphs, casts = _quantized_graphs(layer, step, caster)
    # Each graph is one product, and its `check` says how the GPU would run it.
    return LayerSupport(*[product.check(gpu) for product in graphs]), casts


def _layer_description(
    module: nn.Module, settings: LayerSettings, autocast_dtype: torch.dtype | None
) -> _Layer:
    """Returns all that decides how a module runs on its recipe."""
    weight = weight_of(module)
    out_features, in_features = weight.shape
    return _Layer(
        recipe=settings.recipe,
        # The static scales are set to 1, so that layers that differ only in those count as equal.
        details=settings.details.with_unit_scales(),
        out_features=out_features,
        in_features=in_features,
        has_bias=module.bias is not None,
        weight_dtype=weight.dtype,
        dtype=autocast_dtype or weight.dtype,
    )


def check(
    model: nn.Module, gpu: object = None, rows: int = 4096, *, autocast: object = None
) -> Report:
    """Returns how a GPU would run y, dx and dW of each layer, on `rows` tokens.

    The GPU need not be here. `autocast` is the dtype of the autocast that the model will run under.
    Raises ArgumentError if no layer is on a recipe.
    """
    check_model(model)
    if type(rows) is not int or rows < 1:
        raise ArgumentError(f"rows is a whole number from 1 up, not {rows!r}.")
    autocast_dtype = None if autocast is None else high_precision_dtype(autocast, "autocast")
    # Equal layers are checked only once, since each check compiles kernels.
    check_once = functools.cache(lambda layer: _check_layer(layer, gpu, rows))
    report = Report()
    for name, module in model.named_modules():
        if LEFT_OUT in vars(module):  # `convert` left it unquantized, and noted why.
            report.unquantized[name] = vars(module)[LEFT_OUT]
        settings = settings_of(module)
        if settings is not None:
            layer = _layer_description(module, settings, autocast_dtype)
            report[name], report.casts[name] = check_once(layer)
    if not report:
        raise ArgumentError("No layer of the model is on a recipe. Call training.convert first.")
    return report
