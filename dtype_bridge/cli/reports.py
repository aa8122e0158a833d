"""What the commands report, as plain data. torch is imported only by those that need it."""

import dataclasses
import functools
import importlib.metadata
import platform
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import dtype_bridge as db
from dtype_bridge.dtypes.libraries import LIBRARIES, require
from dtype_bridge.dtypes.native import extension

_PREFIXES = {"torch": "torch.", "cutlass": "cutlass.", "cudnn": "data_type."}


def type_name(name: str, library: str) -> str | None:
    """Returns a library's name for a format, or None. The library need not be installed."""
    if names := LIBRARIES[library].names:  # It maps our name for a format to the library's.
        if name not in names:
            return None
        return _PREFIXES.get(library, "") + names[name]
    # A library with no table of names has types that carry a name, or that are tuples of numbers.
    library_type = db.library_type(name, library, default=None)
    if library_type is None:
        return None
    return str(getattr(library_type, "name", None) or tuple(library_type))


def format_report(name: str) -> dict[str, Any]:
    """Returns a format's fields, and under "names" its name in each library."""
    record = db.info(name)
    fields = dataclasses.fields(record)[1:]  # The first is the DataType, which `name` repeats.
    report = {field.name: getattr(record, field.name) for field in fields}
    report["names"] = {library: type_name(record.name, library) for library in LIBRARIES}
    return report


def scheme_report(name: str) -> dict[str, Any]:
    from dtype_bridge.tensors.schemes import as_scheme, to_fields

    scheme = as_scheme(name)
    return {"scheme": scheme.name} | to_fields(scheme)


def _tensor_outlines(root: Path, parts: str | None) -> Iterator[tuple[str, Any]]:
    """Yields each tensor's name and outline, which has its shape and type but no values.

    `parts` names subfolders of a diffusers pipeline, and None means its denoisers and the parts
    that we converted. With several, a name begins with its subfolder: "transformer/proj.weight".
    """
    from dtype_bridge.checkpoints.files.source_files import converted_parts, parts_of
    from dtype_bridge.checkpoints.reader import Checkpoint

    folders = converted_parts(root) if parts is None else parts_of(root, parts)
    for folder in folders:
        checkpoint = Checkpoint(root / folder)
        prefix = f"{folder}/" if len(folders) > 1 else ""
        for name in checkpoint:
            yield prefix + name, checkpoint.describe(name)


def checkpoint_report(path: str | Path, parts: str | None = None) -> dict[str, Any]:
    """Returns a checkpoint's tensors, the bytes in each scheme or dtype, and the bytes in all."""
    from dtype_bridge.plumbing.json_files import as_path

    root = as_path(path)
    tensors = []
    bytes_by_scheme: Counter[str] = Counter()
    for name, outline in _tensor_outlines(root, parts):
        # Only a quantized tensor has a scheme. Any other is listed under its dtype.
        scheme = str(getattr(outline, "scheme", outline.dtype)).removeprefix("torch.")
        tensors.append(
            {"name": name, "shape": list(outline.shape), "scheme": scheme, "bytes": outline.nbytes}
        )
        bytes_by_scheme[scheme] += outline.nbytes
    return {"tensors": tensors, "schemes": dict(bytes_by_scheme), "bytes": bytes_by_scheme.total()}


def _library_version(key: str) -> str:
    """Returns the version of a library in LIBRARIES, or "installed" if it states none."""
    library = LIBRARIES[key]
    library.build()  # This imports it, and raises if it is missing or broken.
    try:
        return importlib.metadata.version(library.package or key)
    except importlib.metadata.PackageNotFoundError:
        return str(getattr(require(library.module or key, None), "__version__", "installed"))


def _cudnn_backend_version() -> str:
    """Returns the version of libcudnn, or raises MissingLibraryError without the frontend."""
    from dtype_bridge.graphs.routes.cudnn import library

    if not db.is_available("cudnn"):
        raise db.MissingLibraryError(f"Not seen without the frontend. {library.BACKEND_SOURCE}")
    return str(library.frontend().backend_version_string())


def _driver_version() -> str:
    """Returns the newest CUDA version that the driver supports, or raises if there is no driver."""
    import ctypes

    from dtype_bridge.graphs.routes.cudnn import library

    library.require_driver()
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    # The driver gives 1000 * major + 10 * minor.
    major = version.value // 1000
    minor = version.value % 1000 // 10
    return f"CUDA {major}.{minor}"


def _gpu_names() -> str:
    cuda = require("torch", "torch").cuda
    if not cuda.is_available():
        raise db.MissingLibraryError("torch sees none. Only running a graph on CUDA needs one.")
    return ", ".join(cuda.get_device_name(index) for index in range(cuda.device_count()))


def machine_report() -> dict[str, dict[str, str | None]]:
    """Returns the version of each component, or else advice on how to get it.

    Each entry is {"found": ..., "advice": ...}, of which one is None.
    """
    probes: dict[str, Callable[[], str]] = {
        "dtype_bridge": lambda: db.__version__,
        "python": platform.python_version,
        "simd": lambda: extension.instruction_sets()[0],  # The fastest that this CPU has.
    }
    for key, library in LIBRARIES.items():
        if library.module:  # The others are only tables of names, with nothing to import.
            probes[library.module] = functools.partial(_library_version, key)
    probes |= {"libcudnn": _cudnn_backend_version, "driver": _driver_version, "gpu": _gpu_names}
    report: dict[str, dict[str, str | None]] = {}
    for name, probe in probes.items():
        try:
            report[name] = {"found": probe(), "advice": None}
        except (ImportError, OSError) as error:
            report[name] = {"found": None, "advice": str(error)}
    return report
