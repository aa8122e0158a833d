"""Any library's type in, any library's type out, with `DataType` as the hub.

A `Format`, or record, holds a type's bit fields and limits. A library's table maps our format names
to its own types. `source` is the library that a name or an integer code comes from: the code 1 is
float32 in ONNX, and float64 in CUDA.
"""

import contextlib
import enum
import functools
import numbers
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

from dtype_bridge.dtypes.errors import (
    ArgumentError,
    MissingLibraryError,
    NoEquivalentError,
    UnknownTypeError,
    suggest,
)
from dtype_bridge.dtypes.formats import FORMATS, DataType, Format
from dtype_bridge.dtypes.libraries import LIBRARIES, Code, Library, Table, require, spelling
from dtype_bridge.dtypes.locks import ForkSafeLock
from dtype_bridge.dtypes.names import ALIASES, FALSE_FRIENDS
from dtype_bridge.dtypes.native import extension

_Function = TypeVar("_Function", bound=Callable[..., Any])
_NO_DEFAULT = object()  # Stands for a `default` that was not given.
_PREFIXES = (
    "torch.", "numpy.", "np.", "ml_dtypes.", "jnp.", "cutlass.", "cutlass::", "tl.",
    "triton.language.", "cudnn.", "data_type.", "db.", "datatype.", "ct.", "wp.",
)  # fmt: skip

_tables: dict[str, Table] = {}
_locks = {name: ForkSafeLock() for name in LIBRARIES}
_user_libraries: tuple[str, ...] = ()  # The libraries that users have added.
_registering = ForkSafeLock()

# library -> id(type object) -> answer. Identity is the fastest key, and the only safe one: to ==,
# the codes of different libraries are all just ints. `_kept_alive` keeps ids from being reused.
_answers: dict[str, dict[int, Any]] = {name: {} for name in LIBRARIES}
_kept_alive: dict[int, object] = {}
_MAX_KEPT_ALIVE = 1024


def clean(name: str) -> str:
    """Returns a name without its case, outer spaces and library prefix."""
    name = name.strip().lower()
    for prefix in _PREFIXES:
        name = name.removeprefix(prefix)
    return name


def _format_names_in(library: str) -> dict[str, str]:
    """Maps a built-in library's own names, in lower case and with no prefix, to our format names.

    For cuDNN, "half" maps to "float16". `FALSE_FRIENDS` adds the names that we have too, but that
    mean another format in this library.
    """
    names = {clean(theirs): ours for ours, theirs in LIBRARIES[library].names.items()}
    return names | FALSE_FRIENDS.get(library, {})


def _format_names_in_any_library() -> dict[str, str]:
    """Maps every name that we read to our format name: any library's, our aliases, and our own."""
    names: dict[str, str] = {}
    for library_names in _NAMES_BY_LIBRARY.values():
        names.update(library_names)
    # Our own names come last and so win: "int1" is a one-bit integer, though Triton's is a bool.
    for ours, aliases in ALIASES.items():
        for alias in aliases.split():
            names[alias] = ours
    for ours in FORMATS:
        names[ours] = ours
    return names


_NAMES_BY_LIBRARY = {library: _format_names_in(library) for library in LIBRARIES}
_NAMES = _format_names_in_any_library()


def is_text(name: object) -> bool:
    """Returns whether this is a string to read as a name: a str, NumPy's str or a str enum.

    Some libraries' types are subclasses of str, and need not mean what we do by their text.
    """
    if type(name) is str:
        return True
    is_numpy_text = type(name).__module__ == "numpy"
    return isinstance(name, str) and (is_numpy_text or isinstance(name, enum.Enum))


def named(name: str, library: str = "") -> Format | None:
    """Returns the format of this name as `library` reads it, or None for an unknown name.

    With no `library`, or for a name that it lacks, the names of all libraries are searched.
    """
    if not is_text(name):
        return None
    key = clean(name)
    our_name = _NAMES_BY_LIBRARY.get(library, _NAMES).get(key) or _NAMES.get(key)
    return None if our_name is None else FORMATS[our_name]


def _library_key(library: str) -> str:
    """Returns a user's name of a library as its key in `LIBRARIES`, and refuses an unknown one."""
    key = library.strip().lower() if isinstance(library, str) else repr(library)
    if key not in LIBRARIES:
        raise UnknownTypeError(f"Unknown library {library!r}. {suggest(key, list(LIBRARIES))}")
    return key


def table(library: str) -> Table:
    """Returns the library's types by format name. The first call builds the table."""
    if library not in _tables:
        with _locks[library]:
            if library not in _tables:
                _tables[library] = LIBRARIES[library].build()
    return _tables[library]


