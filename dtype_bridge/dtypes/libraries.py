"""The libraries: how each one's types are made from their names, and how they are recognised."""

import enum
import importlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

from dtype_bridge.dtypes import names
from dtype_bridge.dtypes.errors import MissingLibraryError
from dtype_bridge.dtypes.formats import CODES, FORMATS

Table = dict[str, Any]  # format name -> the library's type


@dataclass(frozen=True)
class Library:
    title: str
    build: Callable[[], Table]  # Imports what it needs, and leaves out what is not installed.
    names: Mapping[str, str] = field(default_factory=dict)
    module: str | None = None
    package: str | None = None  # What pip calls it.


def require(module: str, package: str | None) -> ModuleType:
    """Imports a library, or says how to install it."""
    try:
        return importlib.import_module(module)
    except Exception as error:  # A broken install raises anything, most often OSError.
        raise MissingLibraryError(
            f"{module} could not be imported ({error}). "
            f"Install it with `pip install {package or module}`.",
            name=module,
        ) from error


def _attributes(rows: Mapping[str, str], *owners: object) -> Table:
    """Returns a library's types by format name, read as attributes of `owners`.

    `rows` maps format names to attribute names, such as "float16" to "HALF". One that no owner has
    is left out. Of several owners that have it, the last wins.
    """
    types: Table = {}
    for name, theirs in rows.items():
        for owner in owners:
            if hasattr(owner, theirs):
                types[name] = getattr(owner, theirs)
    return types


def _imported(
    title: str,
    module: str,
    package: str,
    rows: Mapping[str, str],
    read: Callable[[ModuleType], Table],
) -> Library:
    """Describes a library whose types are objects, which `read` takes from its module.

    `rows` maps format names to the library's names. Nothing is imported until the table is built.

    `title` is its name in messages, `module` the name to import, and `package` what pip calls it.
    """

    def build() -> Table:
        loaded = require(module, package)
        try:
            if table := read(loaded):
                return table
            raise AttributeError(f"{loaded} has none of {title}'s types")
        except AttributeError as error:  # Another package of the same name, or half an install.
            raise MissingLibraryError(
                f"{module} is not a working {title} ({error}). "
                f"Install it with `pip install {package}`.",
                name=module,
            ) from error

    return Library(title, build, rows, module, package)


def _numpy_types(ml_dtypes: ModuleType) -> Table:
    """Returns NumPy's dtypes by format name. ml_dtypes supplies those that NumPy lacks."""
    numpy = require("numpy", "numpy")
    scalars = _attributes(names.NUMPY | {"bool": "bool_"}, ml_dtypes, numpy)
    return {name: numpy.dtype(scalar) for name, scalar in scalars.items()}


def _triton_types(triton: ModuleType) -> Table:
    """Returns Triton's dtypes by format name. They are matched by their own `name`."""
    language = triton.language
    by_name = {
        dtype.name: dtype for dtype in vars(language).values() if type(dtype) is language.dtype
    }
    return {name: by_name[theirs] for name, theirs in names.TRITON.items() if theirs in by_name}


class Code(enum.IntEnum):
    """A C enumerator: an int that knows its name, and so needs no `source` on the way back."""

    def __reduce_ex__(self, protocol: object) -> tuple[type[int], tuple[int]]:
        """Pickles as a plain int, since each library's enum is made at run time, in no module."""
        return int, (self.value,)


def _enumerated(title: str, enum_name: str, rows: Mapping[str, tuple[str, int]]) -> Library:
    """Describes a library whose types are C enumerators.

    `rows` maps each format name to an enumerator's name and number: {"float32": ("FLOAT", 1)}.
    """

    def build() -> Table:
        # Calling an enum class with a name and (member, number) pairs makes a subclass of it.
        members: Any = Code(enum_name, list(rows.values()))  # type: ignore[call-arg, arg-type]
        return {name: members[theirs] for name, (theirs, _) in rows.items()}

    return Library(title, build, {name: theirs for name, (theirs, _) in rows.items()})


def _with_codes(rows: Mapping[str, str], column: str) -> dict[str, tuple[str, int]]:
    """Adds its number to each enumerator: "float32" maps to ("CUDA_R_32F", 0), for example.

    `column` is the library whose numbers are read from `CODES`.
    """
    return {name: (theirs, CODES[name][column]) for name, theirs in rows.items()}


class DLDataType(NamedTuple):
    """DLPack's description of a type."""

    code: int
    bits: int
    lanes: int = 1


def _dlpack_types() -> Table:
    """Returns DLPack's types by format name. A negative code means that it has none."""
    return {
        name: DLDataType(codes["dlpack"], FORMATS[name].bits)
        for name, codes in CODES.items()
        if codes["dlpack"] >= 0
    }


