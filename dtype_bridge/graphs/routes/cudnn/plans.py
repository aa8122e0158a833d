"""A description as a real cudnn.pygraph, and the plans that cuDNN can build for it."""

import ctypes
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.dtypes.registry import library_type
from dtype_bridge.graphs.cards import Gpu
from dtype_bridge.graphs.routes.cudnn.description import Description, Port

CUBLASLT = 0  # The number of cuDNN's matmul engine that calls cuBLASLt.
BACKEND_SOURCE = "It comes with torch's CUDA build, or with `pip install nvidia-cudnn-cu13`."


class Settings(NamedTuple):
    """torch's switches that a plan depends on."""

    tf32: bool
    deterministic: bool


class Plan(NamedTuple):
    description: Description
    graph: Any
    number: int  # Its place in the graph's list of plans.
    engine: int
    workspace: int  # In bytes.


def current_settings(is_conv: bool) -> Settings:
    owner: Any = torch.backends.cudnn.conv if is_conv else torch.backends.cuda.matmul  # type: ignore[attr-defined]
    deterministic = is_conv and torch.backends.cudnn.deterministic
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return Settings(owner.fp32_precision == "tf32", deterministic)


def frontend() -> Any:
    cudnn = require("cudnn", "nvidia-cudnn-frontend")
    try:
        cudnn.backend_version()
    except (RuntimeError, OSError) as error:
        raise MissingLibraryError(f"libcudnn does not load. {BACKEND_SOURCE}") from error
    return cudnn


def require_driver() -> None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise MissingLibraryError(
            "cuDNN needs libcuda.so.1 to compile kernels, even with no GPU. Run `micromamba create "
            "-y -p DIR -c conda-forge cuda-compat`, and put DIR/cuda-compat on LD_LIBRARY_PATH."
        ) from error


def refusals(*more: type[Exception]) -> tuple[type[Exception], ...]:
    return frontend().cudnnGraphNotSupportedError, RuntimeError, ValueError, *more


def to_pygraph(description: Description, target: Gpu | Any) -> Any:
    """The validated graph, for a described card or for a cuDNN handle."""
    cudnn, float32 = frontend(), library_type(torch.float32)
    where = {"handle": target}
    if isinstance(target, Gpu):
        where = {"device_property": cudnn.create_device_properties(target.properties)}
    # Left unset, these two would follow the operands, and float16 would accumulate in float16.
    graph = cudnn.pygraph(intermediate_data_type=float32, compute_data_type=float32, **where)
    values = {}
    for uid, (port, _) in enumerate(description.inputs, 1):
        tiles = cudnn.tensor_reordering.F8_128x4 if port.swizzled else cudnn.tensor_reordering.NONE
        values[port.name] = graph.tensor(
            list(port.shape), list(port.strides), library_type(port.dtype),
            reordering_type=tiles, name=port.name, uid=uid,
        )  # fmt: skip

    def lay_out(value: Any, port: Port) -> Any:
        return value.set_dim(list(port.shape)).set_stride(list(port.strides))

    for node in description.nodes:
        attributes = node.attributes | {"compute_data_type": library_type(node.compute)}
        if "mode" in attributes:
            attributes["mode"] = getattr(cudnn.reduction_mode, attributes["mode"])
        value = getattr(graph, node.operation)(*map(values.get, node.inputs), **attributes)
        values[node.name] = value.set_data_type(library_type(node.dtype))
        if node.operation.startswith("conv") and description.product_port:
            lay_out(value, description.product_port)
    for uid, (port, name) in enumerate(description.outputs, len(description.inputs) + 1):
        value = lay_out(values[name].set_output(True), port)
        value.set_data_type(library_type(port.dtype)).set_name(port.name).set_uid(uid)
    graph.validate()
    return graph


def plans(description: Description, target: Gpu | Any, settings: Settings) -> Iterator[Plan]:
    """Builds the plans one by one, in the order of cuDNN's heuristics."""
    cudnn = frontend()
    barred = [cudnn.numerical_note.NONDETERMINISTIC] * settings.deterministic
    if description.operand_dtype == "float32" and not settings.tf32:
        barred.append(cudnn.numerical_note.TENSOR_CORE)  # The one note that removes TF32.
    try:
        graph = to_pygraph(description, target)
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        graph.deselect_numeric_notes(barred)
    except refusals():
        return
    for number in range(graph.get_execution_plan_count()):
        try:
            engine = int(re.findall(r"eng(\d+)", graph.get_plan_name_at_index(number))[0])
            if description.cublas_only and engine != CUBLASLT:
                continue
            if engine in description.barred_engines:
                continue
            graph.build_plan_at_index(number)
            workspace = graph.get_workspace_size_plan_at_index(number)
        except refusals(IndexError):  # A barred plan stays in the list, and refuses to build.
            continue
        yield Plan(description, graph, number, engine, workspace)
