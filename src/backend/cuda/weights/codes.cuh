#pragma once

// The integer codes of one slab, as bit planes. A lane holds 16 pairs: for each step of 16 columns, the four of a
// Fragment. A code becomes an F16 by being placed in the mantissa of a power of two, which is then subtracted.
// Every kind of codes has kBytes of planes, in which place(lane) finds a lane's share, and may keep kSharedBytes for
// the four lanes of a row just before their scales.

#include <algorithm>

#include "backend/cuda/device/ptx.cuh"
#include "checkpoint/level_blocks.h"

namespace sluice::cuda {

constexpr int kSteps = 4;  // of 16 columns in a slab

// Where a lane's share of a slab lies, in bytes from the start of the tile.
struct SlabPlace {
  uint32_t codes = 0;
  uint32_t high_bits = 0;
  uint32_t scales = 0;
  uint32_t header = 0;
};

// Where pair `index` of a step lies in the slab.
constexpr int pair_row(int lane, int index) { return lane / 4 + index % 2 * 8; }
constexpr int pair_column(int lane, int step, int index) { return 16 * step + index / 2 * 8 + lane % 4 * 2; }

// Which pair of every eight columns this thread holds.
SLUICE_DEVICE int own_pair() { return lane_index() % 4; }

SLUICE_DEVICE half2 minus(uint32_t pair, int amount) {
  return __hsub2(bits_as<half2>(pair), __float2half2_rn(static_cast<float>(amount)));
}

// Bytes 2 * which and 2 * which + 1 of the word, less `zero`.
SLUICE_DEVICE half2 byte_pair(uint32_t word, int which, int zero) {
  return minus(__byte_perm(word, 0x64646464, which == 0 ? 0x4140 : 0x4342), 1024 + zero);
}

// Four bits in a plane of nibbles, and any more in a second plane.
template <int kBits>
struct Codes {
  static constexpr int kHighBits = kBits - 4;
  static constexpr int kBytes = 32 * 4 * kBits, kSharedBytes = 0;

  uint32_t low[kSteps];
  uint32_t high[2];

  static constexpr SlabPlace place(unsigned lane) { return {lane * 16, 512 + lane * 4 * kHighBits}; }

  SLUICE_DEVICE static Codes read(const std::byte* tile, const SlabPlace& place) {
    const uint4 low = load<uint4>(tile + place.codes);
    uint2 high{};
    if constexpr (kHighBits == 1) high.x = load<uint32_t>(tile + place.high_bits);
    if constexpr (kHighBits == 2) high = load<uint2>(tile + place.high_bits);
    return {{low.x, low.y, low.z, low.w}, {high.x, high.y}};
  }

  SLUICE_DEVICE void write(std::byte* tile, const SlabPlace& place) const {
    store(tile + place.codes, uint4{low[0], low[1], low[2], low[3]});
    if constexpr (kHighBits == 1) store(tile + place.high_bits, high[0]);
    if constexpr (kHighBits == 2) store(tile + place.high_bits, uint2{high[0], high[1]});
  }

  // The top row's pair sits at bit 0 of a mantissa and the bottom row's at bit 4, so one shift serves both.
  SLUICE_DEVICE half2 pair(int step, int index, int zero) const {
    const int shift = index % 2 * 4;
    uint32_t bits = mask_into(low[step] >> (index / 2 * 8), 0x000f000fU << shift, shift == 0 ? 0x64006400 : 0x54005400);
    if constexpr (kHighBits > 0) {
      const uint32_t word = high[high_word(step)];
      bits = mask_into(__funnelshift_r(word, word, rotation(step, index)), kHighMask << shift, bits);
    }
    return minus(bits, (shift == 0 ? 1024 : 64) + zero);
  }

  // A row's four codes as bytes: the first of both its pairs, and then the second.
  SLUICE_DEVICE uint32_t crossed(int step, int bottom) const {
    uint32_t bytes = low[step] >> 4 * bottom & 0x0f0f0f0f;
#pragma unroll
    for (int right = 0; right < 2 && kHighBits > 0; ++right) {
      const uint32_t word = high[high_word(step)];
      const int turn = rotation(step, 2 * right) + 4 * bottom - 8 * right;
      bytes = mask_into(__funnelshift_r(word, word, turn & 31), kHighMask << 8 * right, bytes);
    }
    return bytes;
  }

