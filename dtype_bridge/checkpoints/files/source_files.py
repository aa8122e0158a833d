"""A checkpoint's source (a file, folder, pipeline or hub name), and where it lies."""

import fnmatch
import functools
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from dtype_bridge.checkpoints.reader import NOTES
from dtype_bridge.dtypes.errors import CheckpointError, errors_about
from dtype_bridge.dtypes.libraries import require
from dtype_bridge.models import pipelines
from dtype_bridge.plumbing.json_files import PathLike, as_path, read_json

_FETCHED = ["*.safetensors", "*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_FETCHED += ["*.py", "*.pt", "*_Dense/*"]
_NOT_FETCHED = ["original/*", "onnx/*", "coreml/*", "consolidated*", "*.fp16*", "*.non_ema*"]
_NOT_FETCHED += ["*model.pt", "optimizer*", "checkpoint-*"]
_WEIGHTS_FILE = re.compile(r"\w*model(\.(?P<variant>\w+))?(-\d+-of-\d+)?\.(safetensors|bin)")


def _ignored_patterns(subfolder: str, variant: str | None) -> list[str]:
    """Returns the patterns of the files not to download, less any that hides what was asked for.

    With `variant="fp16"`, the result lacks "*.fp16*". With `subfolder="onnx"`, it lacks "onnx/*".
    """
    ignored = []
    for pattern in _NOT_FETCHED:
        hides_variant = pattern == f"*.{variant}*"
        hides_subfolder = fnmatch.fnmatch(f"{subfolder}/", pattern)
        if not hides_variant and not hides_subfolder:
            ignored.append(pattern)
    return ignored


def _downloaded(name: str, subfolder: str, variant: str | None, **hub_options: Any) -> Path:
    """Downloads a model's files without the copies of its weights, and returns their folder.

    A pipeline's part that is then left with no safetensors gets those of its fp16 variant.

    `name` is the model's on the hub. With a `subfolder`, only that is fetched, though the folder
    returned is still the top level. `variant` is a suffix of the weights' files, such as "fp16".
    """
    # It imports the module. The second name is pip's, for the error.
    hub = require("huggingface_hub", "huggingface_hub")
    download = functools.partial(hub.snapshot_download, name, **hub_options)
    fetched = [f"{subfolder}/{pattern}" for pattern in _FETCHED] if subfolder else _FETCHED
    ignored = _ignored_patterns(subfolder, variant)
    folder = Path(download(allow_patterns=fetched, ignore_patterns=ignored))
    # A part is one model of a diffusers pipeline, in a subfolder of its own.
    if subfolder or not is_pipeline_folder(folder):
        return folder
    for part in _model_folders(folder):
        if not any((folder / part).glob("*.safetensors")):  # It may have only this variant.
            download(allow_patterns=[f"{part}/*.fp16*.safetensors"])
    return folder


def located(
    source: PathLike, subfolder: str = "", variant: str | None = None, **hub_options: Any
) -> Path:
    """Returns the source's path. A name such as "owner/model" that is no path is downloaded.

    `subfolder` is appended to the result. `variant`, such as "fp16", and `hub_options`, such as
    `revision`, only affect a download. Only a str can be a hub name, or a model's URL there.
    """
    path = as_path(source)
    if not isinstance(source, str):
        return path / subfolder
    name = source.strip().removeprefix("https://huggingface.co/").rstrip("/")
    # A name on the hub is "owner/model", or only "model".
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith(".safetensors")
    owner = name.partition("/")[0]  # If a folder here has this name, a path below it was meant.
    is_local_path = path.exists() or not is_name or Path(owner).exists()
    if is_local_path:
        return path / subfolder
    require("huggingface_hub", "huggingface_hub")  # Here, so that its error is not rewrapped below.
    try:
        return _downloaded(name, subfolder, variant, **hub_options) / subfolder
    except Exception as error:  # The hub's errors have no class in common.
        cause = str(error).strip().partition("\n")[0]
        raise CheckpointError(
            f"There is no file or folder {path}, and the hub gave no such model: {cause}"
        ) from error


def _model_folders(pipeline: Path) -> list[str]:
    """Returns the names of a pipeline's subfolders that hold a model, such as "unet" and "vae"."""
    return sorted(child.name for child in pipeline.iterdir() if (child / "config.json").is_file())


def is_pipeline_folder(path: Path) -> bool:
    return (path / "model_index.json").is_file()


def sole_part(path: Path) -> str | None:
    """Returns the name of a pipeline's denoiser if that lies at its top level, or else None.

    Early diffusers pipelines have no subfolders, so only model_index.json gives the name, such as
    "unet". The result is None for a pipeline with subfolders, and for any other path.
    """
    if not is_pipeline_folder(path) or _model_folders(path):
        return None
    index = read_json(path / "model_index.json")
    return next(filter(pipelines.DENOISER.fullmatch, index), None)


def parts_of(path: Path, parts: pipelines.PartNames = None) -> list[str]:
    """Returns the subfolders of the models to convert in a diffusers pipeline, or else [""].

    `parts` names them, and None means the denoisers (the transformer or unet). "" stands for `path`
    itself. Raises for a name that the pipeline lacks.
    """
    if not is_pipeline_folder(path):
        if parts is not None:
            raise CheckpointError(f"parts is for a diffusers pipeline, and {path} is none.")
        return [""]
    with errors_about(path):
        # An early pipeline has no subfolders, and keeps its one model at the top level.
        if (name := sole_part(path)) is not None:
            pipelines.chosen_parts([name], parts)  # It refuses any other name.
            return [""]
        return pipelines.chosen_parts(_model_folders(path), parts)


def converted_parts(path: Path) -> list[str]:
    """Returns the parts of a pipeline that we wrote, and its denoisers whoever wrote them.

    The denoisers come first. For a model that is no pipeline, it returns [""].
    """
    folders = _model_folders(path) if is_pipeline_folder(path) else []
    ours = [name for name in folders if (path / name / NOTES).exists()]
    denoisers = [name for name in folders if pipelines.DENOISER.fullmatch(name)]
    others = [name for name in ours if name not in denoisers]
    # With neither, `parts_of` gives [""] for a model at the top level, or raises.
    return [*denoisers, *others] or parts_of(path)


def variant_of(pipeline: Path) -> str | None:
    """Returns the variant that diffusers needs to load the pipeline, or None if it needs none.

    It needs one, such as "fp16", if a part has only weights such as "model.fp16.safetensors".
    """
    for name in _model_folders(pipeline):
        matches = [_WEIGHTS_FILE.fullmatch(file.name) for file in (pipeline / name).iterdir()]
        variants = {match["variant"] for match in matches if match}
        has_plain_weights = None in variants  # "model.safetensors" has the variant None.
        if variants and not has_plain_weights:
            return min(variants)
    return None


def weights_of_variant(folder: Path, variant: str | None) -> Path:
    """Returns the index or the file of a variant, such as "fp16", or the folder if it has none."""
    if variant:
        for pattern in f"*.safetensors.index.{variant}.json", f"*.{variant}.safetensors":
            if file := next(folder.glob(pattern), None):
                return file
    return folder


class _CachedFolder(NamedTuple):
    """The folder <cache>/models--<owner>--<model>/snapshots/<commit>/<subfolders>."""

    cache: Path
    hub_name: str
    commit: str
    subfolders: list[str]


def _in_hub_cache(folder: Path) -> _CachedFolder | None:
    """Parses the path of a folder in the Hugging Face cache. Returns None for any other folder."""
    snapshots = next((above for above in folder.parents if above.name == "snapshots"), None)
    if snapshots is None:
        return None
    repository = snapshots.parent
    if not repository.name.startswith("models--"):
        return None
    hub_name = repository.name.removeprefix("models--").replace("--", "/")
    commit, *subfolders = folder.relative_to(snapshots).parts
    return _CachedFolder(repository.parent, hub_name, commit, subfolders)


def fetch_notes(folder: Path) -> None:
    """Downloads a model's dtype_bridge.json into its folder in the Hugging Face cache.

    transformers and diffusers download only their own files. It does nothing for a folder outside
    that cache, and only warns if the download fails.
    """
    cached = _in_hub_cache(folder)
    if cached is None:
        return
    hub = require("huggingface_hub", "huggingface_hub")
    name = cached.hub_name
    where = {
        "filename": "/".join([*cached.subfolders, NOTES]),
        "revision": cached.commit,
        "cache_dir": cached.cache,
    }
    if hub.try_to_load_from_cache(name, **where) is not None:  # It is there, or known not to be.
        return
    try:
        hub.hf_hub_download(name, **where)
    except hub.errors.RemoteEntryNotFoundError:
        pass  # Only a model that we wrote has the file.
    except Exception as error:  # The hub's errors have no class in common.
        warnings.warn(
            f"{NOTES} of {name} could not be fetched, so any `compute` is not applied, and global "
            f"scales may differ in their last bit: {type(error).__name__}.",
            stacklevel=2,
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
