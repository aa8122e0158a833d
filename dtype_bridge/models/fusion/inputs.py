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
    if len(by_name) != len(value.users) or not by_name.keys() <= {"quantize_input", *_AROUND_IT}:
        return None
    users = [*by_name["detach"].users] if "detach" in by_name else []
    users += [user for user in value.users if name_of(user) not in _AROUND_IT]
    if len(users) != 1 or users[0].target is not inputs.OPERATOR:
        return None
    (node,) = users
    _, static, text = node.args
    assert isinstance(text, str) and isinstance(static, list)
    how = format_from_text(text)
    own_static = static[: static_count(how.scheme)]
    return QuantizedInput(node, how, own_static, by_name.get("gradient_proxy"), min(value.users))


def _key(node: fx.Node, read_scale: ReadScale) -> tuple[object, ...] | None:
    """Returns what is equal for nodes that compute the same, or None for any other kind of node."""
    if name_of(node) in _AROUND_IT:
        return name_of(node), node.args[0]
    if node.target is operator.getitem and name_of(node.args[0]) == "quantize_input":
        return node.args
    if node.target is not inputs.OPERATOR:
        return None
    x, static, text = node.args
    assert isinstance(static, list)
    values = [read_scale(each) for each in static]
    are_known = None not in values
    return x, text, tuple(values if are_known else static)


def _share(first: fx.Node, second: fx.Node) -> None:
    """Gives the second's products the first's static scales, and has the first compare the two."""
    kept = first.args[1]
    dropped = second.args[1]
    assert isinstance(kept, list) and isinstance(dropped, list)
    products = [user for item in results_of(second).values() for user in item.users]
    for product in products:
        for old, new in zip(dropped, kept, strict=False):
            product.replace_input_with(old, new)
    for scale in dropped:
        if scale > first:  # Only an argument or an attribute has a known value, and those can move.
            first.prepend(scale)
    first.update_arg(1, [*kept, *dropped])


def rewrite(graph: fx.Graph, read_scale: ReadScale) -> None:
    """Drops each quantization that repeats an earlier one, with no write between them."""
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node):
            seen.clear()
        key = _key(node, read_scale)
        if key is None or (first := seen.setdefault(key, node)) is node:
            continue
        if node.target is inputs.OPERATOR:
            _share(first, node)
        replace(node, first)
