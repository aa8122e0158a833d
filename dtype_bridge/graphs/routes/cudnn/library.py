"""cuDNN itself: loading it, and a description as one of its graphs.

A description is our record of a graph's inputs, nodes and outputs. A port is one tensor's name,
type, shape and strides. A described GPU is absent, and known only by its recorded properties.
"""

import ctypes
from typing import Any

import torch

from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.graphs.gpus import Target
from dtype_bridge.graphs.routes.cudnn.description import Description, EnumMember, Node, Port
from dtype_bridge.graphs.routes.cudnn.handles import handle_on

BACKEND_SOURCE = "It comes with torch's CUDA build, or with `pip install nvidia-cudnn-cu13`."


def frontend() -> Any:
    """Returns the `cudnn` module, once it has shown that it can load libcudnn.

    It raises MissingLibraryError if either is missing.
    """
    cudnn = require("cudnn", "nvidia-cudnn-frontend")
    try:
        cudnn.backend_version()
    except (RuntimeError, OSError) as error:
        raise MissingLibraryError(f"libcudnn does not load. {BACKEND_SOURCE}") from error
    return cudnn


def require_driver() -> None:
    """Raises MissingLibraryError unless NVIDIA's driver library loads."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise MissingLibraryError(
            "cuDNN needs libcuda.so.1 to compile kernels, even with no GPU. In a checkout, run "
            "`make driver`. Elsewhere, run "
            "`micromamba create -y -p DIR -c conda-forge cuda-compat`, "
            "and put DIR/cuda-compat on LD_LIBRARY_PATH."
        ) from error


def require_compiler() -> None:
    """Raises MissingLibraryError unless all is here that cuDNN needs to compile a kernel."""
    frontend()
    require_driver()


def blank_graph(target: Target, **options: Any) -> Any:
    """Returns an empty pygraph for a GPU that is present or described. `options` go to cuDNN."""
    cudnn = frontend()
    float32 = library_type(torch.float32)
    gpu = target.nvidia_gpu
    if gpu.properties is None:  # Only a described GPU has properties, so this one is present.
        assert target.device is not None
        options["handle"] = handle_on(target.device.index)
    else:  # Attention asks CUDA for the architecture unless it is told.
        options["device_property"] = cudnn.create_device_properties(gpu.properties)
        options["sm_version"] = gpu.capability // 10  # 900 becomes 90.
    # Left unset, these two would follow the operands, and float16 would accumulate in float16.
    defaults = {"intermediate_data_type": float32, "compute_data_type": float32}
    return cudnn.pygraph(**(defaults | options))


def _laid_out(value: Any, port: Port) -> Any:
    """Gives a node's result the port's type, and its layout if it has one. Returns that result."""
    if port.shape:
        value.set_dim(list(port.shape)).set_stride(list(port.strides))
    if port.swizzled:
        value.set_reordering_type(frontend().tensor_reordering.F8_128x4)
    return value.set_data_type(library_type(port.dtype))


def _attribute(value: object) -> object:
    """Returns an attribute's value as cuDNN takes it."""
    if isinstance(value, EnumMember):
        return getattr(getattr(frontend(), value.enum), value.name)
    return value


def _add_node(graph: Any, node: Node, values: dict[str, Any]) -> None:
    """Adds a node to the pygraph, and its results to `values`.

    `values` maps names to cuDNN's tensors, and has the node's inputs already. `node.operation` is
    the name of a pygraph's method, such as "matmul".
    """
    inputs = [values[name] for name in node.inputs]
    keywords = {key: _attribute(value) for key, value in node.attributes.items()}
    keywords |= {key: values[name] for key, name in node.named_inputs.items()}
    add_operation = getattr(graph, node.operation)
    returned = add_operation(*inputs, **keywords, compute_data_type=library_type(node.compute))
    # cuDNN returns a single result bare, and None for one that the node leaves out.
    results = returned if isinstance(returned, list | tuple) else [returned]
    for port, value in zip(node.results, results, strict=True):
        values[port.name] = None if value is None else _laid_out(value, port)


def _add_input(graph: Any, port: Port, uid: int) -> Any:
    """Adds an input to the pygraph, and returns cuDNN's tensor. With a uid of -1, cuDNN picks."""
    reordering = frontend().tensor_reordering
    return graph.tensor(
        dim=list(port.shape),
        stride=list(port.strides),
        data_type=library_type(port.dtype),
        reordering_type=reordering.F8_128x4 if port.swizzled else reordering.NONE,
        name=port.name,
        uid=uid,
    )


def add_to(
    graph: Any, description: Description, values: dict[str, Any], numbered: bool = True
) -> None:
    """Adds a description's inputs, nodes and outputs to a pygraph.

    `values` maps names to cuDNN's tensors, and is updated in place. Inputs and nodes that it has
    already are skipped. If `numbered`, the inputs get the uids 1, 2, ..., or else cuDNN picks.
    """
    for uid, (port, _source) in enumerate(description.inputs, start=1):
        if port.name not in values:
            values[port.name] = _add_input(graph, port, uid if numbered else -1)
    for node in description.nodes:
        is_added = node.results[0].name in values
        if not is_added:
            _add_node(graph, node, values)
    # The outputs' uids follow the inputs'. `output.value` names the node's result that is written.
    first_output_uid = len(description.inputs) + 1
    for uid, output in enumerate(description.outputs, first_output_uid):
        tensor = values[output.value].set_output(True)
        tensor = _laid_out(tensor, output.port)
        tensor.set_name(output.port.name).set_uid(uid)


def to_pygraph(description: Description, target: Target, overrides: bool = False) -> Any:
    """Returns the validated graph. With `overrides`, it takes its shapes at each call."""
    options = {"is_override_shape_enabled": True} if overrides else {}
    graph = blank_graph(target, **options)
    add_to(graph, description, values={})
    graph.validate()
    return graph


def planned(graph: Any) -> Any:
    """Has cuDNN list the graph's execution plans, and returns the graph.

    Its operation graph has to be built already.
    """
    modes = frontend().heur_mode
    graph.create_execution_plans([modes.A, modes.FALLBACK])
    return graph
