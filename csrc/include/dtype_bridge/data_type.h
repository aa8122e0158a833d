// Number formats and their codes in cuDNN, CUDA and DLPack. C++17, with no dependency.
//
// The table below is the one definition of these facts: dtype_bridge.DataType and
// dtype_bridge.info() are made from it. A format's number never changes.
//
// A code holds, from its high bit down, the sign (if any), the exponent and the mantissa. Signed
// integers are two's complement. Values of fewer than 8 bits are packed, the first in the low bits:
// value i of a buffer D is (D >> (i * bits)) & mask, with D read as one little-endian number.
#ifndef DTYPE_BRIDGE_DATA_TYPE_H_
#define DTYPE_BRIDGE_DATA_TYPE_H_

// clang-format off
//  name           number  kind   bits sign exp man bias  specials cudnn cuda dlpack
#define DTYPE_BRIDGE_FORMATS(X) \
  X(FLOAT64,             1, Float,    64, 1, 11, 52, 1023, Ieee,      1,   1,   2) \
  X(FLOAT32,             2, Float,    32, 1,  8, 23,  127, Ieee,      0,   0,   2) \
  X(TFLOAT32,            3, Float,    32, 1,  8, 10,  127, Ieee,     -1,  -1,  -1) \
  X(FLOAT16,             4, Float,    16, 1,  5, 10,   15, Ieee,      2,   2,   2) \
  X(BFLOAT16,            5, Float,    16, 1,  8,  7,  127, Ieee,      9,  14,   4) \
  X(FLOAT8_E4M3FN,       6, Float,     8, 1,  4,  3,    7, TopNan,   12,  28,  10) \
  X(FLOAT8_E5M2,         7, Float,     8, 1,  5,  2,   15, Ieee,     13,  29,  12) \
  X(FLOAT8_E4M3FNUZ,     8, Float,     8, 1,  4,  3,    8, SignNan,  -1,  -1,  11) \
  X(FLOAT8_E5M2FNUZ,     9, Float,     8, 1,  5,  2,   16, SignNan,  -1,  -1,  13) \
  X(FLOAT8_E4M3,        10, Float,     8, 1,  4,  3,    7, Ieee,     -1,  -1,   8) \
  X(FLOAT8_E4M3B11FNUZ, 11, Float,     8, 1,  4,  3,   11, SignNan,  -1,  -1,   9) \
  X(FLOAT8_E3M4,        12, Float,     8, 1,  3,  4,    3, Ieee,     -1,  -1,   7) \
  X(FLOAT8_E8M0FNU,     13, Float,     8, 0,  8,  0,  127, TopNan,   15,  30,  14) \
  X(FLOAT8_E5M3FNU,     14, Float,     8, 0,  5,  3,   15, TopNan,   23,  34,  -1) \
  X(FLOAT8_E4M3FNU,     15, Float,     8, 0,  4,  3,    7, TopNan,   -1,  28,  -1) \
  X(FLOAT6_E2M3FN,      16, Float,     6, 1,  2,  3,    1, None,     -1,  31,  15) \
  X(FLOAT6_E3M2FN,      17, Float,     6, 1,  3,  2,    3, None,     -1,  32,  16) \
  X(FLOAT4_E2M1FN,      18, Float,     4, 1,  2,  1,    1, None,     16,  33,  17) \
  X(BOOL,               19, Bool,      8, 0,  0,  0,    0, None,     11,  -1,   6) \
  X(INT128,             20, Int,     128, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT64,              21, Int,      64, 1,  0,  0,    0, None,     10,  24,   0) \
  X(INT32,              22, Int,      32, 1,  0,  0,    0, None,      4,  10,   0) \
  X(INT16,              23, Int,      16, 1,  0,  0,    0, None,     -1,  20,   0) \
  X(INT8,               24, Int,       8, 1,  0,  0,    0, None,      3,   3,   0) \
  X(INT7,               25, Int,       7, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT6,               26, Int,       6, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT5,               27, Int,       5, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT4,               28, Int,       4, 1,  0,  0,    0, None,     17,  16,   0) \
  X(INT3,               29, Int,       3, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT2,               30, Int,       2, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(INT1,               31, Int,       1, 1,  0,  0,    0, None,     -1,  -1,   0) \
  X(UINT128,            32, Int,     128, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT64,             33, Int,      64, 0,  0,  0,    0, None,     -1,  26,   1) \
  X(UINT32,             34, Int,      32, 0,  0,  0,    0, None,     19,  12,   1) \
  X(UINT16,             35, Int,      16, 0,  0,  0,    0, None,     -1,  22,   1) \
  X(UINT8,              36, Int,       8, 0,  0,  0,    0, None,      6,   8,   1) \
  X(UINT7,              37, Int,       7, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT6,              38, Int,       6, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT5,              39, Int,       5, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT4,              40, Int,       4, 0,  0,  0,    0, None,     18,  18,   1) \
  X(UINT3,              41, Int,       3, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT2,              42, Int,       2, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(UINT1,              43, Int,       1, 0,  0,  0,    0, None,     -1,  -1,   1) \
  X(COMPLEX128,         44, Complex, 128, 1, 11, 52, 1023, Ieee,     21,   5,   5) \
  X(COMPLEX64,          45, Complex,  64, 1,  8, 23,  127, Ieee,     20,   4,   5) \
  X(COMPLEX32,          46, Complex,  32, 1,  5, 10,   15, Ieee,     -1,   6,   5) \
  X(BCOMPLEX32,         47, Complex,  32, 1,  8,  7,  127, Ieee,     -1,  15,  18)
// clang-format on

namespace dtype_bridge {

enum class DataType : int {
#define DTYPE_BRIDGE_MEMBER(name, number, ...) name = number,
  DTYPE_BRIDGE_FORMATS(DTYPE_BRIDGE_MEMBER)
#undef DTYPE_BRIDGE_MEMBER
};

enum class Kind { Bool, Int, Float, Complex };

// Which codes are not finite numbers.
enum class Specials {
  None,     // Every code is finite.
  Ieee,     // The top exponent holds infinity and NaN.
  TopNan,   // No infinity; the largest magnitude is NaN.
  SignNan,  // No infinity; the code of negative zero is NaN.
};

// Stands for a code where a library has no exact equivalent.
inline constexpr int kNoCode = -1;

constexpr double power_of_two(int exponent) {
  constexpr double kStep = 1ull << 62;
  double value = 1;
  for (; exponent > 62; exponent -= 62) value *= kStep;
  for (; exponent < 0; exponent += 62) value /= kStep;
  return value * double(1ull << exponent);
}

// The fields and limits of a complex format, `bits` aside, are those of one component.
struct Format {
  DataType type;
  const char* name;
  Kind kind;
  int bits;  // Of storage, when packed. TFLOAT32 and FLOAT8_E4M3FNU leave some unused.
  bool is_signed;
  int exponent_bits;
  int mantissa_bits;
  int bias;
  Specials specials;
  int cudnn;   // cudnnDataType_t
  int cuda;    // cudaDataType_t
  int dlpack;  // DLDataTypeCode, to go with `bits` and one lane

  constexpr bool is_float() const { return exponent_bits > 0; }
  constexpr bool has_infinity() const { return specials == Specials::Ieee; }
  constexpr bool has_nan() const { return specials != Specials::None; }
  // With no mantissa there are no subnormals, and so no zero: code 0 is 2^-bias.
  constexpr bool has_zero() const { return !is_float() || mantissa_bits > 0; }

  // The code of the largest finite value of a float format.
  constexpr unsigned long long max_code() const {
    const unsigned long long top = (1ull << (exponent_bits + mantissa_bits)) - 1;
    if (specials == Specials::Ieee) return top - (1ull << mantissa_bits);
    return specials == Specials::TopNan ? top - 1 : top;
  }

  constexpr double eps() const { return power_of_two(-mantissa_bits); }
  constexpr double smallest_normal() const {
    return is_float() ? power_of_two(has_zero() - bias) : 1;
  }
  constexpr double smallest_subnormal() const { return smallest_normal() * eps(); }

  // The largest finite value; rounded for integers of more than 53 bits.
  constexpr double max() const {
    if (!is_float()) return kind == Kind::Bool ? 1 : power_of_two(bits - is_signed) - 1;
    const double fraction = double(max_code() & ((1ull << mantissa_bits) - 1)) * eps();
    return (1 + fraction) * power_of_two(int(max_code() >> mantissa_bits) - bias);
  }

  // The lowest finite value.
  constexpr double min() const {
    if (!is_signed) return has_zero() ? 0 : smallest_normal();
    return is_float() ? -max() : -max() - 1;
  }

  // The bytes that `count` packed values take.
  constexpr unsigned long long nbytes(unsigned long long count) const {
    return count / 8 * bits + (count % 8 * bits + 7) / 8;
  }
};

inline constexpr Format kFormats[] = {
#define DTYPE_BRIDGE_ROW(name, number, kind, bits, sign, exponent, mantissa, bias, specials, ...) \
  {DataType::name, #name, Kind::kind,         bits,       sign, exponent,                         \
   mantissa,       bias,  Specials::specials, __VA_ARGS__},
    DTYPE_BRIDGE_FORMATS(DTYPE_BRIDGE_ROW)
#undef DTYPE_BRIDGE_ROW
};

// Formats are numbered from 1, in the order of the table.
constexpr const Format& info(DataType type) { return kFormats[static_cast<int>(type) - 1]; }

}  // namespace dtype_bridge

#endif  // DTYPE_BRIDGE_DATA_TYPE_H_