def _format_in_library(thing: object, library: str) -> Format | None:
    """Returns the format whose type in `library` is `thing`, if there is one."""
    for name, theirs in table(library).items():
        # Only objects of related classes are compared, since a type's == may accept other things.
        related = isinstance(theirs, type(thing)) or isinstance(thing, type(theirs))
        if theirs is thing or (related and theirs == thing):
            return FORMATS[name]
    return None


def _format_in_user_libraries(thing: object) -> Format | None:
    """Returns the format of `thing` in a library that a user added, or None. Imports nothing."""
    for library in _user_libraries:
        module = LIBRARIES[library].module
        # If the module is not imported, `thing` cannot be one of its objects.
        is_loaded = module is None or sys.modules.get(module)
        if is_loaded and (record := _format_in_library(thing, library)):
            return record
    return None


def _numpy_dtype_named(name: str) -> object:
    """Returns what NumPy makes of a name, or None. To it, "float" and "f8" are float64."""
    import numpy

    # Only these two forms go to NumPy, which would also parse structured types such as "f4,i8".
    is_word = re.fullmatch(r"\w{3,}", clean(name)) is not None  # Such as "double".
    is_code = re.fullmatch(r"[<>=|]?([A-Za-z]\d{0,2}|\?)", name) is not None  # Such as "<f4".
    if is_code or is_word:
        with contextlib.suppress(TypeError):
            return numpy.dtype(name if is_code else clean(name))
    return None


def _from_name(name: str, source: str) -> Format:
    """Returns the format of a name, as the library `source` reads it.

    `source` is "" if no library was named. An unknown name raises UnknownTypeError.
    """
    # NumPy has spellings of its own, such as "<f4", so it reads the name first.
    if source == "numpy" and (dtype := _numpy_dtype_named(name.strip())) is not None:
        return _resolve(dtype, source="")
    # A library that a user added may have strings as its types.
    if source in _user_libraries and (record := _format_in_library(name, source)):
        return record
    # The built-in libraries' names come next, and then the strings of any library that was added.
    if record := named(name, source) or _format_in_user_libraries(name):
        return record
    # It matches names such as "mxfp8", "nvfp4" and "int8_row".
    looks_like_scheme = re.fullmatch(r"(mx|nv)fp\d|\w+_(row|block|group)", clean(name))
    if looks_like_scheme:
        raise UnknownTypeError(
            f"{name!r} names a scheme, which has scales, and not a type. Use quantize(x, {name!r})."
        )
    raise UnknownTypeError(f"Unknown type {name!r}. {suggest(clean(name), [*FORMATS, *_NAMES])}")


def _from_code(code: int, source: str) -> Format:
    """Returns the format that an integer code has in the library `source`, or raises."""
    if not source:
        raise UnknownTypeError(
            f"The code {code} means different types in different libraries. "
            "Say whose it is: source='onnx', 'cuda' or 'cudnn_c'."
        )
    if record := _format_in_library(code, source):
        return record
    has_integer_codes = any(isinstance(theirs, int) for theirs in table(source).values())
    if not has_integer_codes:
        raise UnknownTypeError(
            f"{LIBRARIES[source].title} has no stable integer codes, so {code} cannot be read. "
            "Pass the type itself, or a code with source='onnx', 'cuda' or 'cudnn_c'."
        )
    raise UnknownTypeError(f"{LIBRARIES[source].title}'s code {code} is no format that we know.")


def _from_dlpack(triple: tuple[int, ...]) -> Format:
    """Returns the format of one lane of DLPack's (code, bits, lanes), or raises."""
    code, bits, lanes = triple
    single_lane = (code, bits, 1)
    record = _format_in_library(single_lane, "dlpack")
    # Several lanes are accepted if they fill one byte: torch exports packed FP4 as two lanes.
    if record and (lanes == 1 or record.bits * lanes == 8):
        return record
    raise UnknownTypeError(f"DLPack's (code, bits, lanes) = {triple} is no format that we know.")


def _from_type_object(library: str, name: str) -> Format:
    """Returns the format of a built-in library's type object, given its name there, or raises."""
    if record := named(name, library):
        return record
    raise UnknownTypeError(
        f"{LIBRARIES[library].title}'s {name} is not a number format that we can name exactly."
    )


def _from_tensor(thing: object, source: str) -> Format:
    """Returns the format of the values in a QuantizedTensor, a CuTe tensor or any library's array.

    Raises UnknownTypeError if `thing` is none of those.
    """
    for attribute in ("element_type", "dtype"):
        element_type = getattr(thing, attribute, None)
        # `spelling` is None for anything but a type object of a built-in library.
        if isinstance(element_type, DataType | str) or spelling(element_type):
            return _resolve(element_type, source)
    raise UnknownTypeError(
        f"{thing!r:.80} is not a type. Pass a library's dtype, a tensor, or a name such as 'bf16'."
    )


