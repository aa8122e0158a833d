"""Hugging Face quantization configs, each read by its own rules."""

import enum
import fnmatch
import itertools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from types import UnionType
from typing import Any, NamedTuple

from dtype_bridge.dtypes.errors import ArgumentError, naming
from dtype_bridge.plumbing.json_files import as_path, read_json
from dtype_bridge.plumbing.module_names import composed, lineage, regex
from dtype_bridge.tensors.rounding.hadamard import check_size
from dtype_bridge.tensors.schemes import PRESETS, Scheme, can_be_static

Choice = dict[str, Any]
_Block = Mapping[str, Any]  # A JSON object in a config.
IGNORED: Choice = {"reason": "skipped by the config"}
_NO_TARGET: Choice = {"reason": "not a target of the config"}
SIDECAR = "hf_quant_config.json"
_BLOCKS = "quantization_config", "compression_config", "quantization"
_NESTED = "in_text_config"  # A key that `find_block` adds.


class Packing(enum.Enum):
    """The writers of `qweight` and `qzeros` differ in ways that only the config tells."""

    AWQ = enum.auto()
    GPTQ = enum.auto()  # Each zero point is stored one too low.
    GPTQ_BY_WORD = enum.auto()  # The same by one subtraction from a word, so a 0 borrows.
    GPTQ_V2 = enum.auto()  # Zero points are stored as they are.


class HfQuantization(NamedTuple):
    """A quantization config, as the rule by which it picks each layer's scheme."""

    method: str
    # From the names that a module goes by and those of its classes, to its scheme and activations.
    # "static" says that the checkpoint holds a scale for its input.
    choose: Callable[[Sequence[str], Sequence[str]], Choice]
    notes: tuple[str, ...] = ()
    targets: Sequence[str] = ()  # The modules that it names in full.
    text_only: bool = False  # It stands in the text_config of a multimodal model.
    packing: Packing | None = None  # Set if the weights are in GPTQ's or AWQ's tensors.
    is_symmetric: bool = False  # Of those.
    kv_cache: object = None  # The scheme of the KV cache, as the config spells it.


def _get(block: object, kind: type | UnionType, *keys: str) -> Any:
    """Returns the value of the first of these keys that is set, which must be of this kind."""
    if not isinstance(block, Mapping):
        raise ArgumentError(f"An object with {keys[0]!r} was expected, not {block!r:.80}.")
    value = next((block[key] for key in keys if block.get(key) is not None), None)
    if value is not None and not isinstance(value, kind):
        raise ArgumentError(f"{keys[0]} cannot be {value!r:.80}.")
    return value


def _word(block: object, *keys: str) -> str:
    """Returns a string or enum value in lower case, or "" if none of the keys is set."""
    value = _get(block, str, *keys) or ""
    return str(getattr(value, "value", value)).strip().lower().removeprefix("torch.")


def _names(block: object, *keys: str) -> list[str]:
    names = _get(block, list | tuple | str, *keys) or []
    if isinstance(names, str):
        names = [names]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"{keys[0]} must list strings, not {names!r:.80}.")
    return [composed(name.strip()) for name in names if name.strip()]


def is_expert(name: str) -> bool:
    return ".experts." in f".{name}."


def _any_of(regexes: list[str], key: str) -> re.Pattern[str]:
    matches_nothing = "(?!)"
    return regex("|".join(regexes) or matches_nothing, key)


def _transformers_skips(block: _Block) -> Callable[[Sequence[str]], bool]:
    """Returns the test of whether transformers skips a layer that has these names.

    An entry of its list is a regex from the start to a dot, or else a plain suffix.
    """
    keys = "modules_to_not_convert", "ignored_layers"
    entries = ["lm_head"] if _get(block, object, *keys) is None else _names(block, *keys)

    def source(entry: str) -> str:
        if re.fullmatch(r"[\w.]+", entry):  # As a regex, "layers.1." would take layers.10 too.
            return re.escape(entry.rstrip("."))
        # transformers fails on an entry such as "*.attn.*", which can only be meant as a glob.
        return fnmatch.translate(entry) if entry.startswith("*") else entry

    prefix = _any_of([rf"(?:{source(entry)})(?:\.|$)" for entry in entries], keys[0])
    suffixes = tuple(entries)
    return lambda names: any(prefix.match(name) or name.endswith(suffixes) for name in names)