# fmt: off
LIBRARIES = {
    "cudnn": _imported("cuDNN", "cudnn", "nvidia-cudnn-frontend", names.CUDNN,
                       lambda cudnn: _attributes(names.CUDNN, cudnn.data_type)),
    "cutlass": _imported("CUTLASS", "cutlass", "nvidia-cutlass-dsl", names.CUTLASS,
                         lambda cutlass: _attributes(names.CUTLASS, cutlass)),
    "torch": _imported("torch", "torch", "torch", names.TORCH,
                       lambda torch: _attributes(names.TORCH, torch)),
    "numpy": _imported("NumPy", "ml_dtypes", "ml_dtypes", names.NUMPY, _numpy_types),
    "triton": _imported("Triton", "triton", "triton", names.TRITON, _triton_types),
    "dlpack": Library("DLPack", _dlpack_types),
    "onnx": _enumerated("ONNX", "TensorProto", names.ONNX),
    "safetensors": Library("safetensors", names.SAFETENSORS.copy, names.SAFETENSORS),
    "cuda": _enumerated("CUDA", "cudaDataType_t", _with_codes(names.CUDA, "cuda")),
    "cudnn_c": _enumerated("cuDNN's C API", "cudnnDataType_t", _with_codes(names.CUDNN_C, "cudnn")),
    "cutlass_cpp": Library("CUTLASS C++", names.CUTLASS_CPP.copy, names.CUTLASS_CPP),
    "cutile": _imported("cuTile", "cuda.tile", "cuda-tile", names.CUTILE,
                        lambda tile: _attributes(names.CUTILE, tile)),
    "tilelang": _imported("TileLang", "tilelang.language", "tilelang", names.TILELANG,
                          lambda language: _attributes(names.TILELANG, language)),
    "warp": _imported("Warp", "warp", "warp-lang", names.WARP,
                      lambda warp: _attributes(names.WARP, warp)),
    "nvmath": _imported("nvmath-python", "nvmath", "nvmath-python", names.NVMATH,
                        lambda nvmath: _attributes(names.NVMATH, nvmath.CudaDataType)),
}
# fmt: on


def _numpy_scalar_name(scalar: type) -> str:
    """Returns the name of the dtype of a NumPy scalar class, such as numpy.float32."""
    return _numpy_name(sys.modules["numpy"].dtype(scalar))


def _numpy_name(dtype: Any) -> str:
    """Returns a dtype's name, or for a foreign byte order its code, such as ">f4"."""
    return str(dtype.name if dtype.isnative else dtype.str)


def _tilelang_name(dtype: Any) -> str:
    """Returns the name of a TileLang dtype.

    Its float8_e4m3 is the GPU's own: float8_e4m3fn on NVIDIA's, and float8_e4m3fnuz on AMD's.
    """
    name = str.__str__(dtype)  # It is a subclass of str, and this is its plain text.
    if name == "float8_e4m3":
        return str(dtype.as_torch())
    # A type that TileLang adds to those of TVM is written as "custom[name]".
    return name.removeprefix("custom[").removesuffix("]")


class _TypeClass(NamedTuple):
    """A class by which a library's type objects are recognised."""

    module: str
    class_name: str
    library: str
    name_of: Callable[[Any], str]  # Returns the library's name for one of its types.


# For libraries whose types are instances of a class.
_CLASSES = (
    _TypeClass("torch", "dtype", "torch", str),
    _TypeClass("numpy", "dtype", "numpy", _numpy_name),
    _TypeClass("cudnn", "data_type", "cudnn", lambda member: member.name),
    _TypeClass("triton.language", "dtype", "triton", str),
    _TypeClass("cuda.bindings.runtime", "cudaDataType", "cuda", lambda member: member.name),
    _TypeClass("cuda.bindings.runtime", "cudaDataType_t", "cuda", lambda member: member.name),
    _TypeClass("nvmath", "CudaDataType", "cuda", lambda member: member.name),
    _TypeClass("cuda.tile", "DType", "cutile", lambda dtype: dtype.name),
    # These two are one class, so TileLang's reading wins once it is loaded.
    _TypeClass("tilelang.language", "dtype", "tilelang", _tilelang_name),
    _TypeClass("tvm_ffi", "dtype", "dlpack", str.__str__),
)
# For libraries whose types are subclasses of one.
_BASES = (
    _TypeClass("cutlass", "Numeric", "cutlass", lambda numeric: numeric.__name__),
    _TypeClass("numpy", "generic", "numpy", _numpy_scalar_name),
)


def spelling(thing: object) -> tuple[str, str] | None:
    """Returns the library that a type object is from, and its name there. Imports nothing.

    It returns None for anything but a concrete type of a built-in library that is already loaded.

    For example, numpy.float32 gives ("numpy", "float32").
    """
    own_name = thing.__name__ if isinstance(thing, type) else None
    # Warp's types share no public class, so one is known by being the module's attribute.
    if own_name and getattr(sys.modules.get("warp"), own_name, None) is thing:
        return "warp", own_name
    # A type is a subclass of its library's base class, as numpy.float32 is, or an instance of its
    # class of dtypes, as torch.float32 is.
    candidates = _BASES if isinstance(thing, type) else _CLASSES
    for module, class_name, library, name_of in candidates:
        cls = getattr(sys.modules.get(module), class_name, None)
        if cls is None:  # The library is not loaded, or this version lacks the class.
            continue
        belongs = issubclass(thing, cls) if isinstance(thing, type) else isinstance(thing, cls)
        if belongs:
            try:
                return library, name_of(thing)
            except TypeError:  # An abstract class, such as numpy.floating.
                return None
    return None