def _resolve(thing: object, source: str) -> Format:
    """Returns the format of anything that stands for a type. `source` is a library, or empty.

    That is a record, a DataType, a name, a library's type object, an integer code, a DLPack triple
    or a tensor, tried in this order. Anything else raises UnknownTypeError.
    """
    if isinstance(thing, Format):
        return thing
    if isinstance(thing, DataType):
        return FORMATS[thing.name.lower()]
    if isinstance(thing, str) and is_text(thing):
        return _from_name(thing, source)
    if isinstance(thing, Code):  # A C enumerator that we made, which knows its name.
        return _from_name(thing.name, source="")
    if spelled := spelling(thing):  # A type object of a built-in library.
        library, name = spelled
        return _from_type_object(library, name)
    # Other integers, such as NumPy's, count as codes only with a `source`.
    if type(thing) is int or (source and isinstance(thing, numbers.Integral)):
        return _from_code(int(thing), source)
    if isinstance(thing, tuple) and len(thing) == 3 and all(isinstance(n, int) for n in thing):
        return _from_dlpack(tuple(thing))
    if record := _format_in_user_libraries(thing):
        return record
    if isinstance(thing, str):  # A subclass that is not plain text.
        raise UnknownTypeError(
            f"{thing!r:.80} is a {type(thing).__qualname__} of a library that we do not know, "
            "which may mean another format by it. Add the library with register_library, or pass "
            "a plain str."
        )
    return _from_tensor(thing, source)


def info(
    dtype: object, *, source: str | None = None, interpret_uint8_as_fp4x2: bool = False
) -> Format:
    """Returns a format's bit fields and limits, given any library's type, a name, or a tensor.

    `source` is the library that a name or an integer code comes from, and a code needs it. With
    `interpret_uint8_as_fp4x2`, uint8 is read as float4_e2m1fn, two values to a byte.
    """
    record = _resolve(dtype, "" if source is None else _library_key(source))
    if interpret_uint8_as_fp4x2 and record.name == "uint8":
        return FORMATS["float4_e2m1fn"]
    return record


def data_type(
    dtype: object, *, source: str | None = None, interpret_uint8_as_fp4x2: bool = False
) -> DataType:
    """Returns the `DataType` of a library's type, a name or a tensor. An int needs `source`."""
    return info(dtype, source=source, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2).data_type


def _bit_fields(record: Format) -> tuple[str, int, int, int]:
    """Returns what two formats have in common if they differ only in bias or special values."""
    return record.kind, record.bits, record.exponent_bits, record.mantissa_bits


def _no_equivalent_message(record: Format, key: str) -> str:
    """Returns the message for a format that a library lacks, with a way out if there is one.

    `key` is the library's key in `LIBRARIES`, whose `names` maps our format names to its own.
    """
    library = LIBRARIES[key]
    if record.name in library.names:  # We know its name there, so the installed version is old.
        version = getattr(sys.modules.get(library.module or ""), "__version__", "(no version)")
        return (
            f"{library.module} {version} has no {library.names[record.name]}, which later versions "
            f"have: `pip install --upgrade {library.package}`."
        )
    message = f"{library.title} has no {record.name}."
    # Look for a float type of the library that has the same bit fields.
    for name, theirs in library.names.items():
        other = FORMATS[name]
        if record.kind == "float" and _bit_fields(record) == _bit_fields(other):
            difference = "another bias" if other.bias != record.bias else "other special values"
            return (
                f"{message} Its {theirs} is {name}, which has {difference}: "
                f'convert the values with cast(x, "{name}").'
            )
    return message


def _is_padded_tensor(thing: object, record: Format) -> bool:
    """Whether this is a torch tensor that spends a whole byte on each sub-byte integer."""
    tensor_class = getattr(sys.modules.get("torch"), "Tensor", ())  # Nothing is an instance of ().
    return record.kind == "int" and record.bits < 8 and isinstance(thing, tensor_class)


def _packs_integers(library_key: str) -> bool:
    """Returns whether a library packs integers of under 8 bits, where torch gives each a byte."""
    # "cu" covers cuDNN, CUDA, CUTLASS and cuTile.
    return library_key.startswith("cu") or library_key in ("nvmath", "tilelang")


