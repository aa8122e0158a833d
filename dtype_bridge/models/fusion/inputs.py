"""An input that several layers share is quantized once."""

import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import fx

from dtype_bridge.models.fusion.nodes import is_barrier, name_of, replace, results_of
from dtype_bridge.tensors import inputs
from dtype_bridge.tensors.inputs import InputFormat, format_from_text, static_count

# The node of a static scale -> its value as the graph is fused, or None if that is not known.
ReadScale = Callable[[fx.Node], float | None]
_AROUND_IT = "detach", "gradient_proxy"  # What else a layer takes of its input.


class QuantizedInput(NamedTuple):
    """The nodes that quantize a value, where nothing else uses it."""

    node: fx.Node
    how: InputFormat
    static: list[fx.Node]  # The first layer's static scale and any zero point, or none.
    proxy: fx.Node | None
    first: fx.Node  # The earliest of them.


def only_quantized(value: fx.Node) -> QuantizedInput | None:
    """Returns the nodes that quantize a value, or None if anything else uses it."""
    by_name = {name_of(user): user for user in value.users}
    has_repeated_user = len(by_name) != len(value.users)
    if has_repeated_user or not by_name.keys() <= {"quantize_input", *_AROUND_IT}:
        return None
    # The value is quantized either after a detach or directly.
    quantizers = [*by_name["detach"].users] if "detach" in by_name else []
    quantizers += [user for user in value.users if name_of(user) not in _AROUND_IT]
    if len(quantizers) != 1 or quantizers[0].target is not inputs.OPERATOR:
        return None
    (node,) = quantizers
    _, static_scales, format_text = node.args
    assert isinstance(format_text, str) and isinstance(static_scales, list)
    how = format_from_text(format_text)
    # Those of any layers that share this quantization follow the first layer's.
    own_static = static_scales[: static_count(how.scheme)]
    return QuantizedInput(node, how, own_static, by_name.get("gradient_proxy"), min(value.users))


def _key(node: fx.Node, read_scale: ReadScale) -> tuple[object, ...] | None:
    """Returns what is equal for nodes that compute the same, or None for any other kind of node.

    Static scales count by their values if all are known, and else by their nodes.
    """
    if name_of(node) in _AROUND_IT:
        return name_of(node), node.args[0]
    if node.target is operator.getitem and name_of(node.args[0]) == "quantize_input":
        return node.args
    if node.target is not inputs.OPERATOR:
        return None
    x, static_scales, format_text = node.args
    assert isinstance(static_scales, list)
    values = [read_scale(each) for each in static_scales]
    are_known = None not in values
    return x, format_text, tuple(values if are_known else static_scales)


def _share(first: fx.Node, second: fx.Node) -> None:
    """Has the products after `second` use the static scales of `first`, an equal quantization.

    `first` is given the scales of both, and raises on the CPU if they come to differ.
    """
    kept_scales = first.args[1]
    dropped_scales = second.args[1]
    assert isinstance(kept_scales, list) and isinstance(dropped_scales, list)
    products = [user for item in results_of(second).values() for user in item.users]
    for product in products:
        for old, new in zip(dropped_scales, kept_scales, strict=False):
            product.replace_input_with(old, new)
    for scale in dropped_scales:
        comes_later = scale > first
        if comes_later:  # Only an argument or an attribute has a known value, and those can move.
            first.prepend(scale)
    first.update_arg(1, [*kept_scales, *dropped_scales])


def rewrite(graph: fx.Graph, read_scale: ReadScale) -> None:
    """Drops each quantization that repeats an earlier one, with no write between them."""
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node):
            seen.clear()
        key = _key(node, read_scale)
        if key is None:
            continue
        first = seen.setdefault(key, node)
        if first is node:
            continue
        if node.target is inputs.OPERATOR:
            _share(first, node)
        replace(node, first)
