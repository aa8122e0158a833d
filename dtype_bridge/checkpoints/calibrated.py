"""Converts a language model's checkpoint with a text to calibrate on. It loads the whole model.

The checkpoint is converted as it would be without the text. The model only supplies each weight's
Hessian and the range of its inputs.
"""

import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from dtype_bridge import models
from dtype_bridge.checkpoints.converter import Converter
from dtype_bridge.checkpoints.files.folder_swap import check_free
from dtype_bridge.checkpoints.files.shards import CheckpointError, errors_about
from dtype_bridge.checkpoints.files.source_files import denoisers_of
from dtype_bridge.checkpoints.files.writer import OutputFolder, is_launched
from dtype_bridge.checkpoints.hf.architectures import blank_model
from dtype_bridge.checkpoints.hf.tensor_mapping import Assembly
from dtype_bridge.checkpoints.loading import load_base
from dtype_bridge.checkpoints.pretrained import own_dtype
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.calibration.batches import Batches, call
from dtype_bridge.models.calibration.hessians import each_hessian
from dtype_bridge.models.json_files import PathLike, as_path
from dtype_bridge.models.plans.entries import LayerPlan, can_be_static
from dtype_bridge.models.plans.inventory import Survey, label
from dtype_bridge.models.runtime.activations import fixed_scales
from dtype_bridge.models.runtime.weight_parts import rounded
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.schemes import Scheme

_WINDOW_TOKENS = 512  # In each batch.
_MAX_WINDOWS = 128
_MAX_CHARACTERS = 32 * _WINDOW_TOKENS * _MAX_WINDOWS  # The rest of a text is not tokenized.
_MAX_FLOAT32_PARAMETERS = 2 * 10**9  # A CPU runs a model up to this size in float32: it is quicker.

_Batch = dict[str, Tensor]


