"""convert: from one checkpoint to another, a tensor or a block at a time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from dtype_bridge.checkpoints.calibration.calibrated import CalibratedConverter, CalibrationReport
from dtype_bridge.checkpoints.calibration.samples import CalibrationData
from dtype_bridge.checkpoints.converter import Converter
from dtype_bridge.checkpoints.files.source_files import located, parts_of
from dtype_bridge.checkpoints.files.writer import SHARD_BYTES, OutputFolder
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.plumbing.json_files import PathLike, as_path


def convert(
    source: PathLike,
    destination: PathLike,
    scheme: object,
    skip: Iterable[str] | str | None = (),
    scale_rule: str | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    activations: object = None,
    groups: Iterable[Sequence[str]] = (),
    share_fused: bool = True,
    rotate: int | None = None,
    kv_cache: object = None,
    calibration: PathLike | Iterable[Any] | None = None,
    samples: int | None = None,
    length: int | None = None,
    smooth: bool = False,
    device: object = None,
    parts: Iterable[str] | str | None = None,
    overwrite: bool = False,
    shard_bytes: int = SHARD_BYTES,
    across_ranks: bool = True,
    for_vllm: bool = False,
) -> CalibrationReport | None:
    """Rewrites a checkpoint in a scheme or a plain dtype, or as a `models.Plan` says.

    The source is a file, a folder or a hub name. Of a diffusers pipeline, the denoisers are
    converted, or else the `parts` that are named. The options up to `kv_cache` are those of
    `models.plan`. Under torchrun or torch.distributed, every rank calls it and they share out the
    shards. `for_vllm` also quantizes the experts of the families that transformers cannot load so.

    `calibration` is a file of text or JSONL, or a list of texts, chats or tokens. Up to `samples`
    windows of `length` tokens run through one block at a time on `device`, for GPTQ, static scales
    and `smooth`. A run that was stopped goes on from its last block, and a report is returned.
    """
    root = located(source)
    first_part, *other_parts = parts_of(root, parts)
    output = OutputFolder(
        as_path(destination), overwrite, shard_bytes, across_ranks, first_part, for_vllm
    )
    options: dict[str, Any] = {
        "skip": skip,
        "scale_rule": scale_rule,
        "overrides": overrides,
        "activations": activations,
        "groups": groups,
        "share_fused": share_fused,
        "rotate": rotate,
    }
    if calibration is not None:
        calibrated = CalibratedConverter(root, output, scheme, other_parts, kv_cache, **options)
        return calibrated.run(CalibrationData(calibration, samples, length), bool(smooth), device)
    for_calibration = {"smooth": smooth, "samples": samples, "length": length, "device": device}
    for name, value in for_calibration.items():
        if value is not None and value is not False:
            raise CheckpointError(f"{name} needs data to calibrate on: calibration= (--calibrate).")
    converter = Converter(root, output, scheme, other_parts, kv_cache, **options)
    converter.write(converter.export_plan())
    return None