def _for_linears(
    method: str, block: _Block, dense: Choice, experts: Choice | None = None
) -> HfQuantization:
    """A method that transformers applies to every Linear and every expert not on its skip list."""
    skips = _transformers_skips(block)

    def choose(names: Sequence[str], classes: Sequence[str]) -> Choice:
        if skips(names):
            return IGNORED
        if is_expert(names[0]):
            return experts or dense
        return dense if "Linear" in classes else _NO_TARGET

    return HfQuantization(method, choose)


def _fp8(block: _Block) -> HfQuantization:
    element = _word(block, "fmt") or "e4m3"
    expert_dtype = _word(block, "expert_dtype")
    if expert_dtype not in ("", "fp8", "fp4"):
        raise ArgumentError(f"fp8 with expert_dtype={block['expert_dtype']!r} is not supported.")
    is_mx = _word(block, "quant_method") == "mxfp8"
    size = _get(block, list | tuple, "weight_block_size") or ((1, 32) if is_mx else ())
    their_scale = _word(block, "scale_fmt") or ("e8m0" if is_mx else "float32")
    scale = {"float": "float32", "ue8m0": "e8m0"}.get(their_scale, their_scale)
    static = _word(block, "activation_scheme") == "static"
    inputs = Scheme(element) if static else Scheme(element, size[-1:], scale)
    dense = {"scheme": Scheme(element, size, scale), "activations": inputs, "static": static}
    experts = dense | {"scheme": PRESETS["mxfp4"]} if expert_dtype == "fp4" else dense
    if algorithm := _word(block, "moe_quant_algo"):  # ModelOpt converted the experts afterwards.
        experts = _modelopt_choice({"quant_algo": algorithm})
    return _for_linears("fp8", block, dense, experts)


def _mxfp4(block: _Block) -> HfQuantization:
    return _for_linears("mxfp4", block, _NO_TARGET, {"scheme": PRESETS["mxfp4"]})


_PACKINGS = {
    ("awq", "gemm"): Packing.AWQ,
    ("gptq", "gemm"): Packing.GPTQ,
    ("gptq", "gptq"): Packing.GPTQ,
    ("gptq", "gptq_v2"): Packing.GPTQ_V2,
    ("auto-round", "auto_round:auto_awq"): Packing.AWQ,
    ("auto-round", "auto_round:auto_gptq"): Packing.GPTQ,
    ("auto-round", "auto_round:gptqmodel"): Packing.GPTQ_V2,
    ("auto-round", "auto_round"): Packing.GPTQ_V2,
}


def _packed_choice(block: _Block) -> Choice:
    bits = _get(block, int, "bits", "w_bit") or 4
    if bits >= 16:
        return IGNORED
    if bits not in (2, 4, 8) or _word(block, "data_type") not in ("", "int"):
        kind = _word(block, "data_type") or "int"
        raise ArgumentError(f"Integers of 2, 4 and 8 bits are read, not {bits}-bit {kind}.")
    size = _get(block, int, "group_size", "q_group_size") or 128
    return {"scheme": Scheme(f"uint{bits}", size, zero_point=True)}


def _packed_exceptions(block: _Block) -> list[tuple[re.Pattern[str], Choice]]:
    """Returns GPTQModel's `dynamic` rules and AutoRound's `extra_config`. The first match wins."""
    exceptions = []
    for key in "dynamic", "extra_config":
        for rule, changes in (_get(block, Mapping, key) or {}).items():
            if not isinstance(changes, Mapping):
                raise ArgumentError(f"{key} must give {rule!r} an object, not {changes!r:.80}.")
            source = rule.removeprefix("+:").removeprefix("-:")
            if key == "extra_config" and re.fullmatch(r"[\w.]+", rule):
                source = rf"{re.escape(rule)}$"
            choice = IGNORED if rule.startswith("-:") else _packed_choice({**block, **changes})
            exceptions.append((regex(source, rule), choice))
    return exceptions


