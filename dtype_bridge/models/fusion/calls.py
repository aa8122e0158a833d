"""A call of one of our operators in a graph, as a record that patterns change and write back.

In a graph, a call has flat arguments: a list of tensors, a list of sizes, and `facts`, which are
integers that describe the operands. Its route names the implementation that the caller asked for.
A product is such a call with one unquantized result. A quantized operand's spec is its scheme and
layout, its leaves are its codes and scales, and its proxy is a float tensor for its gradient.
"""

import dataclasses
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import fx

from dtype_bridge.graphs.ops.operator import AnyOperator
from dtype_bridge.graphs.ops.table import OPERATORS
from dtype_bridge.graphs.runtime import inference_operator
from dtype_bridge.graphs.runtime.flat_arguments import (
    ABSENT,
    PLAIN,
    QUANTIZED,
    flatten_option,
    unflatten_options,
)
from dtype_bridge.graphs.runtime.torch_operators import TORCH_OPERATORS
from dtype_bridge.models.fusion.nodes import add_node, example, only_user, replace
from dtype_bridge.tensors.leaves import leaf_count
from dtype_bridge.tensors.spec import QuantizedSpec, spec_from_numbers, spec_to_numbers

_BY_TARGET = {target: OPERATORS[name] for name, target in TORCH_OPERATORS.items()}


class QuantizedNodes(NamedTuple):
    """A quantized operand as the nodes of a graph."""

    spec: QuantizedSpec  # Its shape is all zeros, since `sizes` may be nodes.
    sizes: tuple[int | fx.Node, ...]
    leaves: tuple[fx.Node, ...]  # The codes, the scales, and any global scale or zero point.
    proxy: fx.Node | None  # The floating tensor that takes its gradient, if it needs one.


OperandNodes = fx.Node | QuantizedNodes


@dataclasses.dataclass(frozen=True)
class GraphCall:
    operator: AnyOperator
    operands: Mapping[str, OperandNodes]  # Those that are given, by name.
    options: Any
    route: str | None = None
    strict: bool = False
    is_inference: bool = False  # Whether it is a call of the operator that has no gradient.

    def with_operands(self, **operands: OperandNodes) -> Self:
        return dataclasses.replace(self, operands={**self.operands, **operands})

    def with_options(self, **options: object) -> Self:
        return dataclasses.replace(self, options=self.options._replace(**options))

    @property
    def has_plain_result(self) -> bool:
        """Whether it returns one tensor as computed: not cast, scaled or quantized, and no amax."""
        is_cast_or_quantized = self.options.out_dtype or self.options.out_scheme
        return not (is_cast_or_quantized or self.options.amax or "out_scale" in self.operands)

    @property
    def ends_at_its_bias(self) -> bool:
        """Whether nothing is done to its result once the bias is added."""
        has_later_step = self.options.activation or "residual" in self.operands
        return self.has_plain_result and not has_later_step


def _unflattened_operands(
    names: Sequence[str], tensors: Sequence[fx.Node], facts: Sequence[int], sizes: Sequence[Any]
) -> dict[str, OperandNodes]:
    """Returns an operator's operands by name, from the flat arguments of its torch operator.

    `facts` has each operand's kind. For a quantized one, its spec and whether it has a gradient
    proxy follow. Each operand takes what it needs from `tensors` and `sizes`, in order. `names` are
    all of the operator's operands, such as "x" and "w". One of the kind ABSENT is left out.
    """
    operands: dict[str, OperandNodes] = {}
    remaining_nodes = iter(tensors)
    remaining_facts = iter(facts)
    remaining_sizes = iter(sizes[1:])  # The first is a filler, so that the list is never empty.
    for name, kind in zip(names, remaining_facts, strict=False):
        if kind == PLAIN:
            operands[name] = next(remaining_nodes)
        elif kind == QUANTIZED:
            # The spec gets zeros for its shape, as the real sizes may be nodes.
            spec = spec_from_numbers(remaining_facts, itertools.repeat(0))
            own_sizes = tuple(itertools.islice(remaining_sizes, len(spec.shape)))
            leaves = tuple(itertools.islice(remaining_nodes, leaf_count(spec.scheme)))
            has_proxy = next(remaining_facts)
            proxy = next(remaining_nodes) if has_proxy else None
            operands[name] = QuantizedNodes(spec, own_sizes, leaves, proxy)
    return operands


def _has_node(arguments: Any) -> bool:
    """Whether any of these arguments, at any depth, is a node and not a constant."""
    nodes: list[fx.Node] = []
    fx.map_arg(arguments, nodes.append)
    return bool(nodes)


