"""Questions about the nodes of a graph, whether Dynamo or torch.export has traced it."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from dtype_bridge._compat.torch import HigherOrderOperator, is_erased, is_writing_operator

_OPERATIONS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_AUGMENTED = {getattr(operator, f"i{name}") for name in _OPERATIONS.split()}  # += and its kin.
_VALUES = Tensor, torch.SymInt, torch.SymFloat, torch.SymBool, int, float, tuple, list


def example(argument: Any) -> Any:
    """Returns the fake tensor that the tracer gave a node. A constant is its own example."""
    if not isinstance(argument, fx.Node):
        return argument
    return argument.meta.get("example_value", argument.meta.get("val"))


def name_of(node: object) -> str:
    """Returns the name of the torch function, method or operator that a node calls, or ""."""
    if not isinstance(node, fx.Node) or node.op not in ("call_function", "call_method"):
        return ""
    if isinstance(node.target, str):
        return node.target
    function = getattr(node.target, "overloadpacket", node.target)  # aten.add for aten.add.Tensor.
    module_name = getattr(function, "__module__", None) or ""
    library = module_name.partition(".")[0]
    # "_operator" has Python's `+` and its kin. A user's function called `add` must not pass for it.
    return function.__name__ if library in ("torch", "_operator") else ""


def argument(node: fx.Node, place: int, keyword: str, default: object = None) -> Any:
    """Returns an argument of a call, whether it was given by its place or by its keyword."""
    return node.args[place] if len(node.args) > place else node.kwargs.get(keyword, default)


def is_in_place(node: fx.Node) -> bool:
    """Whether the node writes to one of its arguments."""
    name = name_of(node)
    has_suffix = name.endswith("_") and not name.endswith("__")
    # torch's functional activations and dropouts take `inplace` last.
    is_functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
    has_positional_flag = is_functional and node.args[-1:] == (True,)
    is_flagged = node.kwargs.get("inplace") or has_positional_flag
    # "__i" begins `__iadd__` and its kin.
    is_assignment = node.target in _AUGMENTED or name.startswith(("__i", "setitem", "__setitem"))
    has_out = node.kwargs.get("out") is not None
    return bool(
        has_suffix or is_flagged or is_assignment or has_out or is_writing_operator(node.target)
    )


def is_barrier(node: fx.Node) -> bool:
    """Whether the node may write to a tensor, or switch a mode such as no_grad or autocast."""
    # An assertion gives no value, but it changes nothing either.
    if node.op in ("placeholder", "get_attr") or name_of(node).startswith(("_assert", "_check")):
        return False
    runs_subgraph = isinstance(node.target, HigherOrderOperator)
    if node.op in ("call_module", "output") or runs_subgraph:
        return True
    # A call that gives no value is made for its effect.
    return is_in_place(node) or not isinstance(example(node), _VALUES)


def is_clear_between(first: fx.Node, last: fx.Node) -> bool:
    """Whether no write or mode switch lies between the two, so that `first` can move to `last`."""
    node = first.next
    while node is not last:
        if is_barrier(node):
            return False
        node = node.next
    return True


def only_user(node: fx.Node) -> fx.Node | None:
    """Returns the one node that reads this one, or None if there are none or several."""
    return next(iter(node.users)) if len(node.users) == 1 else None


def are_alike(first: object, second: object) -> bool:
    """Whether two nodes give tensors of the same shape, dtype and device.

    A dynamic size matches only the same symbolic expression.
    """
    a = example(first)
    b = example(second)
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return False
    # Shapes are compared as text, as comparing dynamic sizes would add guards on them.
    return (str(a.shape), a.dtype, a.device) == (str(b.shape), b.dtype, b.device)


def addends_of(node: object) -> tuple[fx.Node, fx.Node] | None:
    """Returns the two tensors that a node adds, if neither is broadcast, cast or scaled."""
    if name_of(node) not in ("add", "add_", "iadd"):
        return None
    assert isinstance(node, fx.Node)
    if len(node.args) != 2 or node.kwargs:  # It may have an `alpha` or an `out`.
        return None
    # Each addend has to have the sum's shape, dtype and device.
    if not all(are_alike(x, node) for x in node.args):
        return None
    first, second = node.args
    assert isinstance(first, fx.Node) and isinstance(second, fx.Node)
    return first, second


def add_node(before: fx.Node, function: Any, arguments: tuple[Any, ...], value: object) -> fx.Node:
    """Inserts a call of `function` just above `before`, and returns the new node.

    `value` stands for its result, as the tracer's fake tensors do for the other nodes.
    """
    with before.graph.inserting_before(before):
        node = before.graph.call_function(function, arguments)
    # Dynamo keeps a node's example under "example_value", and torch.export under "val".
    example_key = "example_value" if "example_value" in before.meta else "val"
    node.meta[example_key] = value
    return node


def erase(node: fx.Node) -> None:
    """Erases a node that nothing uses, and with it whatever only it has used."""
    inputs = node.all_input_nodes
    node.graph.erase_node(node)
    for each in inputs:
        is_computed = each.op in ("call_function", "call_method") and not is_erased(each)
        if is_computed and not each.users and _is_only_a_value(each):
            erase(each)


def _is_only_a_value(node: fx.Node) -> bool:
    """Whether the node does nothing but compute its result."""
    # A batch norm in training updates its statistics, and a random draw moves the generator.
    return not is_barrier(node) and "batch_norm" not in name_of(node) and not node.is_impure()


def replace(node: fx.Node, by: fx.Node) -> None:
    """Makes all users of a node use `by`, and erases it with whatever only it has used."""
    node.replace_all_uses_with(by)
    erase(node)


def hand_over(node: fx.Node, writer: fx.Node) -> None:
    """Makes every user of `node`, other than `writer`, read `writer` instead.

    `writer` changes `node` in place, as `relu_` does, so its later readers see the same values.
    """
    other_users = [user for user in node.users if user is not writer]
    for user in other_users:
        user.replace_input_with(node, writer)


def results_of(node: fx.Node) -> dict[int, fx.Node]:
    """Returns the nodes `node[i]` of a node that gives a list, by their indexes i."""
    items = [user for user in node.users if user.target is operator.getitem]
    return {example(item.args[1]): item for item in items}