def _packed_integers(block: _Block) -> HfQuantization:
    """GPTQ, AWQ and AutoRound, which all store a zero point for each group."""
    method = _method_of(block)
    usual_form = "auto_round:auto_gptq" if method == "auto-round" else "gemm"
    keys = "packing_format", "checkpoint_format", "format", "version"
    form = _word(block, *keys if method == "auto-round" else keys[1:]) or usual_form
    if (packing := _PACKINGS.get((method, form))) is None:
        raise ArgumentError(f"{method} in the format {form!r} is not supported.")
    writers = _names(_get(block, Mapping, "meta") or {}, "quantizer")
    if packing is Packing.GPTQ and any(writer.startswith("gptqmodel") for writer in writers):
        packing = Packing.GPTQ_BY_WORD
    usual = _for_linears(method, block, _packed_choice(block))
    exceptions = _packed_exceptions(block)

    def choose(names: Sequence[str], classes: Sequence[str]) -> Choice:
        choice = usual.choose(names, classes)
        matching = (other for rule, other in exceptions if any(map(rule.match, names)))
        return choice if choice is _NO_TARGET else next(matching, choice)

    return HfQuantization(method, choose, packing=packing, is_symmetric=block.get("sym") is True)


def _torchao(block: _Block) -> HfQuantization:
    """Only the weights are taken from it. Each one's scheme follows from its tensors."""
    unknown = {"reason": "torchao's config is not read"}
    quantizes_inputs = "Activation" in repr(block.get("quant_type"))
    notes = ("torchao's scheme for the inputs is not applied.",) if quantizes_inputs else ()
    return HfQuantization("torchao", lambda names, classes: unknown, notes)


def _compressed_scheme(arguments: _Block, packing: str) -> Scheme:
    kind = _word(arguments, "type") or "int"
    bits = _get(arguments, int, "num_bits") or 8
    size = _get(arguments, int, "group_size")
    affine = arguments.get("symmetric") is False
    strategy = _word(arguments, "strategy") or ("tensor" if not size else "group")
    tile = _get(arguments, list | tuple | str, "block_structure")
    if isinstance(tile, str):
        tile = [int(n) if n.strip().isdecimal() else n for n in tile.split("x")]
    blocks = {
        "tensor": (),
        "channel": -1,
        "token": -1,
        "group": size,
        "tensor_group": size,
        "block": tile,
    }
    element = {("float", 8): "e4m3", ("float", 4): "e2m1"}.get((kind, bits), f"{kind}{bits}")
    if blocks.get(strategy) is None or kind not in ("int", "float") or bits > 8:
        raise ArgumentError(f"{bits}-bit {kind} values by strategy {strategy!r} are not supported.")
    if arguments.get("actorder") in (True, "group", "dynamic"):
        raise ArgumentError("actorder='group', which reorders the columns, is not supported.")
    if strategy == "tensor_group":
        return Scheme(element, size, "e4m3", global_scale=True)
    is_mx = packing.startswith("mxfp") or str(arguments.get("scale_dtype")).endswith("uint8")
    return Scheme(element, blocks[strategy], "e8m0" if is_mx else "float32", zero_point=affine)


class _Closeness(enum.IntEnum):
    """How a compressed-tensors list matches a layer. The closest match wins."""

    NONE = 0
    BY_CLASS = 1
    BY_PREFIX = 2  # By a regex from the start, or by an entry that ends in a dot.
    BY_NAME = 3


def _compressed_matcher(entries: list[str]) -> Callable[[Sequence[str], Sequence[str]], _Closeness]:
    exact = set(entries)
    prefixes = tuple(entry for entry in entries if entry.endswith("."))
    regexes = [regex(entry[3:], entry) for entry in entries if entry.startswith("re:")]

    def closeness(names: Sequence[str], classes: Sequence[str]) -> _Closeness:
        if not exact.isdisjoint(names):
            return _Closeness.BY_NAME
        for name in names:
            if f"{name}.".startswith(prefixes) or any(pattern.match(name) for pattern in regexes):
                return _Closeness.BY_PREFIX
        return _Closeness.NONE if exact.isdisjoint(classes) else _Closeness.BY_CLASS

    return closeness