def read_call(node: fx.Node) -> GraphCall | None:
    """Returns the call of one of our operators that a node makes, or None for any other node.

    It is None too if an option, or an operand's format, is computed by the graph.
    """
    arguments: Any = node.args
    is_inference = node.target is inference_operator.OPERATOR
    if is_inference:  # That one torch operator stands for all of ours, and its text says which.
        tensors, sizes, text = arguments
        our_operator, facts, route, strict, option_values = inference_operator.from_text(text)
    elif node.op == "call_function" and node.target in _BY_TARGET and not node.kwargs:
        our_operator = _BY_TARGET[node.target]
        tensors, facts, sizes, route, strict, *option_values = arguments
    else:
        return None
    if _has_node([facts, option_values]):
        return None
    operands = _unflattened_operands(our_operator.operand_names, tensors, facts, sizes)
    options = unflatten_options(our_operator, option_values)
    return GraphCall(our_operator, operands, options, route, strict, is_inference)


class ProductCall(NamedTuple):
    """A call of one of our operators that has one unquantized result."""

    node: fx.Node  # It makes the call, and gives a list.
    call: GraphCall
    result: fx.Node  # It takes the one item from that list.


def product_behind(result: object, *operators: AnyOperator) -> ProductCall | None:
    """Returns the call of one of these operators that gives this result and no other, or None.

    An operator returns a list, so `result` is the node that takes the item out of it.
    """
    if not isinstance(result, fx.Node) or result.target is not operator.getitem:
        return None
    node = result.args[0]
    if not isinstance(node, fx.Node) or only_user(node) is not result:
        return None
    call = read_call(node)
    if call is None or call.operator not in operators or not call.has_plain_result:
        return None
    return ProductCall(node, call, result)


def products_in(graph: fx.Graph, *operators: AnyOperator) -> Iterator[ProductCall]:
    """Yields each call of these operators whose one plain result is used."""
    for node in list(graph.nodes):
        if node.users and (product := product_behind(node, *operators)) is not None:
            yield product


def _flat_operands(call: GraphCall) -> tuple[list[fx.Node], list[int], list[int | fx.Node]]:
    """Returns a call's operands as the flat `tensors`, `facts` and `sizes` of its torch operator.

    `facts` are integers. An operand gives its kind, and a quantized one then its spec, and 1 if it
    has a gradient proxy or else 0. It is the inverse of `_unflattened_operands`.
    """
    tensors: list[fx.Node] = []
    facts: list[int] = []
    sizes: list[int | fx.Node] = [0]  # A filler, so that the list is never empty.
    for name in call.operator.operand_names:
        operand = call.operands.get(name)
        if operand is None:
            facts.append(ABSENT)
        elif isinstance(operand, QuantizedNodes):
            proxies = [] if operand.proxy is None else [operand.proxy]
            tensors += [*operand.leaves, *proxies]
            facts += [QUANTIZED, *spec_to_numbers(operand.spec), len(proxies)]
            sizes += operand.sizes
        else:
            tensors.append(operand)
            facts.append(PLAIN)
    return tensors, facts, sizes


def add_call(before: fx.Node, call: GraphCall) -> fx.Node:
    """Adds a node for this call just above `before`, and returns it. `read_call` is its inverse."""
    tensors, facts, sizes = _flat_operands(call)
    operator_name = call.operator.name
    option_values = [flatten_option(value) for value in call.options]
    # `value` is the node's example. Our operators return a list.
    if call.is_inference:
        text = inference_operator.as_text(
            operator_name, facts, call.route, call.strict, option_values
        )
        return add_node(before, inference_operator.OPERATOR, (tensors, sizes, text), value=[])
    arguments = tensors, facts, sizes, call.route, call.strict, *option_values
    return add_node(before, TORCH_OPERATORS[operator_name], arguments, value=[])


def take_item(node: fx.Node, index: int, in_place_of: fx.Node) -> None:
    """Replaces `in_place_of` by item `index` of the list that `node` returns."""
    item = add_node(node.next, operator.getitem, (node, index), value=None)
    item.meta = dict(in_place_of.meta)
    replace(in_place_of, item)


def computed_by(call: GraphCall, last: fx.Node) -> None:
    """Adds `call` to the graph, and replaces the node `last` by the call's one result.

    `last` ends the pattern that is fused. The nodes that only it has used are erased with it.
    """
    if example(last).requires_grad:  # The inference operator has no backward.
        call = dataclasses.replace(call, is_inference=False)
    take_item(add_call(last, call), 0, in_place_of=last)
