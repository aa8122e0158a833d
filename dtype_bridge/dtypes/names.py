"""What each library calls each format. Data only: format name -> the library's name."""

from dtype_bridge.dtypes.formats import FORMATS


def _rows(**names: str) -> dict[str, str]:
    return names


def _integers(signed: str, unsigned: str, *widths: int) -> dict[str, str]:
    """Maps our names of the integers of these widths to a library's, given its two patterns.

    For example, ("I{}", "U{}", 8) gives {"int8": "I8", "uint8": "U8"}.
    """
    patterns = {"int": signed, "uint": unsigned}
    return {f"{kind}{n}": pattern.format(n) for kind, pattern in patterns.items() for n in widths}


def _same(names: str) -> dict[str, str]:
    """Maps each of these space-separated names to itself: the library spells it as we do."""
    return {name: name for name in names.split()}


def _all_but(*absent: str) -> dict[str, str]:
    """Maps each of our format names to itself, except those that the library lacks."""
    return {name: name for name in FORMATS if name not in absent}


_ONLY_IN_CUTLASS = ("tfloat32", "float8_e4m3fnu", "int128", "uint128")

# fmt: off
NUMPY = _all_but(*_ONLY_IN_CUTLASS, *_integers("", "", 3, 5, 6, 7))

TORCH = _all_but(
    *_ONLY_IN_CUTLASS, "float8_e4m3", "float8_e4m3b11fnuz", "float8_e3m4",
    "float6_e2m3fn", "float6_e3m2fn",
) | _rows(float4_e2m1fn="float4_e2m1fn_x2")

CUDNN = _rows(
    float64="DOUBLE", float32="FLOAT", float16="HALF", bfloat16="BFLOAT16",
    float8_e4m3fn="FP8_E4M3", float8_e5m2="FP8_E5M2", float4_e2m1fn="FP4_E2M1",
    float8_e8m0fnu="FP8_E8M0", float8_e5m3fnu="FP8_E5M3", bool="BOOLEAN",
    int64="INT64", int32="INT32", int8="INT8", int4="INT4", uint32="UINT32", uint8="UINT8",
)

CUDNN_C = {
    name: f"CUDNN_DATA_{theirs}"
    for name, theirs in (
        CUDNN | _rows(uint4="UINT4", complex64="COMPLEX_FP32", complex128="COMPLEX_FP64")
    ).items()
}

# The unsigned E4M3 shares its code with the signed one. The earlier row is the one read back.
CUDA = _rows(
    float64="CUDA_R_64F", float32="CUDA_R_32F", float16="CUDA_R_16F", bfloat16="CUDA_R_16BF",
    float8_e4m3fn="CUDA_R_8F_E4M3", float8_e5m2="CUDA_R_8F_E5M2",
    float8_e8m0fnu="CUDA_R_8F_UE8M0", float8_e4m3fnu="CUDA_R_8F_UE4M3",
    float8_e5m3fnu="CUDA_R_8F_UE5M3",
    float6_e2m3fn="CUDA_R_6F_E2M3", float6_e3m2fn="CUDA_R_6F_E3M2", float4_e2m1fn="CUDA_R_4F_E2M1",
    complex128="CUDA_C_64F", complex64="CUDA_C_32F", complex32="CUDA_C_16F",
    bcomplex32="CUDA_C_16BF",
) | _integers("CUDA_R_{}I", "CUDA_R_{}U", 4, 8, 16, 32, 64)

CUTLASS = _rows(
    float64="Float64", float32="Float32", tfloat32="TFloat32", float16="Float16",
    bfloat16="BFloat16", float8_e4m3fn="Float8E4M3FN", float8_e5m2="Float8E5M2",
    float8_e4m3="Float8E4M3", float8_e4m3b11fnuz="Float8E4M3B11FNUZ",
    float8_e8m0fnu="Float8E8M0FNU", float8_e5m3fnu="FloatNV8E5M3FNU",
    float6_e2m3fn="Float6E2M3FN", float6_e3m2fn="Float6E3M2FN", float4_e2m1fn="Float4E2M1FN",
    bool="Boolean", int4="Int4",
) | _integers("Int{}", "Uint{}", 8, 16, 32, 64, 128)

CUTLASS_CPP = _rows(
    float64="double", float32="float", tfloat32="cutlass::tfloat32_t", float16="cutlass::half_t",
    bfloat16="cutlass::bfloat16_t", float8_e4m3fn="cutlass::float_e4m3_t",
    float8_e5m2="cutlass::float_e5m2_t", float8_e8m0fnu="cutlass::float_ue8m0_t",
    float8_e4m3fnu="cutlass::float_ue4m3_t", float6_e2m3fn="cutlass::float_e2m3_t",
    float6_e3m2fn="cutlass::float_e3m2_t", float4_e2m1fn="cutlass::float_e2m1_t",
    complex128="cutlass::complex<double>", complex64="cutlass::complex<float>",
    complex32="cutlass::complex<cutlass::half_t>",
    bcomplex32="cutlass::complex<cutlass::bfloat16_t>",
    bool="bool", uint1="cutlass::uint1b_t", uint128="cutlass::uint128_t",
) | _integers("int{}_t", "uint{}_t", 8, 16, 32, 64) | _integers(
    "cutlass::int{}b_t", "cutlass::uint{}b_t", 2, 4
)

