#include "backend/vulkan/weights/packing.h"

#include <algorithm>
#include <cstring>

#include "base/arithmetic.h"
#include "checkpoint/codebook_blocks.h"
#include "checkpoint/level_blocks.h"

namespace sluice::vulkan {
namespace {

using Codes = Packing::Codes;
using Scales = Packing::Scales;

struct Unit {
  std::array<uint32_t, 8> words{};  // those of the quads first
  uint32_t further = 0;
  uint32_t group = 0;
};

template <class Block>
concept HasMins = requires(Block block) {
  block.dmin;
};
template <class Block>
concept HasOffset = requires(Block block) {
  block.m;
};

template <class Block>
constexpr int kStoredBits = std::is_same_v<Block, blocks::Q1_0> ? 1 : Block::kBits;

template <class Block>
constexpr Packing book_packing() {
  Packing packing{.codes = Block::kWidth == 4 ? Codes::BookOf4 : Codes::BookOf8,
                  .bits = std::countr_zero(static_cast<unsigned>(1 / Block::kUnit)),
                  .words = 8 / Block::kWidth + 1,
                  .group = Block::kWeights,
                  .table_words = static_cast<int>(Block::Codebook::kEntries.size())};
  packing.further_bits = Block::kSigns == blocks::Signs::Free ? 16 : Block::kIndexBits > 8 ? 8 : 0;
  if (Block::kSigns == blocks::Signs::None) {
    packing.codes = Codes::TernaryBook;
    packing.bits = 3;
    packing.words = 1;
    packing.further_bits = Block::kGroup == kUnitColumns ? 16 : 24;
  }
  packing.scales = packing.further_bits != 0 ? Scales::TwoOdd : Scales::OddInWord;
  return packing;
}

template <class Block>
constexpr Scales scales_of() {
  if (std::is_same_v<Block, blocks::MXFP4>) return Scales::PowerOfTwo;
  if (std::is_same_v<Block, blocks::NVFP4>) return Scales::TwoFp8;
  if (std::is_base_of_v<blocks::WholeScale, Block>) return Scales::OnePerGroup;
  if (HasOffset<Block>) return Scales::PerGroup;
  if (HasMins<Block>) return Block::kGroup == kUnitColumns ? Scales::ScaleAndMin : Scales::TwoScalesAndMins;
  if (Block::kWeights == kUnitColumns) return Scales::Half;
  return Block::kGroup == kUnitColumns ? Scales::OneSigned : Scales::TwoSigned;
}

constexpr int bits_of(Scales scales) {
  if (scales == Scales::PerGroup || scales == Scales::OnePerGroup) return 0;
  return scales == Scales::PowerOfTwo || scales == Scales::OneSigned ? 8 : 16;
}

template <class Block>
constexpr Packing block_packing() {
  if constexpr (blocks::HasCodebook<Block>) {
    return book_packing<Block>();
  } else if constexpr (std::is_same_v<Block, blocks::TQ1_0>) {
    return {.codes = Codes::Trits,
            .bits = Block::kBits,
            .zero = Block::kZero,
            .scales = Scales::OnePerGroup,
            .words = 1,
            .further_bits = 20,
            .group = Block::kWeights,
            .table_words = 243};
  } else {
    constexpr Scales kScales = scales_of<Block>();
    constexpr bool kAlone = kScales == Scales::Half || kScales == Scales::PowerOfTwo || kScales == Scales::TwoFp8;
    return {.codes = blocks::HasLevels<Block> ? Codes::Levels : Codes::Even,
            .bits = kStoredBits<Block>,
            .zero = Block::kZero,
            .scales = kScales,
            .quads = Block::kBits / 4,
            .words = kStoredBits<Block> % 4,
            .further_bits = bits_of(kScales),
            .group = kAlone ? 0 : Block::kWeights,
            .table_words = blocks::HasLevels<Block> ? 16 : 0};
  }
}

// `fours` has a code in each byte. kWidth bits of each, from `shift` up, go into kWidth words.
template <int kWidth>
uint32_t* put_bits(const std::array<uint32_t, 8>& fours, int shift, uint32_t* words) {
  constexpr int kEach = 8 / kWidth;
  for (int four = 0; four < 8; ++four)
    words[four / kEach] |= (fours[four] >> shift & 0x01010101U * ((1U << kWidth) - 1)) << four % kEach * kWidth;
  return words + kWidth;
}

// Two words of two-bit codes that are all below 3 become a word and 20 bits: in each a byte for every five codes, and
// the last code of each in the nibble.
void shrink_to_trits(Unit& unit) {
  uint64_t bytes = 0;
  for (int byte = 0; byte < 6; ++byte) {
    uint64_t number = 0;
    for (int place = 4; place >= 0; --place)
      number = 3 * number + (unit.words[byte / 3] >> (byte % 3 * 10 + 2 * place) & 3);
    bytes |= number << 8 * byte;
  }
  unit.further = static_cast<uint32_t>(bytes >> 32) | unit.words[0] >> 30 << 16 | unit.words[1] >> 30 << 18;
  unit.words[0] = static_cast<uint32_t>(bytes);
}

template <class Block>
void put_codes(const Block& block, int first, Unit& unit) {
  std::array<uint8_t, kUnitColumns> codes;
  // Unrolled, so that the accessors' index arithmetic folds.
#pragma GCC unroll 32
  for (int i = 0; i < kUnitColumns; ++i) codes[i] = static_cast<uint8_t>(block.code(first + i));
  const auto fours = std::bit_cast<std::array<uint32_t, 8>>(codes);
  uint32_t* words = unit.words.data();
  if constexpr ((Block::kBits & 8) != 0) words = put_bits<8>(fours, 0, words);
  if constexpr ((Block::kBits & 4) != 0) words = put_bits<4>(fours, 0, words);
  if constexpr ((kStoredBits<Block> & 2) != 0) words = put_bits<2>(fours, Block::kBits & 4, words);
  if constexpr ((Block::kBits & 1) != 0) put_bits<1>(fours, Block::kBits & 6, words);
  if constexpr (kStoredBits<Block> == 1) put_bits<1>(fours, 1, words);
  if constexpr (block_packing<Block>().codes == Codes::Trits) shrink_to_trits(unit);
}

template <class Block>
void put_scales(const Block& block, int low, int high, Unit& unit) {
  constexpr Scales kScales = scales_of<Block>();
  if constexpr (kScales == Scales::PowerOfTwo) {
    unit.further = block.scale_byte(low);
  } else if constexpr (kScales == Scales::TwoFp8) {
    unit.further = block.scale_byte(low) | block.scale_byte(high) << 8;
  } else if constexpr (kScales == Scales::OneSigned || kScales == Scales::TwoSigned) {
    unit.further = (block.group_scale(low) + 128) | (block.group_scale(high) + 128) << 8;
    unit.group = block.d;
  } else if constexpr (HasMins<Block>) {
    const auto nibbles = [&](int group) { return block.group_scale(group) | block.group_min(group) << 4; };
    unit.further = kScales == Scales::ScaleAndMin ? block.group_scale(low) | block.group_min(low) << 8
                                                  : nibbles(low) | nibbles(high) << 8;
    unit.group = block.d | uint32_t{block.dmin} << 16;
  } else {
    if constexpr (kScales == Scales::Half) unit.further = block.d;
    unit.group = block.d;
    if constexpr (HasOffset<Block>) unit.group |= uint32_t{block.m} << 16;
  }
}

// The entries' low bytes come first, and then a word of signs. What does not fit there is in the further bits, whose
// top has the scales.
template <class Block>
void put_entries(const Block& block, int first, int low, int high, Unit& unit) {
  constexpr Packing kPacking = book_packing<Block>();
  constexpr int kEntries = kUnitColumns / Block::kWidth;
  const uint32_t scales = block.group_scale(low) / 2 | block.group_scale(high) / 2 << 4;
  uint32_t& last = unit.words[kPacking.words - 1];
  unit.group = blocks::d_bits(block);
  for (int i = 0; i < kEntries; ++i) {
    const int index = first / Block::kWidth + i;
    const auto entry = static_cast<uint32_t>(block.entry(index));
    unit.words[i / 4] |= (entry & 255) << i % 4 * 8;
    if constexpr (Block::kSigns == blocks::Signs::Free) {
      unit.further |= entry >> 8 << i * (8 / kEntries) | scales << 8;
      if (i < 4) last |= block.signs(first / 8 + i) << 8 * i;
    } else if constexpr (Block::kSigns == blocks::Signs::Even) {
      unit.further = scales;
      if (i < 4) last |= (block.signs(first / 8 + i) & 127) << 7 * i;
      last |= (kPacking.further_bits == 0 ? scales : entry >> 8 << i) << 28;
    } else if constexpr (kPacking.further_bits == 16) {
      unit.further |= entry >> 8 << 3 * i | (scales & 7) << 12 | (block.lowered(index) ? 1 << 15 : 0);
    } else {
      unit.further |= (entry >> 8 | (block.lowered(index) ? 8 : 0)) << 4 * i | scales << 16;
    }
  }
}

int64_t groups_in(const Packing& packing, int64_t columns) {
  return packing.group == 0 ? 0 : ceil_div(columns, packing.group);
}

template <class Block>
void pack_row(const Packing& packing, const std::byte* row, int64_t units, int lane, std::byte* tile) {
  constexpr Packing kOwn = block_packing<Block>();
  constexpr int kBlockUnits = Block::kWeights / kUnitColumns;
  std::byte* words = tile + units * kTileRows * 16 * kOwn.quads;
  std::byte* shorts = words + units * kTileRows * 4 * kOwn.words;
  std::byte* groups = shorts + units * kTileRows * 2 * packing.shorts();
  std::byte* smalls = groups + groups_in(packing, units * kUnitColumns) * kTileRows * kOwn.group_bytes();
  const int group_shift = std::countr_zero(static_cast<unsigned>(packing.group / kUnitColumns));
  const auto put = [lane](std::byte* plane, int64_t index, const uint32_t& from, size_t bytes) {
    std::memcpy(plane + (index * kTileRows + lane) * bytes, &from, bytes);
  };
  for (int64_t index = 0; index < units; row += sizeof(Block)) {
    Block block;
    std::memcpy(&block, row, sizeof block);
    for (int within = 0; within < kBlockUnits; ++within, ++index) {
      const int first = within * kUnitColumns;
      const int low = first / Block::kGroup;
      const int high = (first + kUnitColumns - 1) / Block::kGroup;
      Unit unit;
      if constexpr (blocks::HasCodebook<Block>) {
        put_entries(block, first, low, high, unit);
      } else {
        put_codes(block, first, unit);
        put_scales(block, low, high, unit);
      }
      for (int i = 0; i < kOwn.quads; ++i) put(tile, index * kOwn.quads + i, unit.words[4 * i], 16);
      for (int i = 0; i < kOwn.words; ++i) put(words, index * kOwn.words + i, unit.words[4 * kOwn.quads + i], 4);
      if (packing.shorts() != 0) put(shorts, index, unit.further, 2);
      if (packing.group != 0) put(groups, index >> group_shift, unit.group, kOwn.group_bytes());
      const uint32_t small = unit.further >> 16 * kOwn.shorts();
      if constexpr (kOwn.small_bits() == 8) put(smalls, index, small, 1);
      if constexpr (kOwn.small_bits() == 4) {
        std::byte& pair = smalls[(index * kTileRows + lane) / 2];
        pair = lane % 2 == 0 ? static_cast<std::byte>(small) : pair | static_cast<std::byte>(small << 4);
      }
    }
  }
}

template <class Block>
std::vector<uint32_t> block_table() {
  std::vector<uint32_t> table(block_packing<Block>().table_words);
  for (int entry = 0; entry < std::ssize(table); ++entry) {
    if constexpr (blocks::HasLevels<Block>) {
      table[entry] = std::bit_cast<uint32_t>(static_cast<float>(Block::kLevels[entry]));
    } else if constexpr (block_packing<Block>().codes == Codes::Trits) {
      for (int place = 0; place < 5; ++place) table[entry] |= entry / blocks::power_of_three(place) % 3 << 2 * place;
    } else if constexpr (blocks::HasCodebook<Block>) {
      // Four levels fit a word. Of eight, it has the digits: the first four in the low halves of its bytes.
      for (int i = 0; i < Block::kWidth; ++i) {
        table[entry] |= Block::kWidth == 4
                            ? Block::level(entry, i) << 8 * i
                            : Block::digit(Block::Codebook::kEntries[entry], i) << (i % 4 * 8 + i / 4 * 4);
      }
    }
  }
  return table;
}

struct Packer {
  Packing packing;
  void (*pack_row)(const Packing&, const std::byte*, int64_t, int, std::byte*) = nullptr;  // null for floats
  std::vector<uint32_t> (*table)() = nullptr;
};

template <class Block>
constexpr Packer kPacker{block_packing<Block>(), pack_row<Block>, block_table<Block>};

Packer packer_of(Format format) {
  switch (format) {
    case Format::F32: break;
    case Format::F16: return {{.codes = Codes::F16, .quads = 4}};
    case Format::BF16: return {{.codes = Codes::BF16, .quads = 4}};
    case Format::Q4_0: return kPacker<blocks::Q4_0>;
    case Format::Q4_1: return kPacker<blocks::Q4_1>;
    case Format::Q5_0: return kPacker<blocks::Q5_0>;
    case Format::Q5_1: return kPacker<blocks::Q5_1>;
    case Format::Q8_0: return kPacker<blocks::Q8_0>;
    case Format::Q4_K: return kPacker<blocks::Q4_K>;
    case Format::Q5_K: return kPacker<blocks::Q5_K>;
    case Format::Q6_K: return kPacker<blocks::Q6_K>;
    case Format::Q2_K: return kPacker<blocks::Q2_K>;
    case Format::Q3_K: return kPacker<blocks::Q3_K>;
    case Format::IQ1_S: return kPacker<blocks::IQ1_S>;
    case Format::IQ1_M: return kPacker<blocks::IQ1_M>;
    case Format::IQ2_XXS: return kPacker<blocks::IQ2_XXS>;
    case Format::IQ2_XS: return kPacker<blocks::IQ2_XS>;
    case Format::IQ2_S: return kPacker<blocks::IQ2_S>;
    case Format::IQ3_XXS: return kPacker<blocks::IQ3_XXS>;
    case Format::IQ3_S: return kPacker<blocks::IQ3_S>;
    case Format::IQ4_NL: return kPacker<blocks::IQ4_NL>;
    case Format::IQ4_XS: return kPacker<blocks::IQ4_XS>;
    case Format::MXFP4: return kPacker<blocks::MXFP4>;
    case Format::NVFP4: return kPacker<blocks::NVFP4>;
    case Format::TQ1_0: return kPacker<blocks::TQ1_0>;
    case Format::TQ2_0: return kPacker<blocks::TQ2_0>;
    case Format::Q1_0: return kPacker<blocks::Q1_0>;
    case Format::Q2_0: return kPacker<blocks::Q2_0>;
    case Format::F8_E4M3: return {{.codes = Codes::F8, .quads = 2}};
  }
  return {{.codes = Codes::F32, .quads = 8}};
}

}  // namespace

int64_t Packing::tile_bytes(int64_t columns) const {
  const int64_t unit_bytes = kTileRows * (16 * quads + 4 * words) + further_bits;
  const int64_t groups_bytes = groups_in(*this, columns) * kTileRows * group_bytes();
  return round_up(ceil_div(columns, kUnitColumns) * unit_bytes + groups_bytes, 16);
}

Packing packing_of(Format format) { return packer_of(format).packing; }

bool has_groups_of_128(const Weight& weight) {
  constexpr int64_t kBlock = sizeof(blocks::Q4_0);
  if (weight.format != Format::Q4_0 || weight.columns % 128 != 0) return false;
  for (int64_t at = 0; at < weight.bytes(); at += kBlock) {
    if (std::memcmp(weight.data + at, weight.data + round_down(at, 4 * kBlock), sizeof(uint16_t)) != 0) return false;
  }
  return true;
}

Packing packing_for_groups_of_128() {
  Packing packing = packing_of(Format::Q4_0);
  packing.scales = Scales::OnePerGroup;
  packing.further_bits = 0;
  packing.group = 128;
  return packing;
}

std::vector<uint32_t> table_of(Format format) {
  const Packer packer = packer_of(format);
  return packer.table != nullptr ? packer.table() : std::vector<uint32_t>();
}

void pack_tile(Format format, const Packing& packing, const std::array<const std::byte*, kTileRows>& rows,
               int64_t columns, std::byte* tile) {
  const Packer packer = packer_of(format);
  if (rows.back() == nullptr || columns % kUnitColumns != 0) std::memset(tile, 0, packing.tile_bytes(columns));
  for (int lane = 0; lane < kTileRows && rows[lane] != nullptr; ++lane) {
    if (packer.pack_row != nullptr) {
      packer.pack_row(packing, rows[lane], columns / kUnitColumns, lane, tile);
      continue;
    }
    const int64_t bytes = stored_bytes(format, columns);
    const auto place = [&](int64_t done) { return tile + done * kTileRows + lane * 16; };
    int64_t done = 0;
    for (; done + 16 <= bytes; done += 16) std::memcpy(place(done), rows[lane] + done, 16);
    if (done < bytes) std::memcpy(place(done), rows[lane] + done, bytes - done);
  }
}

}  // namespace sluice::vulkan
