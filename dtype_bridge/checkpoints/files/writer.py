"""Writes a checkpoint one shard at a time, alone or shared out among ranks."""

import contextlib
import itertools
import json
import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, distributed

from dtype_bridge.checkpoints.files.folder_swap import drafting
from dtype_bridge.checkpoints.files.shards import STEMS, CheckpointError, blaming
from dtype_bridge.checkpoints.hf import vllm
from dtype_bridge.checkpoints.hf.architectures import is_diffusers
from dtype_bridge.checkpoints.reader import NOTES, VERSION, Checkpoint, Value
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.json_files import read_json
from dtype_bridge.models.plans.hf_config import without_block
from dtype_bridge.models.progress import progress
from dtype_bridge.tensors.quantized import QuantizedTensor
from dtype_bridge.tensors.storage import as_bytes

SHARD_BYTES = 2 * 10**9


class Item(NamedTuple):
    name: str
    like: Value  # What `make` gives, or the same on the meta device.
    make: Callable[[], Value]
    split: Callable[[str, QuantizedTensor], dict[str, Tensor]] | None = None  # Into its tensors.


class PendingTensor(NamedTuple):
    """Where and how a checkpoint is written."""

    folder: Path
    overwrite: bool = False
    shard_bytes: int = SHARD_BYTES
    across_ranks: bool = False
    part: str = ""  # The subfolder of the weights, in a diffusers pipeline.


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def _shards(items: Sequence[Item], limit: int) -> list[list[Item]]:
    if not isinstance(limit, int | float) or not limit > 0:
        raise ArgumentError(f"shard_bytes is a positive number of bytes, not {limit!r}.")
    shards: list[list[Item]] = [[]]
    filled = 0
    for item in items:
        if shards[-1] and filled + item.like.nbytes > limit:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += item.like.nbytes
    return shards


def _write_shard(file: Path, items: list[Item], advance: Callable[[], None]) -> dict[str, Any]:
    """Returns each tensor's file and bytes, and the global scales."""
    tensors: dict[str, Tensor] = {}
    levels: dict[str, float] = {}
    storages = set()
    for item in items:
        made = item.make()
        if isinstance(made, QuantizedTensor):
            assert item.split is not None
            parts = item.split(item.name, made.to("cpu"))
            levels |= {} if made.global_scale is None else {item.name: float(made.global_scale)}
        else:
            parts = {item.name: made.detach().cpu()}
        for name, tensor in parts.items():
            # safetensors refuses tensors that share memory, and a view would keep all of it alive.
            memory = tensor.untyped_storage()
            is_alone = memory.nbytes() == tensor.nbytes and memory.data_ptr() not in storages
            tensors[name] = tensor.contiguous() if is_alone else _compact_copy(tensor)
            storages.add(tensors[name].untyped_storage().data_ptr())
        advance()
    try:
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise CheckpointError(f"{file.name} could not be written: {error}") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it private.
    return {
        "places": {name: (file.name, t.nbytes) for name, t in tensors.items()},
        "levels": levels,
    }


def _compact_copy(tensor: Tensor) -> Tensor:
    return as_bytes(tensor).clone(memory_format=torch.contiguous_format).view(tensor.dtype)


class _Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

    def each(self, work: Callable[[], Any]) -> list[Any]:
        """Every rank's result. If one fails, all do, and none is left waiting."""
        if self.size == 1:
            return [work()]
        results: list[Any] = [None] * self.size
        try:
            mine = work()
        except Exception as error:
            distributed.all_gather_object(results, CheckpointError(f"Rank {self.rank}: {error}"))
            raise
        distributed.all_gather_object(results, mine)
        for result in results:
            if isinstance(result, CheckpointError):
                raise result
        return results