def _rotations(transforms: _Block) -> Callable[[Sequence[str], Sequence[str]], int | None]:
    """Returns the size of the Hadamard transform of a layer's input and weight, by its names."""
    rules = []
    for title, group in (_get(transforms, Mapping, "config_groups") or {}).items():
        uses = _get(group, list | tuple, "apply") or []
        locations = sorted((_word(use, "location"), bool(use.get("inverse"))) for use in uses)
        layers = {(tuple(_names(use, "targets")), tuple(_names(use, "ignore"))) for use in uses}
        is_sylvester = _word(group, "type") == "hadamard" and not group.get("randomize")
        is_of_inputs = locations == [("input", False), ("weight_input", True)] and len(layers) == 1
        if not (is_sylvester and is_of_inputs and group.get("head_dim")):
            raise ArgumentError(
                f"transform_config's {title!r} is not supported. Only a block Hadamard transform "
                "of layers' inputs and weights is."
            )
        targets, ignored = (_compressed_matcher(list(entries)) for entries in layers.pop())
        rules.append((targets, ignored, check_size(group["head_dim"], "head_dim")))

    def size_for(names: Sequence[str], classes: Sequence[str]) -> int | None:
        for targets, ignored, size in rules:
            if targets(names, classes) and not ignored(names, classes):
                return size
        return None

    return size_for


def _compressed_tensors(block: _Block) -> HfQuantization:
    sparse = _get(block, Mapping, "sparsity_config") or {}
    if _word(sparse, "format") not in ("", "dense"):
        raise ArgumentError(f"The sparse format {sparse['format']!r} is not supported.")
    rotation_of = _rotations(_get(block, Mapping, "transform_config") or {})
    groups, targets = [], []
    for title, group in (_get(block, Mapping, "config_groups") or {}).items():
        with naming(title):
            packing = _word(group, "format") or _word(block, "format")
            if "marlin" in packing:
                raise ArgumentError(f"The format {packing!r} is not supported.")
            weights = group.get("weights")
            inputs = group.get("input_activations")
            scheme = _compressed_scheme(weights, packing) if weights else None
            activations = _compressed_scheme(inputs, packing) if inputs else None
            static = can_be_static(activations) and inputs.get("dynamic") is not True
            choice: Choice = {"scheme": scheme, "activations": activations, "static": static}
            entries = _names(group, "targets")
            targets += [entry for entry in entries if "." in entry and not entry.startswith("re:")]
            groups.append((_compressed_matcher(entries), choice))
    ignores = _compressed_matcher(_names(block, "ignore"))

    def choose(names: Sequence[str], classes: Sequence[str]) -> Choice:
        size = rotation_of(names, classes)
        if ignores(names, classes):
            return IGNORED if size is None else IGNORED | {"rotate": size}
        best_closeness, best_choice = _Closeness.NONE, _NO_TARGET
        for matcher, choice in groups:
            closeness = matcher(names, classes)
            if closeness > best_closeness:
                best_closeness, best_choice = closeness, choice
        return best_choice if size is None else best_choice | {"rotate": size}

    return HfQuantization("compressed-tensors", choose, targets=targets)


_MODELOPT = {  # weights, activations
    "fp8": ("fp8", "fp8"),
    "fp8_per_channel_per_token": ("fp8_row", "fp8_row"),
    "fp8_pb_wo": ("fp8_block", None),
    "mxfp8": ("mxfp8", "mxfp8"),
    "mxfp4": ("mxfp4", "mxfp4"),
    "w4a16_mxfp4": ("mxfp4", None),
    "w4a8_mxfp4_fp8": ("mxfp4", "fp8"),
    "w8a16": ("int8_row", None),
    "nvfp4": ("nvfp4", "nvfp4"),
    "w4a16_nvfp4": ("nvfp4", None),
}


def _modelopt_choice(block: _Block) -> Choice:
    algorithm = _word(block, "quant_algo")
    size = _get(block, int, "group_size") or 16
    if algorithm not in _MODELOPT:
        raise ArgumentError(f"modelopt's quant_algo {block.get('quant_algo')!r} is not supported.")
    known = PRESETS | {"nvfp4": Scheme("e2m1", size, "e4m3", global_scale=True)}
    weights, inputs = _MODELOPT[algorithm]
    groups = (_get(block, Mapping, "config_groups") or {}).values()
    if inputs is None or (
        groups and not any(_get(group, object, "input_activations") for group in groups)
    ):
        return {"scheme": known[weights], "activations": None}
    scheme = known[inputs]
    return {"scheme": known[weights], "activations": scheme, "static": can_be_static(scheme)}


