"""Converts a language model's checkpoint with a text to calibrate on. It loads the whole model."""

import functools
from pathlib import Path
from typing import Any

import torch

from dtype_bridge import models
from dtype_bridge.checkpoints.destination import check_free
from dtype_bridge.checkpoints.pretrained import from_pretrained
from dtype_bridge.checkpoints.reader import Checkpoint
from dtype_bridge.checkpoints.saving import write_model
from dtype_bridge.checkpoints.shards import CheckpointError
from dtype_bridge.checkpoints.sources import carry_files, check_apart
from dtype_bridge.checkpoints.writer import Output, is_launched
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.files import PathLike, as_path
from dtype_bridge.models.plans.entries import can_be_static

_WINDOW, _WINDOWS = 512, 128  # Tokens in each batch, and the most batches.
_WIDENED_UP_TO = 2 * 10**9  # The values of a model that a CPU runs in float32, which is quicker.


def _batches(root: Path, text_file: PathLike, model: Any) -> list[dict[str, Any]]:
    try:
        text = as_path(text_file).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{text_file} is not UTF-8 text: {error}.") from error
    if getattr(model, "main_input_name", None) != "input_ids":
        raise CheckpointError("This model takes no text. Use models.convert(model, batches=...).")
    tokenizer = require("transformers", None).AutoTokenizer.from_pretrained(root)
    tokens = tokenizer(
        text[: 32 * _WINDOW * _WINDOWS], add_special_tokens=False, verbose=False
    ).input_ids
    if not text.strip() or not tokens:
        raise CheckpointError(f"{text_file} holds no text, or {root} has no tokenizer.")
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    windows = torch.tensor([tokens], device=model.device).split(min(_WINDOW, limit - 2), 1)
    inputs = ("input_ids", "decoder_input_ids")[: 1 + model.config.is_encoder_decoder]
    return [dict.fromkeys(inputs, window) for window in windows[:_WINDOWS]]


def convert(
    root: Path, destination: PathLike, scheme: object, text_file: PathLike, *,
    skip: list[str], overwrite: bool, shard_bytes: int, **options: Any,
) -> None:  # fmt: skip
    output = Output(as_path(destination), overwrite, shard_bytes)
    if is_launched():
        raise CheckpointError("--calibrate runs in one process. Start it without torchrun.")
    check_apart(root, output.folder)
    check_free(output.folder, overwrite)
    model = from_pretrained(root, device="cuda" if torch.cuda.is_available() else None)
    batches, dtype = _batches(root, text_file, model), models.restore(model).dtype
    dtypes = {name: p.dtype for name, p in model.named_parameters()}
    if model.device.type == "cpu" and model.num_parameters() <= _WIDENED_UP_TO:
        model.float()
    heads = [name for name, m in model.named_modules() if m is model.get_output_embeddings()]
    plan = models.plan(model, scheme, [*skip, *heads], **options)
    if can_be_static(plan.activations):
        plan = models.calibrate(model, plan, batches, operators=False, fuse=False)
    models.convert(model, plan, batches=batches)
    kept = {name: p.data for name, p in model.named_parameters() if dtypes[name] != dtype}
    model.to(dtype)
    for name, values in kept.items():  # Some models keep a few tensors in float32.
        model.get_parameter(name).data = values.to(dtypes[name])
    write_model(model, output, functools.partial(carry_files, Checkpoint(root), root))