def is_launched() -> bool:
    """Whether torchrun started this process. RANK alone may be left over from anything."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def is_first_rank() -> bool:
    return not is_launched() or os.environ.get("RANK") == "0"


@contextlib.contextmanager
def _ranks(wanted: bool) -> Iterator[_Ranks]:
    launched = wanted and distributed.is_available() and is_launched()
    with contextlib.ExitStack() as stack:
        if launched and not distributed.is_initialized():
            distributed.init_process_group("gloo")
            stack.callback(distributed.destroy_process_group)
        several = wanted and distributed.is_available() and distributed.is_initialized()
        yield _Ranks(distributed.get_rank(), distributed.get_world_size()) if several else _Ranks()


def _write_index(
    draft: Path, stem: str, written: list[dict[str, Any]], notes: Mapping[str, Any]
) -> None:
    places = sorted(pair for shard in written for pair in shard["places"].items())
    levels = dict(sorted(pair for shard in written for pair in shard["levels"].items()))
    scales = torch.tensor(list(levels.values()), dtype=torch.float32, device="cpu")
    moved = (scales.reciprocal().reciprocal() != scales).tolist()
    exact = dict(itertools.compress(levels.items(), moved))
    write_json(draft / NOTES, {"version": VERSION, "global_scales": exact, **notes})
    if len(written) > 1:
        total = {"total_size": sum(size for _, (_, size) in places)}
        files = {name: file for name, (file, _) in places}
        write_json(
            draft / f"{stem}.safetensors.index.json", {"metadata": total, "weight_map": files}
        )
    for complaint in vllm.scale_complaints(
        {n.removesuffix(".weight"): s for n, s in levels.items()}
    ):
        warnings.warn(complaint, stacklevel=2)


def _check_reads_back(draft: Path, items: Sequence[Item]) -> None:
    """A model's own tensor may have a name that the layout gives a meaning."""
    with blaming("The checkpoint would not read back"), warnings.catch_warnings(action="ignore"):
        found = Checkpoint(draft)
    with found:
        for item in items:
            back = found.describe(item.name) if item.name in found else None
            narrow = [isinstance(x, QuantizedTensor) for x in (back, item.like)]
            if back is None or back.shape != item.like.shape or narrow[0] != narrow[1]:
                raise CheckpointError(
                    f"The checkpoint would not read back: the layout has its own use for the name "
                    f"{item.name}. Rename that tensor, or skip its layer."
                )


def _users_config(folder: Path) -> dict[str, Any]:
    with blaming("The config.json that is there has to be kept"):
        file = folder / "config.json"
        return without_block(read_json(file)) if file.exists() else {}


def write(
    output: PendingTensor,
    items: Sequence[Item],
    config: dict[str, Any] | None,
    block: dict[str, Any] | None,
    add_files: Callable[[Path], None],
    notes: Mapping[str, Any] = {},
) -> None:
    """`block` is the quantization_config. With no `config`, the one in the folder is kept."""
    shards, stem = _shards(items, output.shard_bytes), STEMS[is_diffusers(config or {})]
    names = [f"{stem}-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    jobs = list(zip(names if len(shards) > 1 else [f"{stem}.safetensors"], shards, strict=True))
    with _ranks(output.across_ranks) as ranks, contextlib.ExitStack() as stack, torch.no_grad():
        leads, mine = ranks.rank == 0, jobs[ranks.rank :: ranks.size]
        drafted = drafting(output.folder, output.overwrite)
        draft = ranks.each(lambda: leads and stack.enter_context(drafted))[0]
        (inner := draft / output.part).mkdir(exist_ok=True)
        with progress("Writing", sum(len(shard) for _, shard in mine), leads) as advance:
            written = ranks.each(lambda: [_write_shard(inner / f, s, advance) for f, s in mine])

        def finish() -> None:
            if leads:
                add_files(draft)
                base = _users_config(output.folder) if config is None else config
                write_json(
                    inner / "config.json", base | ({"quantization_config": block} if block else {})
                )
                _write_index(
                    inner, stem, [shard for of_rank in written for shard in of_rank], notes
                )
                _check_reads_back(inner, items)
                stack.close()

        ranks.each(finish)
