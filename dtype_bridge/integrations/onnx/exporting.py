"""Checks a model, traces it, puts its weights in the graph, and writes the file."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import torch
from onnx import helper
from onnx_ir.passes import common as passes
from torch import nn

from dtype_bridge.dtypes.errors import ArgumentError, DTypeBridgeError
from dtype_bridge.integrations.onnx import integer_kernels, targets
from dtype_bridge.integrations.onnx.markers import add_weights
from dtype_bridge.integrations.onnx.targets import ONNX_RUNTIME, SchemeUse
from dtype_bridge.integrations.onnx.tracing import MARKERS, QdqExporter
from dtype_bridge.models.layers.kv_cache import scales_of
from dtype_bridge.models.layers.storage import ordinary_dtype, stored_weights
from dtype_bridge.models.onnx.exporter import using
from dtype_bridge.models.onnx.layers import check_exportable
from dtype_bridge.models.static.replay import SCRIPT
from dtype_bridge.plumbing.module_names import shown
from dtype_bridge.tensors.schemes import PRESETS, Scheme

# Of torch.onnx.export's options, those that are for saving -> their defaults.
_SAVING_OPTIONS = {"external_data": True, "keep_initializers_as_inputs": False}


def _layer_uses(module: nn.Module, owner: str) -> Iterator[SchemeUse]:
    """Yields the schemes of a converted layer's weights and inputs. `owner` names it in errors.

    Raises if the layer cannot be exported.
    """
    for stored in stored_weights(module).values():
        check_exportable(stored)
        # The plan for this weight. Its `activations` is the scheme of the layer's input, or None.
        entry = stored.entry
        is_matrix = len(stored.shape) == 2
        if isinstance(entry.scheme, Scheme):
            has_groups = entry.held_groups > 1  # Only in a grouped transposed convolution.
            yield SchemeUse(
                owner, entry.scheme, is_input=False, is_matrix=is_matrix, has_groups=has_groups
            )
        if entry.activations is not None:
            yield SchemeUse(
                owner,
                entry.activations,
                is_input=True,
                is_static=entry.is_static,
                is_matrix=is_matrix,
            )


def _operator_uses(module: nn.Module, owner: str) -> Iterator[SchemeUse]:
    """Yields the schemes of the functional operators that are quantized in a module's forward."""
    # A module's script is calibration's record of those operators. Most modules have none.
    script = vars(module).get(SCRIPT)
    if script is None:
        return
    for operator, _ in script.operators.values():  # Each is a plan, and where its scales start.
        yield SchemeUse(owner, operator.activations, is_input=True, is_static=True, is_matrix=False)
        if operator.scheme is not None:
            yield SchemeUse(owner, operator.scheme, is_input=False, is_matrix=False)


def _scheme_uses(model: nn.Module) -> Iterator[SchemeUse]:
    """Yields each scheme that the model uses: for weights, inputs, operators and KV caches.

    Raises for a layer that cannot be exported.
    """
    for name, module in model.named_modules():
        owner = shown(name)
        yield from _layer_uses(module, owner)
        yield from _operator_uses(module, owner)
        has_quantized_cache = bool(scales_of(module))  # The calibrated scales of keys and values.
        if has_quantized_cache:
            yield SchemeUse(owner, PRESETS["fp8"], is_input=True, is_static=True)


def _compute_dtypes(model: nn.Module) -> set[torch.dtype]:
    """Returns the dtypes in which the model's converted layers multiply."""
    dtypes = set()
    for layer in model.modules():
        for name, stored in stored_weights(layer).items():
            # A layer multiplies in its `compute=` dtype, or else in that of its unconverted weight.
            dtypes.add(stored.entry.compute or ordinary_dtype(layer, name))
    return dtypes