def _cache_answer(dtype: object, library_key: str, answer: object) -> None:
    """Caches an answer of `library_type`, if `dtype` is a type object and the cache has room."""
    # Only type objects are cached: a tensor must not be kept alive, and an int needs `source`.
    is_type_object = isinstance(dtype, DataType) or spelling(dtype) is not None
    if is_type_object and len(_kept_alive) < _MAX_KEPT_ALIVE:
        _kept_alive[id(dtype)] = dtype
        _answers[library_key][id(dtype)] = answer


def _memoized(function: _Function) -> _Function:
    """Wraps `library_type` in native code, which looks in `_answers` before it calls Python."""

    def traced_call(self: object, *args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    # "cudnn" is the default of `library`. Tracers such as torch.compile cannot enter native code,
    # so they are given `traced_call`, which skips the native cache.
    memo = extension.memoized(function, _answers, "cudnn", traced_call)
    return cast(_Function, functools.update_wrapper(memo, function))


@_memoized
def library_type(
    dtype: object,
    library: str = "cudnn",
    *,
    source: str | None = None,
    default: object = _NO_DEFAULT,
    interpret_uint8_as_fp4x2: bool = False,
) -> Any:
    """Returns the type in `library` that is exactly `dtype`: any type, a name, or a tensor.

    Where there is none, returns `default` if one is given, and raises NoEquivalentError if not.

    With `interpret_uint8_as_fp4x2`, uint8 is read as float4_e2m1fn, two values to a byte. An
    integer code needs `source`, the library that it comes from.
    """
    # Earlier results are cached by the id of the type object. Strings are not looked up there.
    if not interpret_uint8_as_fp4x2 and not isinstance(dtype, str):
        try:
            return _answers[library][id(dtype)]
        except (KeyError, TypeError):  # It is not cached, or `library` is not hashable.
            pass
    library_key = _library_key(library)
    record = info(dtype, source=source, interpret_uint8_as_fp4x2=interpret_uint8_as_fp4x2)
    types_by_format = table(library_key)
    # A packed int4 does not describe a torch.int4 tensor, which takes a byte for each value.
    is_padded = _packs_integers(library_key) and _is_padded_tensor(dtype, record)
    if record.name in types_by_format and not is_padded:
        answer = types_by_format[record.name]
        if not interpret_uint8_as_fp4x2:  # The cache's key does not include this flag.
            _cache_answer(dtype, library_key, answer)
        return answer
    if default is not _NO_DEFAULT:
        return default
    if is_padded:
        raise NoEquivalentError(padded_message(record))
    raise NoEquivalentError(_no_equivalent_message(record, library_key))


def padded_message(record: Format) -> str:
    """Returns the message for a torch tensor of sub-byte integers that are not packed."""
    return (
        f"A torch.{record.name} tensor takes a byte for each value, where cuDNN, CUDA and CUTLASS "
        f'pack them. Pack it with pack(encode(x, "{record.name}"), {record.bits}), or quantize.'
    )


def is_available(library: str) -> bool:
    """Whether `library_type` can convert to this library here. Imports it to find out."""
    try:
        table(_library_key(library))
    except MissingLibraryError:
        return False
    return True


def register_library(
    name: str,
    types: Mapping[Any, Any] | Callable[..., Mapping[Any, Any]],
    *,
    module: str | None = None,
    package: str | None = None,
) -> None:
    """Adds a library, in both directions.

    `types` maps formats, in any spelling, to the library's types. To stay lazy, name a `module`
    and pass a function of that module which returns the mapping; it is called on first use.
    `package` is the name to show in the install command.
    """
    global _user_libraries
    if not isinstance(name, str) or not name.strip():
        raise ArgumentError(f"A library's name is a non-empty string, but got {name!r}.")

    def build() -> Table:
        # A function in `types` takes the module if one is named, and otherwise nothing.
        arguments = () if module is None else (require(module, package),)
        rows = types(*arguments) if callable(types) else types
        if not isinstance(rows, Mapping):
            raise ArgumentError(f"The types of {name} must be a mapping, but got {rows!r:.80}.")
        return {info(ours).name: theirs for ours, theirs in rows.items()}

    key = name.strip().lower()
    # Without a module the table is built now, so that a bad one fails before it is registered.
    built_table = build() if module is None else None
    with _registering:
        if key in LIBRARIES:
            raise ArgumentError(f"A library named {key!r} is already registered.")
        # Each library has a lock for building its table, and a cache of `library_type`'s results.
        _locks[key] = ForkSafeLock()
        _answers[key] = {}
        if built_table is not None:
            _tables[key] = built_table
        LIBRARIES[key] = Library(name.strip(), build, module=module, package=package)
        _user_libraries += (key,)
