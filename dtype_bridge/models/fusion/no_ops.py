"""Removes the nodes that do nothing, which would hide patterns."""

from torch import fx

from dtype_bridge.models.fusion.nodes import are_alike, argument, name_of, replace

CASTS = "to", "float", "type_as"


def _returns_its_input(node: fx.Node) -> bool:
    """Whether the node is a dropout or a cast that returns its input itself."""
    name = name_of(node)
    if name == "dropout":  # It is dropout(input, p, training), and aten calls the last `train`.
        is_training = argument(node, 2, "training", node.kwargs.get("train", True))
        return is_training is False or argument(node, 1, "p") == 0
    # `copy=True` may come by position, so any True is taken for it.
    is_copy = any(each is True for each in (*node.args, *node.kwargs.values()))
    has_format = node.kwargs.get("memory_format") is not None
    keeps_dtype_and_device = name in CASTS and are_alike(node, node.args[0])
    return keeps_dtype_and_device and not (is_copy or has_format)


def rewrite(graph: fx.Graph) -> None:
    """Erases idle dropouts and casts, and what was traced only to read a dtype or strides."""
    for node in list(graph.nodes):
        first_input = node.args[0] if node.args else None
        if not isinstance(first_input, fx.Node):
            continue
        # torch.export asserts the dtype of each tensor that is cast. Only for the graph's inputs
        # can that fail.
        is_known_dtype = (
            name_of(node) == "_assert_tensor_metadata" and first_input.op != "placeholder"
        )
        # A view that nothing uses was made only to look at its strides.
        is_read_for_strides = name_of(node) == "unsqueeze" and not node.users
        if is_known_dtype or is_read_for_strides:
            graph.erase_node(node)
        elif _returns_its_input(node):
            replace(node, first_input)
