"""Which of the files beside a checkpoint's weights belong to the model, and copying them.

The source is the checkpoint that is converted. A model's own files, such as its tokenizer's, are
copied into the draft, which is the temporary folder in which the result is built.
"""

import filecmp
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from dtype_bridge.checkpoints.files.folder_swap import (
    MORE_TEMPLATES,
    TOKENIZER_FILES,
    holds_weights,
)
from dtype_bridge.checkpoints.files.permissions import restrict
from dtype_bridge.checkpoints.files.shards import check_link
from dtype_bridge.checkpoints.reader import NOTES, Checkpoint
from dtype_bridge.dtypes.errors import CheckpointError
from dtype_bridge.layouts.config import SIDECAR

_MOST_NAMED = 12  # Of the files that are left out, in a warning.
_PREPROCESSING = re.compile(
    r"(generation|(video_)?(pre)?processor|audio_tokenizer)_config\.json|bpe\.codes|dict\.txt"
    r"|(normalizer|emoji|alphabet|byte_maps|word_shape|word_pronunciation)\.json"
    r"|(entity_|target_)?vocab(-src|-tgt)?\.(json|txt)|.*\.(tiktoken|spm|tokenizer)"
    r"|(tokenizer|spm\w*|sentencepiece|tiktoken)\.model(\.v\d+)?"
)
_CONFIGS = re.compile(
    r"((adapter|scheduler|sentence_\w+|model)_)?config(_sentence_transformers|_setfit)?\.json"
    r"|((modular_)?model_index|modules|params|speaker_embeddings_path)\.json|config\.ya?ml"
    r"|.*\.index(\.\w+)?\.json|model_head\.pkl|.*\.jinja"
)
# Subfolders that a model may have besides those with a config and weights of their own.
_SUBFOLDERS = re.compile(rf"\d+_\w+|\w*tokenizer\w*|assets|{MORE_TEMPLATES}")
_WHOLE_SUBFOLDERS = "language_model", "speaker_embeddings"  # Of Wav2Vec2 and Bark.
_INDEX = re.compile(r".*\.index(\.\w+)?\.json")
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+(\.+)([\w.]*)\s+import\s+\(?\s*(\w+)", re.MULTILINE)
_DOCUMENTS = re.compile(r"(README|LICEN[CS]E|NOTICE|USE_POLICY).*", re.I)
_IMAGES = re.compile(r".*\.(png|jpe?g|svg)", re.I)
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|npz|h5|msgpack|ot|tflite|onnx(_data)?)")
# What a second copy of the model's weights is called, and what a trainer leaves beside them.
_COPIES = re.compile(
    r"((\w*pytorch|tf|\w*flax|rust|decoder\w*|encoder|openvino)_)?model(\b|_(fp|int|q|fsdp))"
    r"|consolidated|weights?\b"
)
# A word in the name of a further part of a model. Any other such file may be its owner's data.
_PARTS = re.compile(
    r"adapter|codec|decoder|encoder|head|linear|projector|tokenizer|vae|vocoder", re.I
)
_TRAINING_STATE = re.compile(
    r"(optimizer|rng_state|random_states|train)\w*|(scheduler|scaler|val)\b"
)
_FOLDERS_OF_COPIES = re.compile(r"original|onnx|coreml|openvino|runs|wandb|checkpoint-\d+")
# These describe the source's weights, and are written anew or not at all.
_OUTDATED = NOTES, SIDECAR, "quantize_config.json", "quant_config.json", "quantization_config.json"


class Companions(NamedTuple):
    """A source's files besides its weights, by their paths below `root`."""

    root: Path
    own: list[Path]
    left_out: list[Path]


