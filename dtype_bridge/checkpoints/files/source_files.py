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


def denoiser_of(path: Path) -> str:
    """Returns the subfolder of the model to convert in a diffusers pipeline, and "" elsewhere."""
    if not (path / "model_index.json").is_file():
        return ""
    for name in _DENOISERS:
        if (path / name).is_dir():
            return name
    raise CheckpointError(
        f"The pipeline {path} has no transformer or unet. Name one of its folders."
    )


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields every visible file. Links to folders are followed, unless they lead back up."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any(seen.is_relative_to(path.resolve()) for seen in above):
            yield from _walk(path, above)


def _is_other_format(root: Path, path: Path) -> bool:
    """Returns whether a file is a copy of the weights in a format other than safetensors."""
    name = path.name.removesuffix(".index.json")
    if not name.endswith(_PICKLES):
        return name.endswith(_EXPORTS)
    is_in_export_folder = path.relative_to(root).parts[0] in ("original", "coreml", "openvino")
    is_redundant = is_in_export_folder or any(path.parent.glob("*.safetensors"))
    return is_redundant and bool(_PICKLED_COPIES.match(name))


def _is_carried(source: Checkpoint, root: Path, path: Path) -> bool:
    """Returns whether a file is copied to the new checkpoint.

    From a folder, all are but copies of the weights. Beside a lone file, only the tokenizer and
    the configs are.
    """
    name = path.name
    if path in source._shards.files or _is_other_format(root, path):
        return False
    if not source._path.is_dir():
        return bool(_COMPANIONS.search(name)) and name not in (SIDECAR, adapters.CONFIG)
    if path.parent == source._folder:
        is_stale = name in (NOTES, SIDECAR, "quantize_config.json", "quant_config.json")
        is_weights = holds_weights(name) or _OTHER_COPIES.match(name)
        return not (is_stale or is_weights or name.endswith(".index.json"))
    is_copy = path.parent == root or path.relative_to(root).parts[0] == "original"
    return not (is_copy and ".safetensors" in name)


def carry_files(source: Checkpoint, root: Path, folder: Path, draft: Path) -> None:
    """Copies the source's other files into the draft, but keeps a document that `folder` has.

    `root` is the source's folder, or its pipeline's.
    """
    root = root if root.is_dir() else root.parent
    files = _walk(root) if source._path.is_dir() else filter(Path.is_file, root.iterdir())
    for path in files:
        if not _is_carried(source, root, path) or path.resolve().is_relative_to(draft.parent):
            continue
        existing = folder / path.relative_to(root)
        copy = draft / path.relative_to(root)
        if not (_DOCUMENTS.search(path.name) and existing.is_file()):
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        elif not filecmp.cmp(path, existing, shallow=False):
            warnings.warn(f"{existing} differs from the source's, and is kept.", stacklevel=2)


def check_apart(source: Path, folder: Path) -> None:
    real_source = Path(os.path.realpath(source))
    real_folder = Path(os.path.realpath(folder))
    if real_source.is_relative_to(real_folder) or real_folder.is_relative_to(real_source):
        raise CheckpointError(f"{folder} overlaps the source, which is never changed.")