def _opset(model: nn.Module, target: str, given: int | None) -> int:
    """Returns the opset to write. Raises if the target or the given opset cannot hold the model."""
    compute_dtypes = _compute_dtypes(model)
    if target == ONNX_RUNTIME and torch.bfloat16 in compute_dtypes:
        raise ArgumentError(
            "ONNX Runtime does not multiply bfloat16. Call model.float(), and leave compute= out."
        )
    lowest = targets.lowest_opset(_scheme_uses(model), target)
    if given is not None and given < lowest:
        raise ArgumentError(f"This model needs opset {lowest} or later, not {given}.")
    return given or lowest


def _traced(model: nn.Module, args: Any, exporter: QdqExporter, options: dict[str, Any]) -> Any:
    """Traces the model with this exporter, and returns torch's ONNX program.

    It is always optimized. A layer holds its input's scale as int32 bits, and the optimizer folds
    the arithmetic that decodes them into a float constant.
    """
    fixed_options = {"opset_version": exporter.opset, "dynamo": True, "optimize": True}
    all_options = {"verbose": False, **options, **fixed_options}
    try:
        with using(exporter):
            return torch.onnx.export(model, args, **all_options)
    except torch.onnx.OnnxExporterError as error:
        # torch wraps what is raised while it traces, and our own errors say more by themselves.
        if isinstance(error.__cause__, DTypeBridgeError):
            raise error.__cause__ from None
        raise


def _tidy(model: ir.Model, opset: int) -> None:
    """Declares the opsets in use, and removes what only tracing needed.

    That is the domain of the weights' placeholder nodes, unused nodes, and metadata. It also raises
    the IR version to one that has `opset`, and makes all names unique.
    """
    model.opset_imports.pop(MARKERS, None)
    if any(node.domain == "trt" for node in model.graph.all_nodes()):
        model.opset_imports["trt"] = 1  # The version of TensorRT's own operators.
    for node in model.graph.all_nodes():
        for value in node.outputs:
            # torch's FP4 dtype packs two values, so the shape that it records is wrong for ONNX.
            if value.dtype == ir.DataType.FLOAT4E2M1:
                value.shape = None
    needed_version = helper.find_min_ir_version_for([helper.make_opsetid("", opset)])
    model.ir_version = max(model.ir_version, needed_version)
    passes.RemoveUnusedNodesPass()(model)
    passes.NameFixPass()(model)
    # Each node's stack trace names the user's folders, and takes more bytes than its scales.
    passes.ClearMetadataAndDocStringPass()(model)


def _save(program: Any, path: Path, options: dict[str, Any]) -> None:
    """Writes the file and its data. Nothing is at `path` until all of it has been written."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}.") as folder:
        draft = Path(folder, path.name)
        program.save(draft, **options)
        for data_file in set(Path(folder).iterdir()) - {draft}:
            data_file.replace(path.with_name(data_file.name))
        draft.replace(path)


def export(
    model: nn.Module,
    args: Any,
    path: str | os.PathLike[str],
    target: str = ONNX_RUNTIME,
    **options: Any,
) -> None:
    """Writes a converted model for "onnxruntime" or "tensorrt", or in plain "onnx".

    `args` are example inputs. They and the options are those of `torch.onnx.export`. The opset is
    by default the lowest that will do.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"export takes a converted model, not a {type(model).__name__}.")
    target = targets.target_named(target)
    file = Path(path).expanduser()
    if file.is_dir() or not file.parent.is_dir():
        raise ArgumentError(f"{file} has to name a file in a folder that exists.")
    if not options.get("export_params", True):
        raise ArgumentError("The codes and scales are part of the graph, so export_params is True.")

    opset = _opset(model, target, given=options.get("opset_version"))
    exporter = QdqExporter(target, opset)
    saving_options = {name: options.pop(name, default) for name, default in _SAVING_OPTIONS.items()}
    # Tracing leaves a placeholder for each quantized weight, which `add_weights` replaces.
    program = _traced(model, args, exporter, options)
    if target == ONNX_RUNTIME:
        # ONNX Runtime convolves in integers only if QuantizeLinear follows the Conv directly.
        integer_kernels.quantize_earlier(program.model.graph)
    add_weights(program.model.graph, model, exporter)
    _tidy(program.model, opset)
    _save(program, file, saving_options)
