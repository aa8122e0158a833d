// One code a byte, to and from packed bits. The first code sits in the low bits.
#pragma once

#include "lanes.h"

namespace dtype_bridge {
namespace {

// The bytes of `count` codes, padded to a pack: the fewest codes that fill whole bytes.
INLINE int64_t packed_bytes(int64_t count, int bits) {
  const int64_t pack = 8 / (bits & -bits);
  return (count + pack - 1) / pack * pack * bits / 8;
}

// Eight codes are a word. Each step halves the number of fields and doubles their width.
constexpr uint64_t kOnes[3] = {0x0001000100010001, 0x0000000100000001, 1};

INLINE uint64_t squeeze(uint64_t word, int bits) {
  for (int step = 0; step < 3; ++step) {
    const uint64_t fields = kOnes[step] * ((1ull << (bits << step)) - 1);
    word = (word & fields) | (word >> (8 << step) & fields) << (bits << step);
  }
  return word;
}

INLINE uint64_t spread(uint64_t word, int bits) {
  for (int step = 2; step >= 0; --step) {
    const uint64_t fields = kOnes[step] * ((1ull << (bits << step)) - 1);
    word = (word & fields) | (word >> (bits << step) & fields) << (8 << step);
  }
  return word;
}

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__);

void pack(const uint8_t* __restrict codes, int64_t count, int bits, uint8_t* __restrict data) {
  int64_t i = 0;
  if (bits == 4) {  // The compiler vectorises this.
    for (int64_t j = 0; j < count / 8 * 4; ++j) {
      const uint16_t pair = read<uint16_t>(codes + 2 * j) & 0x0F0F;
      data[j] = uint8_t(pair | pair >> 4);
    }
    i = count / 8 * 8;
  }
  // A whole word may be written while later codes are left to overwrite its end.
  for (; i + 64 <= count; i += 8) {
    write(data + i / 8 * bits, squeeze(read<uint64_t>(codes + i), bits));
  }
  for (; i < count; i += 8) {
    const int64_t some = least<int64_t>(8, count - i);
    uint64_t word = 0;
    std::memcpy(&word, codes + i, some);
    word = squeeze(word, bits);
    std::memcpy(data + i / 8 * bits, &word, packed_bytes(some, bits));
  }
}

void unpack(const uint8_t* __restrict data, int64_t count, int bits, uint8_t* __restrict codes) {
  int64_t i = 0;
  if (bits == 4) {
    for (int64_t j = 0; j < count / 8 * 4; ++j) {
      write(codes + 2 * j, uint16_t((data[j] | data[j] << 4) & 0x0F0F));
    }
    i = count / 8 * 8;
  }
  for (; i + 64 <= count; i += 8) {
    write(codes + i, spread(read<uint64_t>(data + i / 8 * bits), bits));
  }
  for (; i < count; i += 8) {
    const int64_t some = least<int64_t>(8, count - i);
    uint64_t word = 0;
    std::memcpy(&word, data + i / 8 * bits, packed_bytes(some, bits));
    word = spread(word, bits);
    std::memcpy(codes + i, &word, some);
  }
}

}  // namespace
}  // namespace dtype_bridge
