"""What Hugging Face quantization configs have in common, whoever publishes them.

A block is a JSON object in a config, such as its "quantization_config", and not a block of values.
A layer has several names, as the checkpoint, transformers and vLLM may each call it differently.
"""

import enum
import fnmatch
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError
from dtype_bridge.plumbing.json_files import as_path, read_json
from dtype_bridge.plumbing.module_names import in_unicode_nfc, regex
from dtype_bridge.tensors.schemes import Scheme

Block = Mapping[str, Any]  # A JSON object in a config.
SIDECAR = "hf_quant_config.json"
_QUANTIZATION_KEYS = "quantization_config", "compression_config", "quantization"
NESTED = "in_text_config"  # A key that `find_block` adds: whether the block was in text_config.


class LayerConfig(NamedTuple):
    """What a config says of one layer."""

    scheme: Scheme | None = None
    activations: Scheme | None = None
    static: bool = False  # Whether the checkpoint holds a scale for its input.
    rotate: int | None = None
    reason: str = ""  # Why it has no scheme.


IGNORED = LayerConfig(reason="skipped by the config")
NO_TARGET = LayerConfig(reason="not a target of the config")


class Packing(enum.Enum):
    """The writers of `qweight` and `qzeros` differ in ways that only the config tells."""

    AWQ = enum.auto()
    GPTQ = enum.auto()  # Each zero point is stored one too low.
    GPTQ_BY_WORD = enum.auto()  # The same by one subtraction from a word, so a 0 borrows.
    GPTQ_V2 = enum.auto()  # Zero points are stored as they are.


class HfQuantization(NamedTuple):
    """A quantization config, as the rule by which it picks each layer's scheme."""

    method: str
    # It takes the names that a module goes by, and those of its classes.
    choose: Callable[[Sequence[str], Sequence[str]], LayerConfig]
    notes: tuple[str, ...] = ()
    targets: Sequence[str] = ()  # The modules that it names in full.
    text_only: bool = False  # It stands in the text_config of a multimodal model.
    packing: Packing | None = None  # Set if the weights are in GPTQ's or AWQ's tensors.
    is_symmetric: bool = False  # Of those.
    kv_cache: object = None  # The scheme of the KV cache, as the config spells it.


def setting(block: object, kind: type | UnionType, *keys: str) -> Any:
    """Returns the value of the first of these keys that is set, or None if none is.

    Raises if `block` is no mapping, or if the value is not of this kind.
    """
    if not isinstance(block, Mapping):
        raise ArgumentError(f"An object with {keys[0]!r} was expected, not {block!r:.80}.")
    value = next((block[key] for key in keys if block.get(key) is not None), None)
    if value is not None and not isinstance(value, kind):
        raise ArgumentError(f"{keys[0]} cannot be {value!r:.80}.")
    return value


def word(block: object, *keys: str) -> str:
    """Returns the first of these settings that is set, as a lower-case string, or "" if none is.

    The value may be a string or a string enum. A "torch." prefix is dropped.
    """
    value = setting(block, str, *keys) or ""
    return str(getattr(value, "value", value)).strip().lower().removeprefix("torch.")


def names_in(block: object, *keys: str) -> list[str]:
    """Returns the names that a setting lists, stripped and in NFC. It may be a single string."""
    names = setting(block, list | tuple | str, *keys) or []
    if isinstance(names, str):
        names = [names]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{keys[0]} must list strings, not {names!r:.80}.")
    return [in_unicode_nfc(name.strip()) for name in names if name.strip()]


def is_expert(name: str) -> bool:
    return ".experts." in f".{name}."


def any_of(regexes: list[str], key: str) -> re.Pattern[str]:
    """Returns one pattern for all the regexes. `key` is the setting that an error names."""
    matches_nothing = "(?!)"
    return regex("|".join(regexes) or matches_nothing, key)


def _skip_regex(entry: str) -> str:
    """Returns the regex of an entry of transformers' skip list: a name, a glob or a regex."""
    is_plain_name = re.fullmatch(r"[\w.]+", entry)
    if is_plain_name:  # Its dots are literal. As a regex, "layers.1." would take layers.10 too.
        return re.escape(entry.rstrip("."))
    # transformers fails on an entry such as "*.attn.*", which can only be meant as a glob.
    return fnmatch.translate(entry) if entry.startswith("*") else entry