TRITON = _rows(
    float64="fp64", float32="fp32", float16="fp16", bfloat16="bf16", bool="int1",
    float8_e4m3fn="fp8e4nv", float8_e5m2="fp8e5",
    float8_e4m3fnuz="fp8e4b8", float8_e5m2fnuz="fp8e5b16",
) | _integers("int{}", "uint{}", 8, 16, 32, 64)

_USUAL = _same("float64 float32 float16 bfloat16 bool")
_USUAL |= _integers("int{}", "uint{}", 8, 16, 32, 64)

WARP = _USUAL

CUTILE = _USUAL | _rows(bool="bool_") | _same(
    "tfloat32 float8_e4m3fn float8_e5m2 float8_e8m0fnu float8_e5m3fnu float4_e2m1fn"
)

# Its float8_e4m3 is left out: that is a second name for float8_e4m3fn.
TILELANG = _USUAL | _same(
    "tfloat32 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e4m3b11fnuz "
    "float8_e3m4 float8_e8m0fnu float6_e2m3fn float6_e3m2fn float4_e2m1fn int4"
)
# Names that a library reads otherwise than we do -> the format that they are there.
FALSE_FRIENDS = {"tilelang": {"float8_e4m3": "float8_e4m3fn"}}

NVMATH = {
    name: theirs for name, theirs in CUDA.items()
    if name in ("float8_e4m3fn", "float8_e5m2") or not name.startswith(("float8_", "float6_"))
}

SAFETENSORS = _rows(
    float64="F64", float32="F32", float16="F16", bfloat16="BF16",
    float8_e4m3fn="F8_E4M3", float8_e5m2="F8_E5M2", float8_e8m0fnu="F8_E8M0",
    float8_e4m3fnuz="F8_E4M3FNUZ", float8_e5m2fnuz="F8_E5M2FNUZ",
    float6_e2m3fn="F6_E2M3", float6_e3m2fn="F6_E3M2", float4_e2m1fn="F4",
    bool="BOOL", complex64="C64",
) | _integers("I{}", "U{}", 8, 16, 32, 64)

ONNX = {
    "float32": ("FLOAT", 1), "uint8": ("UINT8", 2), "int8": ("INT8", 3), "uint16": ("UINT16", 4),
    "int16": ("INT16", 5), "int32": ("INT32", 6), "int64": ("INT64", 7), "bool": ("BOOL", 9),
    "float16": ("FLOAT16", 10), "float64": ("DOUBLE", 11), "uint32": ("UINT32", 12),
    "uint64": ("UINT64", 13), "complex64": ("COMPLEX64", 14), "complex128": ("COMPLEX128", 15),
    "bfloat16": ("BFLOAT16", 16), "float8_e4m3fn": ("FLOAT8E4M3FN", 17),
    "float8_e4m3fnuz": ("FLOAT8E4M3FNUZ", 18), "float8_e5m2": ("FLOAT8E5M2", 19),
    "float8_e5m2fnuz": ("FLOAT8E5M2FNUZ", 20), "uint4": ("UINT4", 21), "int4": ("INT4", 22),
    "float4_e2m1fn": ("FLOAT4E2M1", 23), "float8_e8m0fnu": ("FLOAT8E8M0", 24),
    "uint2": ("UINT2", 25), "int2": ("INT2", 26), "float6_e2m3fn": ("FLOAT6E2M3", 27),
    "float6_e3m2fn": ("FLOAT6E3M2", 28),
}

# Names that are read and never returned: the usual short forms, and libraries' second names.
ALIASES = _rows(
    float32="single", tfloat32="tf32", complex64="cfloat", complex128="cdouble", complex32="chalf",
    float8_e4m3fn="fp8 f8 float8 e4m3 e4m3fn fp8_e4m3fn float8e4nv",
    float8_e5m2="e5m2 bf8 float8e5",
    float8_e4m3fnuz="e4m3fnuz fp8_e4m3fnuz float8e4b8",
    float8_e5m2fnuz="e5m2fnuz fp8_e5m2fnuz float8e5b16",
    float8_e4m3b11fnuz="e4m3b11fnuz", float8_e3m4="e3m4",
    float8_e8m0fnu="e8m0 e8m0fnu ue8m0 float8_e8m0", float8_e5m3fnu="e5m3 e5m3fnu ue5m3",
    float8_e4m3fnu="ue4m3 e4m3fnu",
    float6_e2m3fn="e2m3 e2m3fn fp6_e2m3 float6e2m3fnx4",
    float6_e3m2fn="e3m2 e3m2fn fp6_e3m2 float6e3m2fnx4",
    float4_e2m1fn="fp4 float4 e2m1 e2m1fn fp4x2 float4_e2m1 float4e2m1fnx2 float4_e2m1fnx2",
    bool="bool_ byte_boolean cudnn_data_byte_boolean",
    int64="long", int32="int", int16="short", int4="i4", uint4="u4",
)
# fmt: on
