"""Adds nodes and initializers to an ONNX graph, and reads those that are there."""

from typing import Any

import numpy as np
import onnx_ir as ir


class GraphEditor:
    """Adds initializers to the graph `root`, and nodes in front of the node `place`."""

    def __init__(self, root: ir.Graph, place: ir.Node) -> None:
        self.root = root
        self.place = place

    def constant(self, name: str, array: np.ndarray[Any, Any]) -> ir.Value:
        """Returns the initializer of this name, and adds it if it is new.

        Tied weights have one name, and so are stored once.
        """
        if name not in self.root.initializers:
            tensor = ir.tensor(np.array(array, order="C", copy=None), name=name)
            self.root.register_initializer(
                ir.Value(
                    name=name,
                    shape=ir.Shape(array.shape),
                    type=ir.TensorType(tensor.dtype),
                    const_value=tensor,
                )
            )
        return self.root.initializers[name]

    def node(self, operator: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        """Adds a node, and returns its first output. `operator` may start with "domain::"."""
        domain, _, name = operator.rpartition("::")
        node = ir.node(name, list(inputs), attributes, domain=domain)
        assert self.place.graph is not None
        self.place.graph.insert_before(self.place, node)
        return node.outputs[0]


def array_of(value: ir.Value | None) -> np.ndarray[Any, Any] | None:
    """Returns a constant's array, and None for any other value."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def sole_reader(value: ir.Value, operator: str) -> ir.Node | None:
    """Returns the node of this type that alone uses the value, or else None."""
    readers = value.consumers()
    is_sole = len(value.uses()) == 1 and not value.is_graph_output()
    return readers[0] if is_sole and readers[0].op_type == operator else None


def producer_of(value: ir.Value | None, *operators: str) -> ir.Node | None:
    """Returns the node that computes the value if it has one of these types, or else None."""
    node = None if value is None else value.producer()
    return node if node is not None and node.op_type in operators else None


def replace(node: ir.Node, value: ir.Value) -> None:
    """Removes a node with one output, whose readers then read `value`."""
    (old,) = node.outputs
    if old.is_graph_output():  # The graph's interface must not change.
        value.name = old.name
        value.type = old.type
        value.shape = old.shape
    old.replace_all_uses_with(value, replace_graph_outputs=True)
    assert node.graph is not None
    node.graph.remove(node, safe=True)
