#pragma once

// The scales of one slab. A lane needs those of rows g and g + 8, so each is stored as a pair: top row, bottom row.
// Every kind gives a step's scale and offset as a Factor, reads its bits from a tile, and writes them from the file's
// blocks, where `blocks(column, row)` is the block that holds that column of the slab.

#include "backend/cuda/device/operand.h"
#include "backend/cuda/weights/codebook.cuh"

namespace sluice::cuda {

// An F16 times a small integer.
struct Factor {
  half2 base;
  half2 multiple;

  SLUICE_DEVICE half2 rounded() const { return __hmul2(base, multiple); }
  SLUICE_DEVICE float exact(int row) const {
    return row == 0 ? __low2float(base) * __low2float(multiple) : __high2float(base) * __high2float(multiple);
  }
};

// An F16 on its own.
struct PlainFactor {
  half2 value;

  SLUICE_DEVICE half2 rounded() const { return value; }
  SLUICE_DEVICE float exact(int row) const { return row == 0 ? __low2float(value) : __high2float(value); }
};

// Powers of two, which an F16 may not reach.
struct ExponentFactor {
  uint32_t top, bottom;

  SLUICE_DEVICE half2 rounded() const {
    return __floats2half2_rn(0.5F * __uint_as_float(top << 23), 0.5F * __uint_as_float(bottom << 23));
  }
  SLUICE_DEVICE float exact(int row) const { return blocks::MXFP4::widen(row == 0 ? top : bottom); }
};

// The d of the top row and of the bottom row, for a span's header.
SLUICE_DEVICE uint32_t both_d(auto blocks) {
  using sluice::blocks::d_bits;
  return d_bits(blocks(0, 0)) | uint32_t{d_bits(blocks(0, 1))} << 16;
}

// A field of kBits for each row and each kGroup columns of the slab.
template <int kBits, int kGroup>
struct GroupFields {
  static constexpr int kGroups = kSlabColumns / kGroup;
  static constexpr int kBytes = 2 * kGroups * kBits / 8;
  using Bits = std::conditional_t<kBytes == 2, uint16_t, std::conditional_t<kBytes == 4, uint32_t, uint64_t>>;
  std::conditional_t<kBytes == 8, uint64_t, uint32_t> bits;

  SLUICE_DEVICE static GroupFields read(const std::byte* from) { return {load<Bits>(from)}; }

  // field(block, group) gives a field's value.
  SLUICE_DEVICE static void write(std::byte* to, auto blocks, int slab, auto field) {
    uint64_t bits = 0;
#pragma unroll 1
    for (int at = 0; at < 2 * kGroups; ++at) {
      const auto& block = blocks(at / 2 * kGroup, at % 2);
      const int group = (slab * kGroups + at / 2) % (std::remove_cvref_t<decltype(block)>::kWeights / kGroup);
      bits |= static_cast<uint64_t>(field(block, group)) << (kBits == 8 ? 8 * at : at % 2 * 4 * kBytes + at / 2 * 4);
    }
    store(to, static_cast<Bits>(bits));
  }

  // The top row's field in the low half, and the bottom row's in the high half. `fill` is the upper byte of both.
  SLUICE_DEVICE uint32_t pair(int step, uint32_t fill) const {
    const int group = step * 16 / kGroup;
    if constexpr (kBits == 8) {
      return __byte_perm(static_cast<uint32_t>(bits >> (group / 2 * 32)), fill, group % 2 == 0 ? 0x4140 : 0x4342);
    } else {
      const uint32_t halves = kBytes == 2 ? __byte_perm(bits, 0, 0x4140) : bits;
      return mask_into(halves >> 4 * group, 0x000f000f, fill * 0x01000100);
    }
  }
  SLUICE_DEVICE half2 numbers(int step, int zero) const { return minus(pair(step, 0x64), 1024 + zero); }
};

// Twice a number, plus one, from the F16 that is 1024 more than the number.
SLUICE_DEVICE half2 odd_numbers(uint32_t biased) {
  return __hfma2(bits_as<half2>(biased), __float2half2_rn(2), __float2half2_rn(-2047));
}

// Q4_0, Q5_0, Q8_0, IQ4_NL: a scale for every 32 columns.
struct BlockScales {
  static constexpr int kBytes = 8, kHeaderBytes = 0;
  static constexpr bool kHasOffset = false;
  uint2 scales;