def _batches(root: Path, text_file: PathLike, model: Any, device: str) -> list[_Batch]:
    """Tokenizes a text file, and cuts it into the model's keyword arguments."""
    try:
        text = as_path(text_file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{text_file} is not UTF-8 text: {error}.") from error
    if "\0" in text:
        raise CheckpointError(f"{text_file} is not UTF-8 text: it holds NUL bytes.")
    if getattr(model, "main_input_name", None) != "input_ids":
        raise CheckpointError("This model takes no text. Use models.convert(model, batches=...).")
    try:
        tokenizer = require("transformers", None).AutoTokenizer.from_pretrained(root)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{root} has no tokenizer that loads: {error}") from error
    tokens = tokenizer(text[:_MAX_CHARACTERS], add_special_tokens=False, verbose=False).input_ids
    if not text.strip() or not tokens:
        raise CheckpointError(f"{text_file} holds no text, or {root} has no tokenizer.")
    text_config = model.config.get_text_config()
    max_positions = getattr(text_config, "max_position_embeddings", None) or _WINDOW_TOKENS
    window_tokens = min(_WINDOW_TOKENS, max_positions - 2)
    windows = torch.tensor([tokens], device=device).split(window_tokens, dim=1)
    keywords = ["input_ids"]
    if model.config.is_encoder_decoder:
        keywords.append("decoder_input_ids")
    return [dict.fromkeys(keywords, window) for window in windows[:_MAX_WINDOWS]]


def _model_and_batches(
    checkpoint: Checkpoint, text_file: PathLike
) -> tuple[nn.Module, list[_Batch]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = blank_model(checkpoint.config, own_dtype(checkpoint))
    batches = _batches(checkpoint._folder, text_file, model, device)
    if device == "cpu" and model.num_parameters() <= _MAX_FLOAT32_PARAMETERS:
        model.float()
    with warnings.catch_warnings(action="ignore"):  # What the model leaves out is carried over.
        load_base(model, checkpoint, device, activations=False)
    return models.restore(model), batches


class _CalibratedConverter(Converter):
    """Quantizes weights with GPTQ, and gives static inputs their calibrated scales."""

    def __init__(self, root: Path, output: OutputFolder, scheme: object, **options: Any) -> None:
        super().__init__(root, output, scheme, **options)
        # These two are by the weight's stored name.
        self.gptq_weights: dict[str, QuantizedTensor] = {}
        self.input_ranges: dict[str, tuple[float, float] | tuple[()] | None] = {}
        self.stored_names: dict[str, list[str]] = defaultdict(list)  # Of each layer of the model.
        for name, entry in self.layers.items():
            if entry.is_quantized and name in self.source.mapped and not self.source.obstacle(name):
                target = self.source.mapped[name].target
                self.stored_names[label(target.path, target.attribute)].append(name)

    def layers_of(self, survey: Survey) -> dict[str, LayerPlan]:
        """Returns the checkpoint's plan, under the names that the model has in memory."""
        layers = {}
        for layer, entry in survey.layers.items():
            if layer in self.stored_names and not entry.reason:
                chosen = self.layers[self.stored_names[layer][0]]
                layers[layer] = replace(entry, scheme=chosen.scheme, activations=chosen.activations)
        return layers

    def run_gptq(self, layer: str, hessian: Tensor | None) -> None:
        """Quantizes a layer's weights, and keeps them until they are written."""
        if hessian is None:
            return
        for name in self.stored_names[layer]:
            source = self.source.mapped[name].source
            own_hessian = hessian
            if source.assembly is Assembly.STACKED:  # On disk, each expert has its own matrices.
                expert = source.stored_names.index(name) * len(hessian) // len(source.stored_names)
                own_hessian = hessian[expert]
            self.gptq_weights[name] = self._quantize(name, self.layers[name], own_hessian).to("cpu")

    def _quantize(
        self, name: str, entry: LayerPlan, hessian: Tensor | None = None
    ) -> QuantizedTensor:
        if name in self.gptq_weights:
            return self.gptq_weights.pop(name)
        values = self._values(name).to("cpu" if hessian is None else hessian.device)
        with errors_about(name):
            q = rounded(values, entry, self.shared_ranges.of(name), hessian, headroom=True)
        return q._with(dtype=entry.dtype)

    def _input_scale(self, name: str, activations: Scheme | None) -> dict[str, Tensor]:
        entry = self.layers.get(name)
        if entry is None or not entry.is_quantized or self.source.obstacle(name):
            return super()._input_scale(name, activations)
        if activations is None or not can_be_static(activations):
            return super()._input_scale(name, activations)
        input_range = self.input_ranges.get(name)
        if not input_range:
            raise CheckpointError(
                f"{entry.module}: Calibration never reached it, so its input has no scale. Skip it."
            )
        return fixed_scales(activations, input_range)


def convert(
    root: Path,
    destination: PathLike,
    scheme: object,
    text_file: PathLike,
    *,
    overwrite: bool,
    shard_bytes: int,
    for_vllm: bool = False,
    **options: Any,
) -> None:
    """Converts as `checkpoints.convert` does, with GPTQ and static input scales from a text."""
    output = OutputFolder(
        as_path(destination),
        overwrite,
        shard_bytes,
        subfolder=denoisers_of(root)[0],
        for_vllm=for_vllm,
    )
    if is_launched():
        raise CheckpointError("--calibrate runs in one process. Start it without torchrun.")
    converter = _CalibratedConverter(root, output, scheme, **options)
    if isinstance(converter.target, torch.dtype):
        raise CheckpointError(f"--calibrate is for a scheme, and {converter.target} is a dtype.")
    check_free(output.folder, overwrite)
    model, batches = _model_and_batches(converter.checkpoint, text_file)
    survey = Survey(model)
    layers = converter.layers_of(survey)
    if can_be_static(converter.plan.activations):
        plan = models.Plan(layers=survey.layers | layers)
        plan = models.calibrate(model, plan, batches, operators=False)
        for layer in layers:
            for name in converter.stored_names[layer]:
                converter.input_ranges[name] = plan.layers[layer].input_range
    export = converter.export_plan()
    each_hessian(survey, layers, Batches(model, batches, call, False), converter.run_gptq)
    converter.write(export)