  SLUICE_DEVICE void set(int step, int index, uint32_t first, uint32_t second) {
    const uint32_t both = first | second << 16;
    low[step] |= (both & 0x000f000f) << (4 * index);
    const uint32_t rest = (both & kHighMask) << (index % 2 * 4);
    high[high_word(step)] |= __funnelshift_l(rest, rest, rotation(step, index));
  }

 private:
  static constexpr uint32_t kHighMask = ((1U << kHighBits) - 1) * 0x00100010;
  static constexpr int high_word(int step) { return kHighBits == 2 ? step / 2 : 0; }
  // These rotations of the mask tile a word exactly.
  static constexpr int rotation(int step, int index) {
    const int offset = (2 * step + index / 2) * kHighBits % 8;
    return offset % 4 + offset / 4 * 8;
  }
};

template <>
struct Codes<8> {
  static constexpr int kBytes = 1024, kSharedBytes = 0;

  uint32_t words[2 * kSteps];

  static constexpr SlabPlace place(unsigned lane) { return {lane * 16}; }

  SLUICE_DEVICE static Codes read(const std::byte* tile, const SlabPlace& place) {
    const uint4 a = load<uint4>(tile + place.codes);
    const uint4 b = load<uint4>(tile + place.codes + 512);
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }

  SLUICE_DEVICE void write(std::byte* tile, const SlabPlace& place) const {
    store(tile + place.codes, uint4{words[0], words[1], words[2], words[3]});
    store(tile + place.codes + 512, uint4{words[4], words[5], words[6], words[7]});
  }

  SLUICE_DEVICE half2 pair(int step, int index, int zero) const {
    return byte_pair(words[2 * step + index / 2], index % 2, zero);
  }
  SLUICE_DEVICE uint32_t crossed(int step, int bottom) const {
    return __byte_perm(words[2 * step], words[2 * step + 1], bottom == 0 ? 0x5140 : 0x7362);
  }

  SLUICE_DEVICE void set(int step, int index, uint32_t first, uint32_t second) {
    words[2 * step + index / 2] |= (first | second << 8) << (index % 2 * 16);
  }
};

// Two bits in one plane, and a third in another. Pair `index` sits at bit 2 * index of a mantissa.
template <int kBits>
requires(kBits < 4) struct Codes<kBits> {
  static constexpr int kBytes = 32 * 4 * kBits, kSharedBytes = 0;

  uint32_t low[2];
  uint32_t high;

  static constexpr SlabPlace place(unsigned lane) { return {lane * 8, 256 + lane * 4}; }

  SLUICE_DEVICE static Codes read(const std::byte* tile, const SlabPlace& place) {
    const uint2 low = load<uint2>(tile + place.codes);
    return {{low.x, low.y}, kBits == 3 ? load<uint32_t>(tile + place.high_bits) : 0};
  }

  SLUICE_DEVICE void write(std::byte* tile, const SlabPlace& place) const {
    store(tile + place.codes, uint2{low[0], low[1]});
    if constexpr (kBits == 3) store(tile + place.high_bits, high);
  }

  SLUICE_DEVICE half2 pair(int step, int index, int zero) const {
    const int shift = 2 * index;
    uint32_t bits = mask_into(low[step / 2] >> (step % 2 * 8), 0x00030003U << shift, 0x64006400 - shift * 0x04000400);
    if constexpr (kBits == 3) bits = mask_into(__funnelshift_r(high, high, rotation(step)), kHighMask << shift, bits);
    return minus(bits, (1024 >> shift) + zero);
  }

  SLUICE_DEVICE void set(int step, int index, uint32_t first, uint32_t second) {
    const uint32_t both = first | second << 16;
    low[step / 2] |= (both & 0x00030003) << (2 * index + step % 2 * 8);
    const uint32_t rest = (both & kHighMask) << 2 * index;
    high |= __funnelshift_l(rest, rest, rotation(step));
  }

 private:
  static constexpr uint32_t kHighMask = 0x00040004;
  static constexpr int rotation(int step) { return step % 2 + step / 2 * 8; }
};

// Nibbles that pick one of the block's 16 levels. Each half of those has one sign, and its magnitudes fit two
// registers. Looking a code up in the wrong half sets the selector's top bit, which gives zero.
template <class Block>
struct LevelCodes : Codes<4> {
  SLUICE_DEVICE static LevelCodes read(const std::byte* tile, const SlabPlace& place) {
    return {Codes::read(tile, place)};
  }