def _modelopt_skips(entries: list[str]) -> Callable[[Sequence[str]], bool]:
    """Returns the test of whether ModelOpt skips a layer that has these names.

    An entry of its list is some whole parts of a name, or a glob. It covers all that is below it.
    """
    stems = [entry.removesuffix("*").strip(".") or "*" for entry in entries]
    plain = {stem for stem in stems if not set(stem) & set("*?[")}
    globs = [fnmatch.translate(stem + end) for stem in set(stems) - plain for end in ("", ".*")]
    any_glob = _any_of(globs, "ignore")

    def skips(name: str) -> bool:
        if any_glob.match(name):
            return True
        parts = name.split(".")
        runs = itertools.combinations(range(len(parts) + 1), 2)
        return any(".".join(parts[start:end]) in plain for start, end in runs)

    return lambda names: any(map(skips, names))


def _modelopt(block: _Block) -> HfQuantization:
    mixed = _word(block, "quant_algo") == "mixed_precision"
    default = _NO_TARGET if mixed else _modelopt_choice(block)
    listed = _get(block, Mapping, "quantized_layers") or {}
    by_name = {composed(name): _modelopt_choice(layer) for name, layer in listed.items()}
    skips = _modelopt_skips(_names(block, "ignore", "exclude_modules"))

    def choose(names: Sequence[str], classes: Sequence[str]) -> Choice:
        if skips(names):
            return IGNORED
        parents = [parent for name in names for parent in lineage(name)[::-1]]
        choice = next((by_name[parent] for parent in parents if parent in by_name), default)
        return choice if "Linear" in classes else _NO_TARGET

    return HfQuantization("modelopt", choose)


_METHODS = {
    "fp8": _fp8,
    "mxfp8": _fp8,
    "mxfp4": _mxfp4,
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "gptq": _packed_integers,
    "awq": _packed_integers,
    "auto-round": _packed_integers,
    "torchao": _torchao,
}


def find_block(config: object) -> _Block | None:
    """Returns the quantization block of a folder, file, dict or transformers object, or None."""
    if isinstance(config, str | os.PathLike):
        path = as_path(config)
        if not path.is_dir():
            return find_block(read_json(path))
        for file in (path / "config.json", path / SIDECAR):
            if file.exists() and (block := find_block(file)):
                return block
        return None
    if hasattr(config, "to_dict"):
        config = config.to_dict()
    if not isinstance(config, Mapping):
        raise ArgumentError(
            f"A config is a path, a dict or a transformers object, not {config!r:.80}."
        )
    for holder in (config, _get(config, Mapping, "text_config") or {}):
        for key in _BLOCKS:
            value = holder.get(key)
            if not value or isinstance(value, str):
                continue
            if hasattr(value, "to_dict"):
                value = value.to_dict()
            context = {"expert_dtype": holder.get("expert_dtype"), _NESTED: holder is not config}
            return context | dict(_get(value, Mapping, "quantization") or value)
    return config if config.keys() & {"quant_method", "quant_algo", "config_groups"} else None


def without_block(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config without its quantization blocks."""
    rest = {key: value for key, value in config.items() if key not in _BLOCKS}
    nested = rest.get("text_config")
    return rest | {"text_config": without_block(nested)} if isinstance(nested, Mapping) else rest


def _method_of(block: _Block) -> str:
    """Returns the block's quant_method. Where it names none, its keys tell."""
    method = _word(block, "quant_method").replace("_", "-")
    if method:
        return "modelopt" if method.startswith("modelopt") else method
    if "quant_algo" in block:
        return "modelopt"
    return "compressed-tensors" if "config_groups" in block else ""


def read_recipe(config: object) -> HfQuantization:
    block = find_block(config)
    if block is None:
        raise ArgumentError("The config has no quantization_config.")
    method = _method_of(block)
    if method not in _METHODS:
        raise ArgumentError(
            f"quant_method {block.get('quant_method')!r} is not supported. "
            f"These are: {', '.join(_METHODS)}."
        )
    with naming(f"The {method} config"):
        recipe = _METHODS[method](block)
    kv_cache = block.get("kv_cache_scheme") or block.get("kv_cache_quant_algo")
    return recipe._replace(kv_cache=kv_cache, text_only=bool(block.get(_NESTED)))