  SLUICE_DEVICE static BlockScales read(const std::byte* /*header*/, const std::byte* own) {
    return {load<uint2>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* /*header*/, std::byte* own, auto blocks, int /*slab*/) {
    const auto pair = [&](int column) { return blocks(column, 0).d | uint32_t{blocks(column, 1).d} << 16; };
    store(own, uint2{pair(0), pair(32)});
  }
  SLUICE_DEVICE PlainFactor scale(int step) const { return {bits_as<half2>(step < 2 ? scales.x : scales.y)}; }
};

// Q1_0, Q2_0: one scale for the slab.
struct SlabScale {
  static constexpr int kBytes = 4, kHeaderBytes = 0;
  static constexpr bool kHasOffset = false;
  uint32_t both;

  SLUICE_DEVICE static SlabScale read(const std::byte* /*header*/, const std::byte* own) {
    return {load<uint32_t>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* /*header*/, std::byte* own, auto blocks, int /*slab*/) {
    store(own, both_d(blocks));
  }
  SLUICE_DEVICE PlainFactor scale(int /*step*/) const { return {bits_as<half2>(both)}; }
};

// Q4_1, Q5_1: a scale and an offset for every 32 columns.
struct BlockScalesAndOffsets {
  static constexpr int kBytes = 16, kHeaderBytes = 0;
  static constexpr bool kHasOffset = true;
  uint4 pairs;

  SLUICE_DEVICE static BlockScalesAndOffsets read(const std::byte* /*header*/, const std::byte* own) {
    return {load<uint4>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* own, auto blocks, int slab) {
    BlockScales::write(header, own, blocks, slab);
    const auto pair = [&](int column) { return blocks(column, 0).m | uint32_t{blocks(column, 1).m} << 16; };
    store(own + 8, uint2{pair(0), pair(32)});
  }
  SLUICE_DEVICE PlainFactor scale(int step) const { return {bits_as<half2>(step < 2 ? pairs.x : pairs.y)}; }
  SLUICE_DEVICE PlainFactor offset(int step) const { return {bits_as<half2>(step < 2 ? pairs.z : pairs.w)}; }
};

// Q4_K, Q5_K: the header's scale and offset, times an integer for every 32 columns. Widening those from six bits to
// eight costs under 3% of the size, and saves a tenth of the decoding.
struct NestedScalesAndOffsets {
  static constexpr int kBytes = 8, kHeaderBytes = 8;
  static constexpr bool kHasOffset = true;
  uint2 bases;
  uint2 multiples;

  SLUICE_DEVICE static NestedScalesAndOffsets read(const std::byte* header, const std::byte* own) {
    return {load<uint2>(header), load<uint2>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* own, auto blocks, int slab) {
    const auto &top = blocks(0, 0), &bottom = blocks(0, 1);
    const auto multiples = [&](int g) -> uint32_t {
      return top.group_scale(g) | bottom.group_scale(g) << 8 | top.group_min(g) << 16 | bottom.group_min(g) << 24;
    };
    store(own, uint2{multiples(2 * slab), multiples(2 * slab + 1)});
    if (slab != 0) return;
    store(header, uint2{both_d(blocks), (top.dmin | uint32_t{bottom.dmin} << 16) ^ 0x80008000});
  }
  SLUICE_DEVICE Factor scale(int step) const { return {bits_as<half2>(bases.x), byte_pair(word(step), 0, 0)}; }
  SLUICE_DEVICE Factor offset(int step) const { return {bits_as<half2>(bases.y), byte_pair(word(step), 1, 0)}; }
  SLUICE_DEVICE uint32_t word(int step) const { return step < 2 ? multiples.x : multiples.y; }
};

// Q2_K: the header's scale and offset, times a nibble for every 16 columns.
struct NibbleScalesAndOffsets {
  using Fields = GroupFields<4, 16>;
  static constexpr int kBytes = 8, kHeaderBytes = 8;
  static constexpr bool kHasOffset = true;
  uint2 bases;
  uint2 multiples;

