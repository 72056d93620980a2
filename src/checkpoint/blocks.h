#pragma once

// The quantized blocks as GGUF files store them. Weight i of a block is
//   d * group_scale(g) * (code(i) - kZero) + offset(g),   g = i / kGroup,
// and these accessors are the one definition of that, for the scalar decoder and for every back end's repacking.
// Blocks whose codes are not evenly spaced are in level_blocks.h and codebook_blocks.h.

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/half.h"

namespace sluice::blocks {

// Weights 0-15 are the low halves of the bytes, and 16-31 the high halves.
constexpr int nibble(const std::array<uint8_t, 16>& bytes, int i) { return bytes[i % 16] >> (i / 16 * 4) & 15; }

// Field i of bytes that are cut into fields of kBits, lowest first.
template <int kBits, size_t kSize>
constexpr int field(const std::array<uint8_t, kSize>& bytes, int i) {
  return bytes[i * kBits / 8] >> (i * kBits % 8) & ((1 << kBits) - 1);
}

// Each run of 32 bytes holds 128 weights, the first 32 in its lowest two bits.
constexpr int two_bits(const std::array<uint8_t, 64>& bytes, int i) {
  return bytes[i / 128 * 32 + i % 32] >> (i / 32 % 4 * 2) & 3;
}

// The F16 that scales a whole block.
constexpr uint16_t d_bits(const auto& block) { return block.d; }

struct Q4_0 {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 4, kZero = 8;
  uint16_t d;
  std::array<uint8_t, 16> low;

  constexpr int code(int i) const { return nibble(low, i); }
  static constexpr int group_scale(int /*group*/) { return 1; }
  static constexpr float offset(int /*group*/) { return 0; }
};

struct Q4_1 {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 4, kZero = 0;
  uint16_t d, m;
  std::array<uint8_t, 16> low;

  constexpr int code(int i) const { return nibble(low, i); }
  static constexpr int group_scale(int /*group*/) { return 1; }
  constexpr float offset(int /*group*/) const { return f16_to_float(m); }
};

struct Q5_0 {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 5, kZero = 16;
  uint16_t d;
  std::array<uint8_t, 4> high;
  std::array<uint8_t, 16> low;

  constexpr int code(int i) const { return nibble(low, i) | field<1>(high, i) << 4; }
  static constexpr int group_scale(int /*group*/) { return 1; }
  static constexpr float offset(int /*group*/) { return 0; }
};

struct Q5_1 {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 5, kZero = 0;
  uint16_t d, m;
  std::array<uint8_t, 4> high;
  std::array<uint8_t, 16> low;

  constexpr int code(int i) const { return nibble(low, i) | field<1>(high, i) << 4; }
  static constexpr int group_scale(int /*group*/) { return 1; }
  constexpr float offset(int /*group*/) const { return f16_to_float(m); }
};

struct Q8_0 {
  static constexpr int kWeights = 32, kGroup = 32, kBits = 8, kZero = 128;
  uint16_t d;
  std::array<int8_t, 32> values;

  constexpr int code(int i) const { return values[i] + kZero; }
  static constexpr int group_scale(int /*group*/) { return 1; }
  static constexpr float offset(int /*group*/) { return 0; }
};

struct Q2_K {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 2, kZero = 0;
  std::array<uint8_t, 16> scales;
  std::array<uint8_t, 64> low;
  uint16_t d, dmin;

  constexpr int code(int i) const { return two_bits(low, i); }
  constexpr int group_scale(int g) const { return scales[g] & 15; }
  constexpr int group_min(int g) const { return scales[g] >> 4; }
  constexpr float offset(int g) const { return -(f16_to_float(dmin) * static_cast<float>(group_min(g))); }
};

struct Q3_K {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 3, kZero = 4;
  std::array<uint8_t, 32> high;
  std::array<uint8_t, 64> low;
  std::array<uint8_t, 12> scales;
  uint16_t d;

  constexpr int code(int i) const { return two_bits(low, i) | (high[i % 32] >> (i / 32) & 1) << 2; }
  constexpr int group_scale(int g) const {
    return ((scales[g % 8] >> (g / 8 * 4) & 15) | (scales[8 + g % 4] >> (g / 4 * 2) & 3) << 4) - 32;
  }
  static constexpr float offset(int /*group*/) { return 0; }
};

// What Q4_K and Q5_K begin with: a 6-bit scale and a 6-bit minimum for each of eight groups.
struct ScalesAndMins {
  static constexpr int kWeights = 256, kGroup = 32, kZero = 0;
  uint16_t d, dmin;
  std::array<uint8_t, 12> packed;

