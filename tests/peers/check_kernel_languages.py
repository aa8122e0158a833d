"""Our tables against cuTile, TileLang, Warp, nvmath-python and JAX, for .ci/kernel-languages."""

import ctypes

import cuda.tile as ct
import jax.numpy as jnp
import nvmath
import pytest
import tilelang.language as tl
import torch
import warp as wp

import dtype_bridge as db
from dtype_bridge.dtypes.registry import table


def is_warp_scalar(value):
    return (
        isinstance(value, type) and hasattr(value, "_type_") and getattr(value, "_length_", 1) == 1
    )


TYPES = {
    "cutile": {name: value for name, value in vars(ct).items() if isinstance(value, ct.DType)},
    "tilelang": {
        name: value
        for name, value in vars(tl).items()
        if isinstance(value, tl.dtype) and value.lanes == 1
    },
    "warp": {name: value for name, value in vars(wp).items() if is_warp_scalar(value)},
    "nvmath": dict(nvmath.CudaDataType.__members__),
}
LEFT_OUT = {
    "cutile": set(),
    "tilelang": {"float4_e2m1_unpacked"},  # A byte for each FP4 value.
    "warp": {"handle"},
    "nvmath": {f"CUDA_C_{bits}{sign}" for bits in (4, 8, 16, 32, 64) for sign in "IU"},
}


@pytest.mark.parametrize("library", TYPES)
def test_every_type_is_mapped_or_listed_as_left_out(library):
    unknown = set()
    for name, theirs in TYPES[library].items():
        try:
            assert db.info(db.library_type(theirs, library)) == db.info(theirs)
        except db.UnknownTypeError:
            unknown.add(name)
    assert unknown == LEFT_OUT[library]
    assert all(db.info(theirs).name == name for name, theirs in table(library).items())


def test_tilelang_types_are_the_torch_types_that_it_takes_them_for():
    for name, theirs in TYPES["tilelang"].items():
        ours = (
            None if name in LEFT_OUT["tilelang"] else db.library_type(theirs, "torch", default=None)
        )
        if ours is not None and name != "int4":  # It holds those in int8.
            assert ours == theirs.as_torch()
    assert db.info("float8_e4m3", source="tilelang").max == db.info(tl.float8_e4m3).max == 448
    assert db.cast(torch.ones(1), tl.float8_e4m3).dtype == torch.float8_e4m3fn
    assert db.quantize(torch.ones(1), tl.float8_e4m3).scheme.name == "fp8"


def test_warp_types_are_those_of_its_own_conversion():
    for name, theirs in table("warp").items():
        assert db.info(name).bits == 8 * ctypes.sizeof(theirs._type_)
        if not name.startswith("uint"):  # It gives torch's signed types for those.
            assert db.library_type(theirs, "torch") == wp.dtype_to_torch(theirs)


def test_cutile_widths_and_nvmath_codes():
    for name, theirs in table("cutile").items():
        assert db.info(name).bits == theirs.bitwidth or name in ("tfloat32", "bool")
    for name, theirs in table("nvmath").items():
        assert int(db.library_type(name, "cuda")) == int(theirs)


@pytest.mark.parametrize("function", [db.describe, db.cute_tensor])
def test_jaxs_packed_arrays_get_the_way_out(function):
    values = jnp.arange(8).reshape(2, 4) % 4
    for dtype, way in (jnp.float4_e2m1fn, "from_numpy"), (jnp.int4, "pack"):
        with pytest.raises(db.ArgumentError, match=way):
            function(values.astype(dtype))
    assert (
        db.cast(db.from_numpy(values.astype(jnp.float4_e2m1fn)), "int32").tolist()
        == values.tolist()
    )
