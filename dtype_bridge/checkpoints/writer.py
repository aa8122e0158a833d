"""Writes a checkpoint one shard at a time, alone or shared out among ranks."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, distributed

from dtype_bridge.checkpoints.destination import drafting
from dtype_bridge.checkpoints.layouts.compressed_tensors import Group
from dtype_bridge.checkpoints.layouts.layout import disassemble
from dtype_bridge.checkpoints.reader import NOTES, VERSION
from dtype_bridge.checkpoints.shards import INDEX, CheckpointError
from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.models.progress import progress
from dtype_bridge.tensors.quantized import QuantizedTensor

SHARD_BYTES = 2 * 10**9


class Item(NamedTuple):
    name: str
    nbytes: int
    make: Callable[[], Tensor | QuantizedTensor]
    group: Group | None = None


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, default=str) + "\n", encoding="utf-8")


def _shards(items: Sequence[Item], limit: int) -> list[list[Item]]:
    if not isinstance(limit, int | float) or not limit > 0:
        raise ArgumentError(f"shard_bytes is a positive number of bytes, not {limit!r}.")
    shards: list[list[Item]] = [[]]
    filled = 0
    for item in items:
        if shards[-1] and filled + item.nbytes > limit:
            shards.append([])
            filled = 0
        shards[-1].append(item)
        filled += item.nbytes
    return shards


def _write_shard(file: Path, items: list[Item], advance: Callable[[], None]) -> dict[str, Any]:
    """Returns each tensor's file and bytes, and the global scales that need a note."""
    tensors: dict[str, Tensor] = {}
    exact = {}
    for item in items:
        made = item.make()
        if isinstance(made, QuantizedTensor):
            assert item.group is not None
            made, stem = made.to("cpu"), item.name.removesuffix("weight")
            tensors |= {stem + k: t for k, t in disassemble(item.group.format[1], made).items()}
            second = made.global_scale
            if second is not None and second.reciprocal().reciprocal() != second:
                exact[item.name] = float(second)
        else:
            tensors[item.name] = made.detach().to("cpu", copy=made._is_view() or made.is_cuda)
        advance()
    try:
        tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
        safetensors.torch.save_file(tensors, file, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{file.name} could not be written: {error}") from error
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it private.
    return {"places": {name: (file.name, t.nbytes) for name, t in tensors.items()}, "exact": exact}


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


@contextlib.contextmanager
def _ranks(wanted: bool) -> Iterator[_Ranks]:
    launched = wanted and distributed.is_available() and "TORCHELASTIC_RUN_ID" in os.environ
    with contextlib.ExitStack() as stack:
        if launched and not distributed.is_initialized():
            distributed.init_process_group("gloo")
            stack.callback(distributed.destroy_process_group)
        several = wanted and distributed.is_available() and distributed.is_initialized()
        yield _Ranks(distributed.get_rank(), distributed.get_world_size()) if several else _Ranks()


def _write_index(draft: Path, written: list[dict[str, Any]]) -> None:
    places = sorted(pair for shard in written for pair in shard["places"].items())
    exact = sorted(pair for shard in written for pair in shard["exact"].items())
    write_json(draft / NOTES, {"version": VERSION, "global_scales": dict(exact)})
    if len(written) > 1:
        total = {"total_size": sum(size for _, (_, size) in places)}
        files = {name: file for name, (file, _) in places}
        write_json(draft / INDEX, {"metadata": total, "weight_map": files})


def write(
    folder: Path,
    items: Sequence[Item],
    add_files: Callable[[Path], None],
    overwrite: bool,
    shard_bytes: int,
    across_ranks: bool,
) -> None:
    shards = _shards(items, shard_bytes)
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    jobs = list(zip(names if len(shards) > 1 else ["model.safetensors"], shards, strict=True))
    with _ranks(across_ranks) as ranks, contextlib.ExitStack() as stack, torch.no_grad():
        leads, mine = ranks.rank == 0, jobs[ranks.rank :: ranks.size]
        draft = ranks.each(lambda: leads and stack.enter_context(drafting(folder, overwrite)))[0]
        with progress("Writing", sum(len(shard) for _, shard in mine), leads) as advance:
            written = ranks.each(lambda: [_write_shard(draft / f, s, advance) for f, s in mine])

        def finish() -> None:
            if leads:
                add_files(draft)
                _write_index(draft, [shard for of_rank in written for shard in of_rank])
                stack.close()

        ranks.each(finish)
