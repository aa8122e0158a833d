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
from torch import Tensor

from dtype_bridge import models
from dtype_bridge.checkpoints.converter import Converter
from dtype_bridge.checkpoints.files.folder_swap import check_free
from dtype_bridge.checkpoints.files.shards import CheckpointError, blaming
from dtype_bridge.checkpoints.files.source_files import denoiser_of
from dtype_bridge.checkpoints.files.writer import PendingTensor, is_launched
from dtype_bridge.checkpoints.hf.architectures import blank_model
from dtype_bridge.checkpoints.loading import load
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

_WINDOW, _WINDOWS = 512, 128  # Tokens in each batch, and the most batches.
_WIDENED_UP_TO = 2 * 10**9  # The values of a model that a CPU runs in float32, which is quicker.


def _batches(root: Path, text_file: PathLike, model: Any, device: str) -> list[dict[str, Any]]:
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
    tokens = tokenizer(
        text[: 32 * _WINDOW * _WINDOWS], add_special_tokens=False, verbose=False
    ).input_ids
    if not text.strip() or not tokens:
        raise CheckpointError(f"{text_file} holds no text, or {root} has no tokenizer.")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    windows = torch.tensor([tokens], device=device).split(min(_WINDOW, limit - 2), 1)
    inputs = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
    return [dict.fromkeys(inputs, window) for window in windows[:_WINDOWS]]


def _model_and_batches(checkpoint: Checkpoint, text_file: PathLike) -> tuple[Any, list[Any]]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = blank_model(checkpoint.config, own_dtype(checkpoint))
    batches = _batches(checkpoint._folder, text_file, model, device)
    if device == "cpu" and model.num_parameters() <= _WIDENED_UP_TO:
        model.float()
    with warnings.catch_warnings(action="ignore"):  # What the model leaves out is carried over.
        load(model, checkpoint._path, device=device, activations=False)
    return models.restore(model), batches


class _Calibrated(Converter):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.ready: dict[str, QuantizedTensor] = {}
        self.ranges: dict[str, Any] = {}
        self.stored: dict[str, list[str]] = defaultdict(list)  # Each layer's names on disk.
        for name, entry in self.layers.items():
            if entry.is_quantized and name in self.source.places and not self.source.obstacle(name):
                place, _ = self.source.places[name]
                self.stored[label(place.path, place.attribute)].append(name)

    def layers_of(self, survey: Survey) -> dict[str, LayerPlan]:
        """The checkpoint's plan, under the names that the model has in memory."""
        chosen = {layer: self.layers[names[0]] for layer, names in self.stored.items()}
        return {
            layer: replace(entry, scheme=wanted.scheme, activations=wanted.activations)
            for layer, entry in survey.layers.items()
            if (wanted := chosen.get(layer)) and not entry.reason
        }

    def round_for(self, layer: str, hessian: Tensor | None) -> None:
        for name in self.stored[layer] if hessian is not None else ():
            assert hessian is not None
            _, supply = self.source.places[name]
            own = hessian
            if supply.how == "stacked":  # On disk, each expert has matrices of its own.
                own = hessian[supply.stored.index(name) * len(hessian) // len(supply.stored)]
            self.ready[name] = self._rounded(name, self.layers[name], own).to("cpu")

    def _rounded(
        self, name: str, entry: LayerPlan, hessian: Tensor | None = None
    ) -> QuantizedTensor:
        if name in self.ready:
            return self.ready.pop(name)
        values = self._values(name).to("cpu" if hessian is None else hessian.device)
        with blaming(name):
            q = rounded(values, entry, self.shared.of(name), hessian, headroom=True)
        return q._with(dtype=entry.dtype)

    def _inputs(self, name: str, wanted: Any) -> dict[str, Any]:
        entry = self.layers.get(name)
        if not (entry and entry.is_quantized and can_be_static(wanted)) or self.source.obstacle(
            name
        ):
            return super()._inputs(name, wanted)
        if not self.ranges.get(name):
            raise CheckpointError(
                f"{entry.module}: Calibration never reached it, so its input has no scale. Skip it."
            )
        return {"activations": wanted, "fixed": fixed_scales(wanted, self.ranges[name])}


def convert(
    root: Path, destination: PathLike, scheme: object, text_file: PathLike, *,
    overwrite: bool, shard_bytes: int, **options: Any,
) -> None:  # fmt: skip
    output = PendingTensor(as_path(destination), overwrite, shard_bytes, part=denoiser_of(root))
    if is_launched():
        raise CheckpointError("--calibrate runs in one process. Start it without torchrun.")
    converter = _Calibrated(root, output, scheme, **options)
    if isinstance(converter.target, torch.dtype):
        raise CheckpointError(f"--calibrate is for a scheme, and {converter.target} is a dtype.")
    check_free(output.folder, overwrite)
    model, batches = _model_and_batches(converter.checkpoint, text_file)
    survey = Survey(model)
    layers = converter.layers_of(survey)
    if can_be_static(converter.plan.activations):
        plan = models.Plan(layers=survey.layers | layers)
        plan = models.calibrate(model, plan, batches, operators=False, fuse=False)
        for layer in layers:
            converter.ranges |= dict.fromkeys(
                converter.stored[layer], plan.layers[layer].input_range
            )
    contents = converter.contents()
    each_hessian(survey, layers, Batches(model, batches, call, False), converter.round_for)
    converter.write(contents)
