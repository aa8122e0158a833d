"""An input that several layers share is quantized once.

`inputs.OPERATOR` is `quantize_input`. Its arguments are a value, a list of static scales, and the
format as text. A gradient proxy is a floating tensor that takes the gradient in place of the codes.
"""

import operator
from collections.abc import Callable, Hashable
from typing import NamedTuple

from torch import fx

from dtype_bridge.models.fusion.nodes import is_barrier, name_of, replace, results_of
from dtype_bridge.tensors import inputs
from dtype_bridge.tensors.inputs import InputFormat, format_from_text, static_count

# The node of a static scale -> its value as the graph is fused, or None if that is not known.
ReadScale = Callable[[fx.Node], float | None]
# Besides quantizing its input, a layer may detach it, and make the proxy that takes its gradient.
_AUTOGRAD_HELPERS = "detach", "gradient_proxy"


class QuantizedInput(NamedTuple):
    """The nodes that quantize a value, where nothing else uses it."""

    node: fx.Node
    how: InputFormat
    static: list[fx.Node]  # The first layer's static scale and any zero point, or none.
    proxy: fx.Node | None
    first: fx.Node  # The earliest of them.


def _only_quantizer(value: fx.Node, detach: fx.Node | None) -> fx.Node | None:
    """Returns the `quantize_input` node that reads a value, directly or after its detach.

    It is None if there is any other reader, besides the value's own detach and gradient proxy.
    """
    readers = [] if detach is None else list(detach.users)
    readers += [user for user in value.users if name_of(user) not in _AUTOGRAD_HELPERS]
    if len(readers) != 1 or readers[0].target is not inputs.OPERATOR:
        return None
    return readers[0]


def only_quantized(value: fx.Node) -> QuantizedInput | None:
    """Returns the nodes that quantize a value, or None if anything else uses it.

    The value may be read by one detach and one gradient proxy. Exactly one `quantize_input` reads
    either the value or that detach, and nothing else reads the detach.
    """
    user_by_name = {name_of(user): user for user in value.users}
    has_repeated_user = len(user_by_name) != len(value.users)
    has_other_user = not user_by_name.keys() <= {"quantize_input", *_AUTOGRAD_HELPERS}
    if has_repeated_user or has_other_user:
        return None
    quantizer = _only_quantizer(value, user_by_name.get("detach"))
    if quantizer is None:
        return None

    _, static_scales, format_text = quantizer.args
    assert isinstance(format_text, str) and isinstance(static_scales, list)
    input_format = format_from_text(format_text)
    return QuantizedInput(
        node=quantizer,
        how=input_format,
        # If several layers share the node, it lists the static scales of all. The first's are used.
        static=static_scales[: static_count(input_format.scheme)],
        proxy=user_by_name.get("gradient_proxy"),
        first=min(value.users),  # Nodes compare by their order in the graph.
    )


def _duplicate_key(node: fx.Node, read_scale: ReadScale) -> tuple[object, ...] | None:
    """Returns a key that is equal for two nodes that do the same step of quantizing an input.

    The steps are a detach, a gradient proxy, `quantize_input`, and taking an item of its result.
    Any other node gives None. Static scales compare by value if all are known, and else by node.
    """
    if name_of(node) in _AUTOGRAD_HELPERS:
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


def _share_static_scales(first: fx.Node, second: fx.Node) -> None:
    """Prepares to drop `second`, a `quantize_input` node that repeats `first`.

    The operators that read `second` are switched to the static scales of `first`. `first` gets the
    scales of both as arguments, so that a run on the CPU raises if they no longer are equal.
    """
    kept_scales = first.args[1]
    dropped_scales = second.args[1]
    assert isinstance(kept_scales, list) and isinstance(dropped_scales, list)
    # `second` returns a list. The operators read the nodes that take its items.
    readers = [user for item in results_of(second).values() for user in item.users]
    for reader in readers:
        for dropped, kept in zip(dropped_scales, kept_scales, strict=False):
            reader.replace_input_with(dropped, kept)
    for scale in dropped_scales:
        # A scale has to be defined before `first`. It is an input or attribute, so it can move up.
        comes_later = scale > first  # Nodes compare by their order in the graph.
        if comes_later:
            first.prepend(scale)
    first.update_arg(1, [*kept_scales, *dropped_scales])


def rewrite(graph: fx.Graph, read_scale: ReadScale) -> None:
    """Drops each quantization that repeats an earlier one, with no write between them."""
    seen: dict[Hashable, fx.Node] = {}
    for node in list(graph.nodes):
        if is_barrier(node):  # It may write to a tensor, or switch a mode such as autocast.
            seen.clear()
        key = _duplicate_key(node, read_scale)  # None unless the node is a step of quantizing.
        if key is None:
            continue
        first = seen.setdefault(key, node)
        if first is node:
            continue
        if node.target is inputs.OPERATOR:
            _share_static_scales(first, node)
        replace(node, first)