def visible_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files below a folder that are not hidden, and broken links too.

    Links to folders are followed, unless that would loop. `above` is for the recursion: it holds
    the real paths of the folders that are being listed already.
    """
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir():
            yield path
            continue
        leads_back_up = any(seen.is_relative_to(path.resolve()) for seen in above)
        if not leads_back_up:
            yield from visible_files(path, above)


def is_for_preprocessing(path: Path) -> bool:
    """Returns whether the file is named as a tokenizer's, a processor's or a generation config."""
    return bool(TOKENIZER_FILES.fullmatch(path.name) or _PREPROCESSING.fullmatch(path.name))


def code_of(folder: Path) -> set[Path]:
    """Returns the Python files that the configs in a folder name, and all that those import."""
    # First the files that the configs name, in the folder or one level down.
    configs = [*folder.glob("*config.json"), *folder.glob("*model_index.json")]
    text = "".join(path.read_text("utf-8", "replace") for path in configs if path.is_file())
    pending = []
    for path in (*folder.glob("*.py"), *folder.glob("*/*.py")):
        # A config names a file as "stem", "stem.Class" or "owner/repository--stem.Class".
        if re.search(rf'("|--){re.escape(path.stem)}[."]', text):
            pending.append(path)

    # Then whatever those import relatively, and so on, as far as it lies in the folder.
    code = set()
    while pending:
        path = pending.pop()
        if path in code:
            continue
        is_file_in_folder = path.is_file() and path.is_relative_to(folder)
        if not is_file_in_folder:
            continue
        code.add(path)
        pending += _relative_imports(path)
    return code


def _relative_imports(path: Path) -> Iterator[Path]:
    """Yields each file that a Python file's relative imports could mean, whether or not it exists.

    `from .a import b` gives a.py, a/__init__.py and a/b.py.
    """
    for dots, module, name in _RELATIVE_IMPORT.findall(path.read_text("utf-8", "replace")):
        levels_up = min(len(dots), len(path.parents))
        package = path.parents[levels_up - 1]  # One dot is the file's own folder, `parents[0]`.
        imported = package.joinpath(*module.split("."))
        yield from (Path(f"{imported}.py"), imported / "__init__.py", imported / f"{name}.py")


def _is_models_subfolder(folder: Path) -> bool:
    """Returns whether a subfolder belongs to the model.

    It does if it has a known name such as "1_Pooling", lies in a pipeline, or has both a config and
    weights.
    """
    if _SUBFOLDERS.fullmatch(folder.name) or (folder.parent / "model_index.json").exists():
        return True
    names = os.listdir(folder)
    return any(map(_CONFIGS.fullmatch, names)) and any(map(_WEIGHTS.fullmatch, names))


def _is_mentioned(root: Path, path: Path) -> bool:
    """Returns whether the model's README, configs or code name this file."""
    texts = [
        *root.glob("README*"),
        *root.glob("*config.json"),
        *root.glob("*.yaml"),
        *code_of(root),
    ]
    return any(path.name in text.read_text("utf-8", "replace") for text in texts if text.is_file())


def _is_companion_model(source: Checkpoint, root: Path, path: Path) -> bool:
    """Returns whether a file of weights is another part of the model, such as a vocoder.

    `root` is the source's folder, or that of its pipeline. A trainer's state and a second copy of
    the model's own weights are no such part.
    """
    if _TRAINING_STATE.match(path.name):
        return False
    # Beside the converted weights, it needs a name such as "vocoder.pt", or a mention in the
    # README, configs or code.
    if path.parent == source._folder:
        if _COPIES.match(path.name):
            return False
        return bool(_PARTS.search(path.name)) or _is_mentioned(root, path)
    if path.parent == root:  # Weights at a pipeline's top level are a single-file copy of it.
        return False
    # In any other subfolder all weights count, but for a copy of its safetensors in another format.
    is_other_format = path.suffix != ".safetensors" and any(path.parent.glob("*.safetensors"))
    return not (is_other_format and _COPIES.match(path.name))


def _belongs_to_model(
    source: Checkpoint, root: Path, path: Path, own_subfolders: Collection[str]
) -> bool:
    """Returns whether a file belongs to the model, by where it lies and then by its kind.

    `root` is the source's folder, or that of its pipeline. `path` is a file below it.
    `own_subfolders` names the subfolders of `root` that belong to the model, such as "1_Pooling".
    """
    if not source._path.is_dir():  # A lone file may lie among anything.
        return is_for_preprocessing(path)
    top_level_name = path.relative_to(root).parts[0]
    # Folders such as "onnx" hold other copies of the model. Only a tokenizer in "original" is kept.
    if _FOLDERS_OF_COPIES.fullmatch(top_level_name):
        return top_level_name == "original" and is_for_preprocessing(path)
    if top_level_name in _WHOLE_SUBFOLDERS:
        return True
    is_in_own_folder = path.parent == root or top_level_name in own_subfolders
    return is_in_own_folder and _is_models_kind_of_file(source, root, path)


def _is_models_kind_of_file(source: Checkpoint, root: Path, path: Path) -> bool:
    """Returns whether a file in one of the model's folders is of a kind that belongs to it.

    Configs, licences and the files of tokenizers and processors are. Weights are if they are a
    further part of the model, and images if its README, configs or code name them.
    """
    if _WEIGHTS.fullmatch(path.name):
        return _is_companion_model(source, root, path)
    if _IMAGES.fullmatch(path.name):
        return _is_mentioned(root, path)
    is_known = _CONFIGS.fullmatch(path.name) or _DOCUMENTS.fullmatch(path.name)
    # Such as quantize_config.json. The caller has dropped the one beside the converted weights, so
    # this one describes weights that are copied unchanged.
    describes_weights = path.name in _OUTDATED
    return bool(is_known or describes_weights or is_for_preprocessing(path))


def _is_rewritten(source: Checkpoint, path: Path) -> bool:
    """Returns whether a conversion writes this file anew or drops it, and so does not copy it."""
    if path in source._shards.files:
        return True
    is_about_weights = holds_weights(path.name) or _INDEX.fullmatch(path.name) is not None
    is_replaced = is_about_weights or path.name in (*_OUTDATED, "config.json")
    return path.parent == source._folder and is_replaced


