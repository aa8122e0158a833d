"""Writes a checkpoint one tensor at a time, alone or shared out among ranks.

A draft is a temporary folder that takes the destination's place once it is complete. Our notes are
dtype_bridge.json. `ranks.gather(work)` runs `work` on every rank, and gives each all the results.
"""

import contextlib
import json
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtype_bridge.checkpoints.files import streaming
from dtype_bridge.checkpoints.files.folder_swap import drafting
from dtype_bridge.checkpoints.files.shards import DIFFUSERS_STEM, TRANSFORMERS_STEM
from dtype_bridge.checkpoints.reader import NOTES, VERSION, Checkpoint
from dtype_bridge.checkpoints.readers import vllm
from dtype_bridge.checkpoints.readers.architectures import is_diffusers
from dtype_bridge.dtypes.errors import ArgumentError, CheckpointError, errors_about
from dtype_bridge.layouts.config import without_quantization_config
from dtype_bridge.layouts.stored import Value
from dtype_bridge.plumbing.json_files import read_json
from dtype_bridge.plumbing.progress import progress
from dtype_bridge.plumbing.ranks import Ranks, joined_ranks
from dtype_bridge.tensors.quantized import QuantizedTensor

SHARD_BYTES = 2 * 10**9


class PendingTensor(NamedTuple):
    """A tensor that is made only when its shard is written."""

    name: str
    like: Value  # What `make` returns, or the same on the meta device.
    make: Callable[[], Value]
    # From a quantized tensor and its name, to the tensors that the layout stores for it.
    split: Callable[[str, QuantizedTensor], dict[str, Tensor]] | None = None
    is_listed: bool = True  # Whether an open checkpoint has it, or takes it for part of a weight.


class OutputFolder(NamedTuple):
    """Where and how a checkpoint is written."""

    folder: Path
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    across_ranks: bool = False
    subfolder: str = ""  # That of the weights, in a diffusers pipeline.
    for_vllm: bool = False  # It need not load in transformers.
    job: str = ""  # What is converted and how. Ranks that share the work must agree on it.


class _WrittenShard(NamedTuple):
    file_name: str
    tensor_bytes: dict[str, int]
    global_scales: dict[str, float]


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def _shards(
    tensors: Sequence[PendingTensor], limit: int, stem: str
) -> dict[str, list[PendingTensor]]:
    """Divides the tensors among files of up to `limit` bytes. Returns them by the file's name.

    The tensors keep their order, and one that is over the limit gets a file to itself. With the
    `stem` "model", a name is "model.safetensors" or "model-00001-of-00002.safetensors".
    """
    if not isinstance(limit, int | float) or not limit > 0:
        raise ArgumentError(f"shard_bytes is a positive number of bytes, not {limit!r}.")
    shards: list[list[PendingTensor]] = [[]]
    bytes_in_last_shard = 0
    for tensor in tensors:
        if shards[-1] and bytes_in_last_shard + tensor.like.nbytes > limit:
            shards.append([])
            bytes_in_last_shard = 0
        shards[-1].append(tensor)
        bytes_in_last_shard += tensor.like.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {
        f"{stem}-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, start=1)
    }


def _stored_parts(pending: PendingTensor, value: Value) -> dict[str, Tensor]:
    """Returns the tensors that a value is stored as, by their names."""
    if not isinstance(value, QuantizedTensor):
        return {pending.name: value.detach()}
    assert pending.split is not None
    return pending.split(pending.name, value)


def _outlines(shards: Mapping[str, list[PendingTensor]]) -> dict[str, dict[str, Tensor]]:
    """Returns the tensors that each file stores, on the meta device, by file and then by name.

    Raises if two would get one name, as a quantized "fc.weight" and a model's own "fc.weight_scale"
    would.
    """
    outlines: dict[str, dict[str, Tensor]] = {file: {} for file in shards}
    owners: dict[str, str] = {}  # A stored tensor's name -> that of the value that it is part of.
    for file, shard in shards.items():
        for pending in shard:
            for name, part in _stored_parts(pending, pending.like.to("meta")).items():
                if name in owners:
                    raise CheckpointError(
                        f"{owners[name]} and {pending.name} would both store a tensor as {name}. "
                        "Rename the model's own tensor, or skip that layer."
                    )
                owners[name] = pending.name
                outlines[file][name] = part
    return outlines


def _write_shard(
    file: Path, shard: list[PendingTensor], outline: dict[str, Tensor], advance: Callable[[], None]
) -> _WrittenShard:
    """Makes and writes a shard's tensors one by one, and calls `advance` after each.

    A quantized value is stored as several tensors, such as its codes and its scales. It returns the
    bytes of each stored tensor for the index, and the global scales for our notes.
    """
    global_scales: dict[str, float] = {}
    with streaming.writing(file, outline) as write_tensor:
        for pending in shard:
            value = pending.make().to("cpu")
            if isinstance(value, QuantizedTensor) and value.global_scale is not None:
                global_scales[pending.name] = float(value.global_scale)
            for name, tensor in _stored_parts(pending, value).items():
                write_tensor(name, tensor)
            advance()
    tensor_bytes = {name: tensor.nbytes for name, tensor in outline.items()}
    return _WrittenShard(file.name, tensor_bytes, global_scales)


def _write_shards(
    folder: Path, shards: Mapping[str, list[PendingTensor]], ranks: Ranks
) -> list[_WrittenShard]:
    """Writes this rank's share of the files, and returns what all the ranks have written.

    `shards` is by the files' names. Only the first rank shows a progress bar.
    """
    outlines = _outlines(shards)
    own_files = list(shards)[ranks.rank :: ranks.size]
    own_tensor_count = sum(len(shards[file]) for file in own_files)
    is_leader = ranks.rank == 0
    with progress("Writing", own_tensor_count, is_leader) as advance:
        by_rank = ranks.gather(
            lambda: [
                _write_shard(folder / file, shards[file], outlines[file], advance)
                for file in own_files
            ]
        )
    return [shard for of_rank in by_rank for shard in of_rank]