  // The top row's pair and the bottom row's in one half of a step, as bytes that are 128 more than the levels.
  SLUICE_DEVICE uint32_t levels(int step, int right) const {
    const int shift = right * 16;
    const uint32_t first = permute(kMagnitudes<0>, kMagnitudes<4>, low[step] >> shift);
    const uint32_t second = permute(kMagnitudes<8>, kMagnitudes<12>, (low[step] ^ 0x88888888) >> shift);
    return kNegativesFirst ? 0x80808080 - first + second : 0x80808080 + first - second;
  }
  SLUICE_DEVICE half2 pair(int step, int index, int /*zero*/) const {
    return byte_pair(levels(step, index / 2), index % 2, 128);
  }

  SLUICE_DEVICE void set(int step, int index, uint32_t first, uint32_t second) {
    low[step] |= (first | second << 4) << 8 * index;
  }

 private:
  static constexpr bool kNegativesFirst = Block::kLevels[0] < 0;
  static constexpr uint32_t magnitudes(int first) {
    uint32_t bytes = 0;
    for (int i = 0; i < 4; ++i) bytes |= std::max(Block::kLevels[first + i], -Block::kLevels[first + i]) << 8 * i;
    return bytes;
  }
  template <int kFirst>
  static constexpr uint32_t kMagnitudes = magnitudes(kFirst);
};

// Q1_0: a bit that is set for -1, and that a shift makes the sign of an F16.
struct SignCodes {
  static constexpr int kBytes = 32 * 4, kSharedBytes = 0;

  uint32_t negatives;

  static constexpr SlabPlace place(unsigned lane) { return {lane * 4}; }

  SLUICE_DEVICE static SignCodes read(const std::byte* tile, const SlabPlace& place) {
    return {load<uint32_t>(tile + place.codes)};
  }

  SLUICE_DEVICE void write(std::byte* tile, const SlabPlace& place) const { store(tile + place.codes, negatives); }

  SLUICE_DEVICE half2 pair(int step, int index, int /*zero*/) const {
    return bits_as<half2>(mask_into(negatives << (4 * step + index), 0x80008000, 0x3c003c00));
  }

  SLUICE_DEVICE void set(int step, int index, uint32_t first, uint32_t second) {
    negatives |= ((first == 0 ? 0x8000U : 0) | (second == 0 ? 0x80000000U : 0)) >> (4 * step + index);
  }
};

// TQ1_0: fifteen pairs as the base-3 digits of three pairs of bytes, and the last pair in a nibble.
struct TritCodes {
  static constexpr int kBytes = 32 * 6, kSharedBytes = 2;

  uint32_t bytes[2];
  uint32_t nibbles;

  static constexpr SlabPlace place(unsigned lane) { return {lane * 4, 128 + lane * 2}; }

  SLUICE_DEVICE static TritCodes read(const std::byte* tile, const SlabPlace& place) {
    return {{load<uint32_t>(tile + place.codes), load<uint16_t>(tile + place.high_bits)},
            load<uint16_t>(tile + place.scales - kSharedBytes)};
  }

  SLUICE_DEVICE static void write(std::byte* tile, const SlabPlace& place, int lane, auto weight) {
    const auto code = [&](int of_lane, int pair, int second) -> uint32_t {
      const auto [block, i] = weight(pair_column(of_lane, pair / 4, pair % 4) + second, pair % 2);
      return block.code(i);
    };
#pragma unroll 1
    for (int byte = 0; byte < 6; ++byte) {
      uint32_t number = 0;
      for (int digit = 0; digit < 5; ++digit) number = 3 * number + code(lane, byte / 2 * 5 + digit, byte % 2);
      store<uint8_t>(tile + (byte < 4 ? place.codes : place.high_bits) + byte % 4, blocks::trits_as_byte(number));
    }
    uint32_t nibbles = 0;
    for (int column = 0; column < 8; ++column) nibbles |= code(column / 2, 15, column % 2) << 2 * column;
    store<uint16_t>(tile + place.scales - kSharedBytes, nibbles);
  }

  SLUICE_DEVICE half2 pair(int step, int index, int zero) const {
    const int pair = 4 * step + index;
    uint32_t digits = 0;  // at bit 8 of each half
    if (pair < 15) {
      const uint32_t both = __byte_perm(bytes[pair / 10], 0, pair / 5 == 1 ? 0x4342 : 0x4140);
      digits = (both * blocks::power_of_three(pair % 5) & 0x00ff00ff) * 3;
    } else {
      digits = (nibbles >> 4 * own_pair() & 15) * 0x00400100;
    }
    return minus(mask_into(digits, 0x03000300, 0x44004400), 4 + zero);
  }
};

}  // namespace sluice::cuda
