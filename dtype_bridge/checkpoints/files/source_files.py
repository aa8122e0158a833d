"""A checkpoint's source (a file, folder, pipeline or hub name), and where it lies."""

import re
from pathlib import Path

from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.json_files import PathLike, as_path

_FETCHED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_FETCHED += ["*.py", "*.pt", "*_Dense/*"]
_NOT_FETCHED = ["original/*", "onnx/*", "coreml/*", "consolidated*", "*.fp16*", "*.non_ema*"]
_NOT_FETCHED += ["*model.pt", "optimizer*", "checkpoint-*"]
_DENOISER = re.compile(r"(transformer|unet)(_\d+)?")


def located(source: PathLike) -> Path:
    """Returns the source's path. A name such as "owner/model" that is no path is downloaded."""
    path = as_path(source)
    if not isinstance(source, str):
        return path
    name = source.strip().removeprefix("https://huggingface.co/").rstrip("/")
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith(".safetensors")
    if path.exists() or not is_name or Path(name.partition("/")[0]).exists():
        return path
    hub = require("huggingface_hub", "huggingface_hub")
    try:
        return Path(
            hub.snapshot_download(name, allow_patterns=_FETCHED, ignore_patterns=_NOT_FETCHED)
        )
    except Exception as error:  # The hub's errors have no class in common.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"There is no file or folder {path}, and the hub gave no such model: {cause}"
        ) from error


def denoisers_of(path: Path) -> list[str]:
    """Returns the subfolders of the models to convert in a diffusers pipeline, or else [""]."""
    if not (path / "model_index.json").is_file():
        return [""]
    subfolders = [child.name for child in path.iterdir() if child.is_dir()]
    if denoisers := sorted(filter(_DENOISER.fullmatch, subfolders)):
        return denoisers
    raise CheckpointError(
        f"The pipeline {path} has no transformer or unet. Name one of its folders."
    )


def cached_folder(name_or_path: str) -> Path | None:
    """Returns the folder that a model was loaded from, if it is still there. It fetches nothing."""
    if Path(name_or_path).is_dir():
        return Path(name_or_path)
    hub = require("huggingface_hub", "huggingface_hub")
    try:
        config = hub.try_to_load_from_cache(name_or_path, "config.json")
    except ValueError:  # It is no name on the hub either.
        return None
    return Path(config).parent if isinstance(config, str) else None