def _survives_reciprocal(value: float) -> bool:
    """Returns whether a float32 scale that is stored as 1 / scale reads back to its last bit."""
    scale = torch.tensor(value, dtype=torch.float32, device="cpu")
    return bool(scale.reciprocal().reciprocal() == scale)


def _write_notes(draft: Path, shards: list[_WrittenShard], notes: Mapping[str, object]) -> None:
    """Writes dtype_bridge.json, with `notes` and the exact values of some global scales.

    compressed-tensors stores 1 / scale, so a scale is recorded if that would change its last bit.
    It also warns if vLLM would fuse layers whose global scales differ.
    """
    unsorted_scales: dict[str, float] = {}
    for shard in shards:
        unsorted_scales |= shard.global_scales
    global_scales = dict(sorted(unsorted_scales.items()))
    exact_scales = {
        name: scale for name, scale in global_scales.items() if not _survives_reciprocal(scale)
    }
    write_json(draft / NOTES, {"version": VERSION, "global_scales": exact_scales, **notes})

    by_layer = {name.removesuffix(".weight"): scale for name, scale in global_scales.items()}
    failure = next(vllm.scale_failures(by_layer), None)
    if failure:
        warnings.warn(f"{vllm.VLLM} {failure}", stacklevel=2)


def _write_index(file: Path, shards: list[_WrittenShard]) -> None:
    """Writes the safetensors index, which says in which file each tensor lies."""
    total_size = sum(sum(shard.tensor_bytes.values()) for shard in shards)
    locations = sorted((name, shard.file_name) for shard in shards for name in shard.tensor_bytes)
    write_json(file, {"metadata": {"total_size": total_size}, "weight_map": dict(locations)})


def _same_shape_and_kind(a: Value, b: Value) -> bool:
    """Returns whether the two have one shape, and are both quantized or both unquantized."""
    return a.shape == b.shape and isinstance(a, QuantizedTensor) == isinstance(b, QuantizedTensor)


def _check_reads_back(draft: Path, tensors: Sequence[PendingTensor]) -> None:
    """Opens the draft, and raises if a tensor is missing, reshaped, or wrongly (un)quantized.

    That happens if a model's own tensor is named like part of a quantized weight, as a buffer
    called "weight_scale" is.
    """
    with (
        errors_about("The checkpoint would not read back"),
        warnings.catch_warnings(action="ignore"),
    ):
        written = Checkpoint(draft)
    with written:
        for tensor in tensors:
            name = tensor.name
            is_right = name in written and _same_shape_and_kind(written.describe(name), tensor.like)
            # One that is not listed, such as a Hadamard matrix, is hidden by the reader.
            if tensor.is_listed and not is_right:
                raise CheckpointError(
                    f"The checkpoint would not read back: the layout has its own use for the name "
                    f"{name}. Rename that tensor, or skip its layer."
                )


def _users_config(folder: Path) -> dict[str, Any]:
    """Returns the folder's config without its quantization block, or {} if it has none."""
    with errors_about("The config.json that is there has to be kept"):
        file = folder / "config.json"
        return without_quantization_config(read_json(file)) if file.exists() else {}


def write(
    output: OutputFolder,
    tensors: Sequence[PendingTensor],
    config: dict[str, Any] | None,
    quantization_config: dict[str, Any] | None,
    add_files: Callable[[Path], None],
    notes: Mapping[str, object],
) -> None:
    """Writes a checkpoint. With no `config`, the one in the folder is kept.

    Each rank writes its share of the shards into a draft. The first rank then adds the config, our
    `notes` and whatever `add_files` puts there, and moves the draft into place.

    `quantization_config` goes into the config under that key. `add_files` is called with the
    draft's top level. Every rank has to make the call.
    """
    stem = DIFFUSERS_STEM if is_diffusers(config or {}) else TRANSFORMERS_STEM
    shards = _shards(tensors, output.shard_bytes, stem)
    with (
        joined_ranks(output.across_ranks) as ranks,
        contextlib.ExitStack() as open_draft,
        torch.no_grad(),
    ):
        is_leader = ranks.rank == 0

        def start() -> Path | None:
            """On the leader, makes the draft, which stays open until `finish` closes it."""
            if not is_leader:
                return None
            return open_draft.enter_context(drafting(output.folder, output.overwrite))

        ranks.check_same_job((output.job, output.folder.resolve(), list(shards)))
        draft = ranks.gather(start)[0]  # Every rank gets the leader's draft.
        assert draft is not None
        model_folder = draft / output.subfolder
        model_folder.mkdir(exist_ok=True)
        written = _write_shards(model_folder, shards, ranks)

        def finish() -> None:
            """On the leader, adds all but the shards, checks the draft, and puts it in place."""
            if not is_leader:
                return
            new_config = _users_config(output.folder) if config is None else dict(config)
            if quantization_config:
                new_config["quantization_config"] = quantization_config
            write_json(model_folder / "config.json", new_config)
            _write_notes(model_folder, written, notes)
            if len(written) > 1:
                _write_index(model_folder / f"{stem}.safetensors.index.json", written)
            add_files(draft)
            _check_reads_back(model_folder, tensors)
            open_draft.close()  # This puts the draft in place.

        ranks.gather(finish)  # The others wait for the leader, and fail if it fails.
