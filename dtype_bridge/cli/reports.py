"""What the commands report, as plain data. torch is imported only by those that need it."""

import dataclasses
import importlib.metadata
import platform
from collections import Counter
from typing import Any

import dtype_bridge as db
from dtype_bridge.dtypes.libraries import LIBRARIES, require
from dtype_bridge.dtypes.native import extension

_PREFIXES = {"torch": "torch.", "cutlass": "cutlass.", "cudnn": "data_type."}


def type_name(name: str, library: str) -> str | None:
    """From the library's rows, so that it need not be installed."""
    if names := LIBRARIES[library].names:
        return None if name not in names else _PREFIXES.get(library, "") + names[name]
    found = db.library_type(name, library, default=None)
    return None if found is None else str(getattr(found, "name", None) or tuple(found))


def format_report(name: str) -> dict[str, Any]:
    record = db.info(name)
    facts = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)[1:]}
    return facts | {"names": {library: type_name(record.name, library) for library in LIBRARIES}}


def scheme_report(name: str) -> dict[str, Any]:
    from dtype_bridge.tensors.schemes import as_scheme, to_fields

    scheme = as_scheme(name)
    return {"scheme": scheme.name} | to_fields(scheme)


def checkpoint_report(path: Any) -> dict[str, Any]:
    from dtype_bridge import checkpoints
    from dtype_bridge.checkpoints.files.source_files import denoiser_of
    from dtype_bridge.models.json_files import as_path

    checkpoint, tensors = checkpoints.open(as_path(path) / denoiser_of(as_path(path))), []
    totals: Counter[str] = Counter()
    for name in checkpoint:
        found = checkpoint.describe(name)
        scheme = str(getattr(found, "scheme", found.dtype)).removeprefix("torch.")
        tensors.append(
            {"name": name, "shape": list(found.shape), "scheme": scheme, "bytes": found.nbytes}
        )
        totals[scheme] += found.nbytes
    return {"tensors": tensors, "schemes": dict(totals), "bytes": totals.total()}


def _library(key: str) -> str:
    library = LIBRARIES[key]
    library.build()
    try:
        return importlib.metadata.version(library.package or key)
    except importlib.metadata.PackageNotFoundError:
        return str(getattr(require(library.module or key, None), "__version__", "installed"))


def _backend() -> str:
    from dtype_bridge.graphs.routes.cudnn import library

    if not db.is_available("cudnn"):
        raise db.MissingLibraryError(f"Not seen without the frontend. {library.BACKEND_SOURCE}")
    return str(library.frontend().backend_version_string())


def _driver() -> str:
    import ctypes

    from dtype_bridge.graphs.routes.cudnn import library

    library.require_driver()
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return f"CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _gpus() -> str:
    cuda = require("torch", "torch").cuda
    if not cuda.is_available():
        raise db.MissingLibraryError("torch sees none. Only running a graph on CUDA needs one.")
    return ", ".join(cuda.get_device_name(n) for n in range(cuda.device_count()))


def machine_report() -> dict[str, dict[str, str | None]]:
    probes: dict[str, Any] = {
        "dtype_bridge": lambda: db.__version__,
        "python": platform.python_version,
        "simd": lambda: extension.instruction_sets()[0],
        **{
            lib.module: lambda key=key: _library(key)
            for key, lib in LIBRARIES.items()
            if lib.module
        },
        "libcudnn": _backend,
        "driver": _driver,
        "gpu": _gpus,
    }
    report: dict[str, dict[str, str | None]] = {}
    for name, probe in probes.items():
        try:
            report[name] = {"found": probe(), "advice": None}
        except (ImportError, OSError) as error:
            report[name] = {"found": None, "advice": str(error)}
    return report