  SLUICE_DEVICE static NibbleScalesAndOffsets read(const std::byte* header, const std::byte* own) {
    return {load<uint2>(header), load<uint2>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* own, auto blocks, int slab) {
    Fields::write(own, blocks, slab, [](const auto& block, int g) { return block.group_scale(g); });
    Fields::write(own + 4, blocks, slab, [](const auto& block, int g) { return block.group_min(g); });
    if (slab != 0) return;
    store(header, uint2{both_d(blocks), (blocks(0, 0).dmin | uint32_t{blocks(0, 1).dmin} << 16) ^ 0x80008000});
  }
  SLUICE_DEVICE Factor scale(int step) const { return {bits_as<half2>(bases.x), Fields{multiples.x}.numbers(step, 0)}; }
  SLUICE_DEVICE Factor offset(int step) const {
    return {bits_as<half2>(bases.y), Fields{multiples.y}.numbers(step, 0)};
  }
};

// The header's scale, times an integer for every kGroup columns: any in a signed byte, or an odd one in a nibble.
template <int kBits, int kGroup>
struct NestedScales {
  using Fields = GroupFields<kBits, kGroup>;
  static constexpr int kBytes = Fields::kBytes, kHeaderBytes = 4;
  static constexpr bool kHasOffset = false;
  uint32_t base;
  Fields multiples;

  SLUICE_DEVICE static NestedScales read(const std::byte* header, const std::byte* own) {
    return {load<uint32_t>(header), Fields::read(own)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* own, auto blocks, int slab) {
    Fields::write(own, blocks, slab, [](const auto& block, int g) {
      return kBits == 8 ? block.group_scale(g) + 128 : block.group_scale(g) / 2;
    });
    if (slab == 0) store(header, both_d(blocks));
  }
  SLUICE_DEVICE Factor scale(int step) const {
    return {bits_as<half2>(base), kBits == 8 ? multiples.numbers(step, 128) : odd_numbers(multiples.pair(step, 0x64))};
  }
};

// IQ1_S: an odd multiple in three bits of a nibble. The fourth is the sign of an offset, an eighth of the scale.
struct ShiftingScales {
  using Fields = GroupFields<4, 32>;
  static constexpr int kBytes = Fields::kBytes, kHeaderBytes = 4;
  static constexpr bool kHasOffset = true;
  uint32_t base;
  Fields fields;

  SLUICE_DEVICE static ShiftingScales read(const std::byte* header, const std::byte* own) {
    return {load<uint32_t>(header), Fields::read(own)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* own, auto blocks, int slab) {
    Fields::write(own, blocks, slab,
                  [](const auto& block, int g) { return block.group_scale(g) / 2 + (block.lowered(4 * g) ? 8 : 0); });
    if (slab == 0) store(header, both_d(blocks));
  }
  SLUICE_DEVICE Factor scale(int step) const {
    return {bits_as<half2>(base), odd_numbers(fields.pair(step, 0x64) & ~0x00080008U)};
  }
  SLUICE_DEVICE Factor offset(int step) const {
    const uint32_t shift = mask_into(fields.pair(step, 0) << 12, 0x80008000, kShifts);
    return {bits_as<half2>(base), __hmul2(scale(step).multiple, bits_as<half2>(shift))};
  }
};

// TQ1_0, TQ2_0: the header's scale alone.
struct SpanScales {
  static constexpr int kBytes = 0, kHeaderBytes = 4;
  static constexpr bool kHasOffset = false;
  uint32_t base;

  SLUICE_DEVICE static SpanScales read(const std::byte* header, const std::byte* /*own*/) {
    return {load<uint32_t>(header)};
  }
  SLUICE_DEVICE static void write(std::byte* header, std::byte* /*own*/, auto blocks, int slab) {
    if (slab == 0) store(header, both_d(blocks));
  }
  SLUICE_DEVICE PlainFactor scale(int /*step*/) const { return {bits_as<half2>(base)}; }
};

// MXFP4, NVFP4: an 8-bit float for every group.
template <class Block>
struct Float8Scales {
  using Fields = GroupFields<8, Block::kGroup>;
  static constexpr int kBytes = Fields::kBytes, kHeaderBytes = 0;
  static constexpr bool kHasOffset = false;
  Fields fields;

  SLUICE_DEVICE static Float8Scales read(const std::byte* /*header*/, const std::byte* own) {
    return {Fields::read(own)};
  }
  SLUICE_DEVICE static void write(std::byte* /*header*/, std::byte* own, auto blocks, int slab) {
    Fields::write(own, blocks, slab, [](const Block& block, int g) { return block.scale_byte(g); });
  }
  SLUICE_DEVICE auto scale(int step) const {
    const uint32_t bytes = fields.pair(step, 0);
    if constexpr (std::is_same_v<Block, blocks::MXFP4>) {
      return ExponentFactor{bytes & 0xffff, bytes >> 16};
    } else {
      return Factor{bits_as<half2>(bytes << Block::kF16Shift), __float2half2_rn(Block::kF16Factor)};
    }
  }
};

}  // namespace sluice::cuda
