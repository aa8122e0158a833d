// NEON, which every 64-bit ARM processor has.
// processors: aarch64|arm64
// flags:
#include <arm_neon.h>
#ifdef __linux__
#include <sys/auxv.h>
#endif

#include "vectors_128.h"

namespace dtype_bridge {
namespace {

struct Lanes : PortableLanes {
  static INLINE bool any(Ints mask) { return vmaxvq_u32(uint32x4_t(mask.low | mask.high)); }

  static INLINE Ints widen(uint16x8_t x) {
    return {Ints::Half(vmovl_u16(vget_low_u16(x))), Ints::Half(vmovl_high_u16(x))};
  }

  static INLINE Ints load_bytes(const void* p) { return widen(vmovl_u8(read<uint8x8_t>(p))); }
  static INLINE Ints load_shorts(const void* p) { return widen(read<uint16x8_t>(p)); }

  static INLINE void store_shorts(void* p, Ints x) {
    write(p, vuzp1q_u16(uint16x8_t(x.low), uint16x8_t(x.high)));
  }

  static INLINE Floats load_halves(const void* p) {
    const float16x8_t halves = read<float16x8_t>(p);
    return {vcvt_f32_f16(vget_low_f16(halves)), vcvt_high_f32_f16(halves)};
  }

  static INLINE void store_halves(void* p, Floats x) {
    write(p, vcvt_high_f16_f32(vcvt_f16_f32(x.low), x.high));
  }

  static INLINE Bytes narrow(const Ints x[4]) {
    const auto shorts = [](Ints eight) {
      return vqmovn_high_s32(vqmovn_s32(eight.low), eight.high);
    };
    return {vqmovn_high_s16(vqmovn_s16(shorts(x[0])), shorts(x[1])),
            vqmovn_high_s16(vqmovn_s16(shorts(x[2])), shorts(x[3]))};
  }

  static INLINE Ints greatest_of_each(const Ints x[8]) {
    const auto fold = [&](int i) { return vmaxq_s32(x[i].low, x[i].high); };
    const auto four = [&](int i) {
      return vpmaxq_s32(vpmaxq_s32(fold(i), fold(i + 1)), vpmaxq_s32(fold(i + 2), fold(i + 3)));
    };
    return {four(0), four(4)};
  }
};

}  // namespace
}  // namespace dtype_bridge

#include "kernels/fast_paths.h"

namespace dtype_bridge {
namespace {

constexpr int kRank = 1;
using FastPaths = NoFastPaths;

INLINE Vector fused(Vector a, Vector b, Vector c) { return vfmaq_f32(c, a, b); }

template <bool kSigned>
INLINE Words widen_bytes(const uint8_t* p) {
  const uint8x8_t four = uint8x8_t(vdup_n_u32(read<uint32_t>(p)));
  return kSigned ? Words(vmovl_s16(vget_low_s16(vmovl_s8(int8x8_t(four)))))
                 : Words(vmovl_u16(vget_low_u16(vmovl_u8(four))));
}

struct NibbleLookup {
  static constexpr int kVectors = 4, kRun = 1;
  uint8x16_t high, low;

  explicit NibbleLookup(const float values[16]) {
    const uint8x16x4_t bytes = vld4q_u8(reinterpret_cast<const uint8_t*>(values));
    high = bytes.val[3], low = bytes.val[2];  // Each value is a bfloat16.
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
    const uint16x8_t pairs = vmovl_u8(vld1_u8(p));
    const uint8x16_t codes = uint8x16_t(vsliq_n_u16(pairs, pairs >> 4, 8)) & 0x0F;
    const uint8x16_t top = vqtbl1q_u8(high, codes), rest = vqtbl1q_u8(low, codes);
    const uint16x8_t first = uint16x8_t(vzip1q_u8(rest, top));
    const uint16x8_t second = uint16x8_t(vzip2q_u8(rest, top));
    out[0] = Vector(vshll_n_u16(vget_low_u16(first), 16));
    out[1] = Vector(vshll_high_n_u16(first, 16));
    out[2] = Vector(vshll_n_u16(vget_low_u16(second), 16));
    out[3] = Vector(vshll_high_n_u16(second, 16));
  }
};

// The fields of each code are moved to where float16 has them, and the processor converts that.
template <int kBits>
struct SmallFloats {
  static constexpr int kVectors = 8, kRun = 1, kBytes = 4 * kBits, kReach = kBytes / 2 + 16;
  // e4m3fn's NaN becomes a finite float16, so the kernel has to look for it.
  static constexpr bool kMayBeAffine = false, kHidesNan = kBits == 8;
  float gain;
  int16x8_t mask, shift;

  explicit SmallFloats(const Format& f)
      : gain(float(1 << (15 - f.bias))),
        mask(vdupq_n_s16(int16_t(0x8000 | ((1 << (kBits - 1)) - 1) << (10 - f.mantissa_bits)))),
        shift(vdupq_n_s16(int16_t(f.exponent_bits - 5))) {}

  // Eight codes, each at the top of its lane.
  INLINE int16x8_t raised(const uint8_t* p) const {
    if constexpr (kBits == 8) return int16x8_t(vshll_n_u8(vld1_u8(p), 8));
    const uint8x16_t windows = {0, 1, 0, 1, 1, 2, 2, 3, 3, 4, 3, 4, 4, 5, 5, 6};
    const uint8x16_t bytes = vqtbl1q_u8(vcombine_u8(vld1_u8(p), vdup_n_u8(0)), windows);
    return vshlq_s16(int16x8_t(bytes), int16x8_t{10, 4, 6, 8, 10, 4, 6, 8});
  }

  INLINE void decode(const uint8_t* p, Vector* out) const {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const float16x8_t halves = float16x8_t(vshlq_s16(raised(p + i * kBits), shift) & mask);
      out[2 * i] = vcvt_f32_f16(vget_low_f16(halves));
      out[2 * i + 1] = vcvt_high_f32_f16(halves);
    }
  }
};

// The dot product of int8, which most processors have had since ARMv8.2. It is written in assembly,
// so that the other kernels need no compiler flag and still run without it.
struct Dots {
  using Code = int8_t;
  static constexpr bool kInputIsSigned = true;
  static constexpr int kPanelVectors = 4;

  static bool is_supported() {
#if defined(__ARM_FEATURE_DOTPROD)
    return true;
#elif defined(__linux__)
    return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
    return false;
#endif
  }

  static INLINE Words add(Words sums, Words inputs, Words weights) {
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sums, int8x16_t(inputs), int8x16_t(weights));
#else
    asm(".arch armv8.2-a+dotprod\n sdot %0.4s, %1.16b, %2.16b"
        : "+w"(sums)
        : "w"(inputs), "w"(weights));
    return sums;
#endif
  }

  static INLINE Words add_bytes(Words sums, Words weights, Words inputs) {
    return add(sums, inputs, weights);
  }

  static INLINE Words add_nibbles(Words sums, Words low, Words even, Words high, Words odd) {
    return add(add(sums, low, even), high, odd);
  }
};

}  // namespace
}  // namespace dtype_bridge

#include "kernels/instruction_set.h"