  constexpr int group_scale(int g) const {
    return g < 4 ? packed[g] & 63 : (packed[g + 4] & 15) | (packed[g - 4] >> 6) << 4;
  }
  constexpr int group_min(int g) const {
    return g < 4 ? packed[g + 4] & 63 : packed[g + 4] >> 4 | (packed[g] >> 6) << 4;
  }
  constexpr float offset(int g) const { return -(f16_to_float(dmin) * static_cast<float>(group_min(g))); }
};

struct Q4_K : ScalesAndMins {
  static constexpr int kBits = 4;
  std::array<uint8_t, 128> low;

  constexpr int code(int i) const { return low[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15; }
};

struct Q5_K : ScalesAndMins {
  static constexpr int kBits = 5;
  std::array<uint8_t, 32> high;
  std::array<uint8_t, 128> low;

  constexpr int code(int i) const {
    return (low[i / 64 * 32 + i % 32] >> (i / 32 % 2 * 4) & 15) | (high[i % 32] >> (i / 32) & 1) << 4;
  }
};

struct Q6_K {
  static constexpr int kWeights = 256, kGroup = 16, kBits = 6, kZero = 32;
  std::array<uint8_t, 128> low;
  std::array<uint8_t, 64> high;
  std::array<int8_t, 16> scales;
  uint16_t d;

  constexpr int code(int i) const {
    const int half = i / 128;
    const int within = i % 128;
    return (low[half * 64 + within % 64] >> (within / 64 * 4) & 15) |
           (high[half * 32 + within % 32] >> (within / 32 * 2) & 3) << 4;
  }
  constexpr int group_scale(int g) const { return scales[g]; }
  static constexpr float offset(int /*group*/) { return 0; }
};

// These have one scale for the whole block, and their codes start at -1.
struct WholeScale {
  static constexpr int kGroup = 32, kBits = 2, kZero = 1;

  static constexpr int group_scale(int /*group*/) { return 1; }
  static constexpr float offset(int /*group*/) { return 0; }
};

// A byte can be a fraction of 256 with five digits in base 3. Each tripling moves the next one out at the top.
constexpr int power_of_three(int place) { return static_cast<int>(0x511b090301ULL >> 8 * place & 255); }
constexpr int trit(int byte, int place) { return (byte * power_of_three(place) & 255) * 3 >> 8; }
constexpr uint32_t trits_as_byte(uint32_t number) { return (number * 256 + 242) / 243; }

struct TQ1_0 : WholeScale {
  static constexpr int kWeights = 256;
  std::array<uint8_t, 52> trits;
  uint16_t d;

  constexpr int code(int i) const {
    if (i < 160) return trit(trits[i % 32], i / 32);
    if (i < 240) return trit(trits[32 + i % 16], (i - 160) / 16);
    return trit(trits[48 + i % 4], (i - 240) / 4);
  }
};

struct TQ2_0 : WholeScale {
  static constexpr int kWeights = 256;
  std::array<uint8_t, 64> low;
  uint16_t d;

  constexpr int code(int i) const { return two_bits(low, i); }
};

struct Q2_0 : WholeScale {
  static constexpr int kWeights = 64;
  uint16_t d;
  std::array<uint8_t, 16> low;

  constexpr int code(int i) const { return field<2>(low, i); }
};

// A weight is -1 or 1, so its code's low bit is always 0, and no back end stores that.
struct Q1_0 : WholeScale {
  static constexpr int kWeights = 128;
  uint16_t d;
  std::array<uint8_t, 16> signs;

  constexpr int code(int i) const { return 2 * field<1>(signs, i); }
};

static_assert(sizeof(Q1_0) == 18 && sizeof(Q2_0) == 18);
static_assert(sizeof(Q2_K) == 84 && sizeof(Q3_K) == 110 && sizeof(TQ1_0) == 54 && sizeof(TQ2_0) == 66);
static_assert(sizeof(Q4_0) == 18 && sizeof(Q4_1) == 20 && sizeof(Q5_0) == 22 && sizeof(Q5_1) == 24);
static_assert(sizeof(Q8_0) == 34 && sizeof(Q4_K) == 144 && sizeof(Q5_K) == 176 && sizeof(Q6_K) == 210);

}  // namespace sluice::blocks