def _own_subfolders(root: Path, files: list[Path]) -> set[str]:
    """Returns the names of `root`'s subfolders that hold any of `files` and belong to the model."""
    names = {path.relative_to(root).parts[0] for path in files if path.parent != root}
    return {name for name in names if _is_models_subfolder(root / name)}


def _own_code(root: Path, files: list[Path]) -> set[Path]:
    """Returns the model's remote code: the Python files that a config names, and their imports.

    `files` are all those below `root`. The configs that count are in `root`, and in each folder
    that holds a Python file.
    """
    folders_with_code = {path.parent for path in files if path.suffix == ".py"}
    if not folders_with_code:
        return set()
    code: set[Path] = set()
    for folder in {root, *folders_with_code}:
        code |= code_of(folder)
    return code


def companions_of(source: Checkpoint, root: Path, without: Collection[str] = ()) -> Companions:
    """Sorts the files beside a checkpoint's weights into the model's own and the rest.

    `root` is the source or its pipeline. If it is one file, only the files of a tokenizer or
    processor beside it count. The subfolders in `without`, and the files that the conversion writes
    anew, are in neither list. Raises if one of the model's own is a broken link.
    """
    if root.is_dir():
        files = list(visible_files(root))
    else:
        root = root.parent
        files = [path for path in sorted(root.iterdir()) if is_for_preprocessing(path)]
    own_subfolders = _own_subfolders(root, files)
    own_code = _own_code(root, files)

    companions = Companions(root, own=[], left_out=[])
    for path in files:
        relative = path.relative_to(root)
        if _is_rewritten(source, path) or relative.parts[0] in without:
            continue
        is_own = path in own_code or _belongs_to_model(source, root, path, own_subfolders)
        if is_own:
            check_link(path)
        if is_own and path.is_file():
            companions.own.append(relative)
        else:
            companions.left_out.append(relative)
    return companions


def notes_on_left_out(companions: Companions) -> Iterator[str]:
    """Yields one warning that names the files that are not copied, if there are any."""
    names = [str(path) for path in companions.left_out]
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED:] = [f"and {len(names) - _MOST_NAMED} more"]
    if names:
        yield f"Left out, as copies of the weights or no part of the model: {', '.join(names)}."


def copy(companions: Companions, folder: Path, draft: Path) -> None:
    """Copies the model's own files into `draft`, no more readable than they were.

    A README or licence is not copied if `folder`, which the draft will go into, has one of that
    name. It warns if the two differ.
    """
    for relative in companions.own:
        original = companions.root / relative
        existing = folder / relative
        if _DOCUMENTS.fullmatch(relative.name) and existing.is_file():
            if not filecmp.cmp(original, existing, shallow=False):
                warnings.warn(f"{existing} differs from the source's, and is kept.", stacklevel=2)
            continue
        (draft / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(original, draft / relative)
        # `restrict` takes from the group and others what they may not do with the original.
        for part in relative, *relative.parents:  # A private folder hides all that is in it.
            restrict(draft / relative, companions.root / part)


def _link_chain(path: Path) -> Iterator[Path]:
    """Yields a file's own location and, if it is a symlink, each link on the way and the target.

    For a -> b -> c, it yields a, b and c, where `resolve` would give only c. The folders in each
    path are resolved. It ends at a file that is no link, or where the links form a loop.
    """
    seen = set()
    # A file that is no link leads to itself, and so ends the loop too.
    while (place := path.parent.resolve() / path.name) not in seen:
        seen.add(place)
        yield place
        path = place.parent / os.readlink(place) if place.is_symlink() else place


def _files_of_source(source: Checkpoint, companions: Companions) -> list[Path]:
    """Returns the source's files, which a conversion must not change.

    For a folder, those are all that are not hidden. For a lone file of weights, they are that file,
    and the config and companions beside it.
    """
    files = [*source._shards.files, source._folder / "config.json"]
    if source._path.is_dir():
        files += visible_files(companions.root)
    else:
        files += [source._path.parent / path for path in companions.own]
    return [file for file in files if os.path.lexists(file)]


def check_apart(source: Checkpoint, companions: Companions, folder: Path) -> None:
    """Raises if writing in `folder` could change what the source holds.

    That is so if either lies within the other, or if one of the source's files lies in `folder` or
    is a link that leads through it.
    """
    real_folder = Path(os.path.realpath(folder))
    root = companions.root if source._path.is_dir() else source._path
    real_root = Path(os.path.realpath(root))
    if real_root.is_relative_to(real_folder) or real_folder.is_relative_to(real_root):
        raise CheckpointError(f"{folder} overlaps the source, which is never changed.")

    for file in _files_of_source(source, companions):
        if any(place.is_relative_to(real_folder) for place in _link_chain(file)):
            raise CheckpointError(
                f"The source's {file} lies in {folder} or links into it, and the source is never "
                "changed. Choose another destination."
            )
