"""A checkpoint's source (a file, folder, pipeline or hub name), and the files beside it."""

import filecmp
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path

from dtype_bridge.checkpoints.files.folder_swap import holds_weights
from dtype_bridge.checkpoints.files.shards import CheckpointError
from dtype_bridge.checkpoints.hf import adapters
from dtype_bridge.checkpoints.reader import NOTES, Checkpoint
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models.json_files import PathLike, as_path
from dtype_bridge.models.plans.hf_config import SIDECAR

_EXPORTS = ".ckpt", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel"
# torch's pickles are as often a small extra head, so those go by their names.
_PICKLES = ".bin", ".pt", ".pth"
_PICKLED_COPIES = re.compile(
    r"(\w*pytorch_)?model\b|consolidated|optimizer|scheduler|rng_state|training_args|weights?\b"
)
_DOCUMENTS = re.compile(r"^(README|LICEN[CS]E|NOTICE)|\.(md|rst|pdf|png|jpe?g|svg)$", re.IGNORECASE)
_OTHER_COPIES = re.compile(r"consolidated|(model|diffusion_pytorch_model)\b.*\.safetensors")
_COMPANIONS = re.compile(r"token|vocab|merges|template|spiece|_config\.json")
_FETCHED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_FETCHED += ["*.pt", "*_Dense/*"]
_NOT_FETCHED = ["original/*", "onnx/*", "coreml/*", "consolidated*", "*.fp16*", "*.non_ema*"]
_NOT_FETCHED += ["*model.pt", "optimizer*", "checkpoint-*"]
_DENOISERS = "transformer", "unet"


def located(source: PathLike) -> Path:
    """A path that exists wins. Otherwise a name such as "owner/model" is fetched from the hub."""
    path = as_path(source)
    name = (
        source.strip().removeprefix("https://huggingface.co/").rstrip("/")
        if isinstance(source, str)
        else ""
    )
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


def denoiser_of(path: Path) -> str:
    """The subfolder of the model to convert in a diffusers pipeline. Elsewhere it is empty."""
    if not (path / "model_index.json").is_file():
        return ""
    for name in _DENOISERS:
        if (path / name).is_dir():
            return name
    raise CheckpointError(
        f"The pipeline {path} has no transformer or unet. Name one of its folders."
    )


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed, unless they lead back up."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any(seen.is_relative_to(path.resolve()) for seen in above):
            yield from _walk(path, above)


def _is_other_format(root: Path, path: Path) -> bool:
    name, top = path.name.removesuffix(".index.json"), path.relative_to(root).parts[0]
    if not name.endswith(_PICKLES):
        return name.endswith(_EXPORTS)
    is_elsewhere = top in ("original", "coreml", "openvino") or any(
        path.parent.glob("*.safetensors")
    )
    return is_elsewhere and bool(_PICKLED_COPIES.match(name))


def _is_carried(source: Checkpoint, root: Path, path: Path) -> bool:
    """All but other copies of the weights. Beside a lone file, only the tokenizer and configs."""
    name = path.name
    if path in source._shards.files or _is_other_format(root, path):
        return False
    if not source._path.is_dir():
        return bool(_COMPANIONS.search(name)) and name not in (SIDECAR, adapters.CONFIG)
    if path.parent == source._folder:
        stale = name in (NOTES, SIDECAR, "quantize_config.json", "quant_config.json")
        return not (
            stale
            or holds_weights(name)
            or _OTHER_COPIES.match(name)
            or name.endswith(".index.json")
        )
    is_copy = path.parent == root or path.relative_to(root).parts[0] == "original"
    return not (is_copy and ".safetensors" in name)


def carry_files(source: Checkpoint, root: Path, folder: Path, draft: Path) -> None:
    """`root` is the source's folder, or its pipeline's. A document in `folder` is the user's."""
    root = root if root.is_dir() else root.parent
    files = _walk(root) if source._path.is_dir() else (p for p in root.iterdir() if p.is_file())
    for path in files:
        if not _is_carried(source, root, path) or path.resolve().is_relative_to(draft.parent):
            continue
        there, copy = folder / path.relative_to(root), draft / path.relative_to(root)
        if not (_DOCUMENTS.search(path.name) and there.is_file()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        elif not filecmp.cmp(path, there, shallow=False):
            warnings.warn(f"{there} differs from the source's, and is kept.", stacklevel=2)


def check_apart(source: Path, folder: Path) -> None:
    here, there = os.path.realpath(source), os.path.realpath(folder)
    if Path(here).is_relative_to(there) or Path(there).is_relative_to(here):
        raise CheckpointError(f"{folder} overlaps the source, which is never changed.")