def _transformers_skips(block: Block) -> Callable[[Sequence[str]], bool]:
    """Returns the test of whether transformers skips a layer that has these names.

    An entry of its list is a regex from the start to a dot, or else a plain suffix. So
    "model.layers.1" and "q_proj" both skip "model.layers.1.attn.q_proj". With no list, only lm_head
    is skipped.
    """
    keys = "modules_to_not_convert", "ignored_layers"
    has_list = setting(block, object, *keys) is not None  # An empty list counts, and skips nothing.
    entries = names_in(block, *keys) if has_list else ["lm_head"]
    prefixes = [rf"(?:{_skip_regex(entry)})(?:\.|$)" for entry in entries]
    prefix = any_of(prefixes, key=keys[0])
    suffixes = tuple(entries)
    return lambda names: any(prefix.match(name) or name.endswith(suffixes) for name in names)


def for_linears(
    method: str, block: Block, dense: LayerConfig, experts: LayerConfig | None = None
) -> HfQuantization:
    """Returns transformers' usual rule: every Linear and expert that is not on the skip list.

    Linears get `dense`. Experts get `experts`, or `dense` if that is None.
    """
    skips = _transformers_skips(block)

    def choose(names: Sequence[str], classes: Sequence[str]) -> LayerConfig:
        if skips(names):
            return IGNORED
        if is_expert(names[0]):
            return experts or dense
        return dense if "Linear" in classes else NO_TARGET

    return HfQuantization(method, choose)


def _block_in(holder: Block) -> dict[str, Any] | None:
    """Returns the quantization block under one of a config's usual keys, or None."""
    for key in _QUANTIZATION_KEYS:
        value = holder.get(key)
        # A string, as in "quantization": "fp8", is only a name and no block.
        if not value or isinstance(value, str):
            continue
        if hasattr(value, "to_dict"):  # It is one of transformers' config objects.
            value = value.to_dict()
        nested = setting(value, Mapping, "quantization")  # ModelOpt puts the block one level down.
        return dict(nested or value)
    return None


def _block_at(path: Path) -> Block | None:
    """Returns the quantization block of a JSON file, or the first in a folder's configs."""
    if not path.is_dir():
        return find_block(read_json(path))
    for file in (path / "config.json", path / SIDECAR):
        block = find_block(file) if file.exists() else None
        if block:
            return block
    return None


def find_block(config: object) -> Block | None:
    """Returns the quantization block of a folder, file, dict or transformers object, or None.

    In a folder, config.json comes before ModelOpt's hf_quant_config.json. In a config, the top
    level comes before "text_config", and the block gains the keys "expert_dtype" and `NESTED`. A
    dict that is itself a block is returned as it is.
    """
    if isinstance(config, str | os.PathLike):
        return _block_at(as_path(config))
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f"A config is a path, a dict or a transformers object, not {config!r:.80}."
        )
    text_config = setting(config, Mapping, "text_config") or {}
    for holder in (config, text_config):
        block = _block_in(holder)
        if block is not None:
            is_in_text_config = holder is not config
            # DeepSeek puts expert_dtype beside the block, and not in it.
            context = {"expert_dtype": holder.get("expert_dtype"), NESTED: is_in_text_config}
            return context | block
    is_itself_a_block = bool(config.keys() & {"quant_method", "quant_algo", "config_groups"})
    return config if is_itself_a_block else None


def without_quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config without its quantization blocks."""
    rest = {key: value for key, value in config.items() if key not in _QUANTIZATION_KEYS}
    nested = rest.get("text_config")
    if isinstance(nested, Mapping):
        rest["text_config"] = without_quantization_config(nested)
    return rest


def method_of(block: Block) -> str:
    """Returns a quantization config's quant_method, such as "gptq" or "compressed-tensors".

    If it names none, the method is inferred from its other keys, and is "" if they do not tell.
    """
    method = word(block, "quant_method").replace("_", "-")
    if method:
        return "modelopt" if method.startswith("modelopt") else method
    if "quant_algo" in block:
        return "modelopt"
    return "compressed-tensors" if "config_groups" in block else ""
