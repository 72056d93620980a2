#pragma once

// How matrices lie in memory for the kernels. A panel is 16 rows of a weight matrix, interleaved so that a vector's
// lanes are rows: each lane adds up one output by itself, in column order, whatever else is computed beside it.
// A panel is a sequence of tiles, each the same block of all 16 rows, and takes at most a tenth more room than they
// did.

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "checkpoint/codebook_blocks.h"
#include "checkpoint/format.h"
#include "checkpoint/level_blocks.h"

namespace sluice::cpu {

constexpr int kPanelRows = 16;
constexpr int kSpan = 32;         // columns that share an activation scale
constexpr int kQuad = 4;          // columns whose codes share a 32-bit lane
constexpr int kCentre = 32;       // the 6-bit code that stands for 0
constexpr int kByteCentre = 128;  // and the 8-bit one

template <class T>
using Lanes = std::array<T, kPanelRows>;

// One token's activations over a span, rounded to 8 bits. It fills a cache line.
struct alignas(64) QuantizedSpan {
  std::array<int8_t, kSpan> values;
  float scale;
  float sum;  // of scale * values, which is what a weight group's offset multiplies
  std::array<float, 2> half_sums;
  // Where the integer sums of the span and of its halves start, to take off a zero point: at -kByteCentre times the
  // sum of the values. A set with 16-bit partial sums has other half_starts; see centred_product.h.
  int32_t start;
  std::array<int32_t, 2> half_starts;
};

// One column of an unquantized panel.
template <Format kStored>
struct FloatTile {
  using Block = std::conditional_t<kStored == Format::F32, float,
                                   std::conditional_t<kStored == Format::F8_E4M3, int8_t, uint16_t>>;
  static constexpr Format kFormat = kStored;
  static constexpr int kColumns = 1;
  Lanes<Block> values;

  void set(int row, Block value) { values[row] = value; }
};

// The same for the codes of a Q8_0 cache, whose scales are applied outside the product.
struct ByteTile {
  Lanes<int8_t> values;
};

// The kinds of scales that a block may have.

struct OneScale {
  Lanes<uint16_t> d;

  void set(int row, const auto& block) { d[row] = block.d; }
};

struct ScaleAndOffset {
  Lanes<uint16_t> d, m;

  void set(int row, const auto& block) {
    d[row] = block.d;
    m[row] = block.m;
  }
};

struct GroupScalesAndMins {
  static constexpr int kGroups = 8;
  Lanes<uint16_t> d, dmin;
  std::array<Lanes<uint8_t>, kGroups> scales;  // with the low two bits of the minimum on top
  Lanes<uint32_t> mins;                        // the other four bits of each

  void set(int row, const blocks::ScalesAndMins& block) {
    d[row] = block.d;
    dmin[row] = block.dmin;
    uint32_t high = 0;
    for (int group = 0; group < kGroups; ++group) {
      scales[group][row] = static_cast<uint8_t>(block.group_scale(group) | block.group_min(group) << 6);
      high |= static_cast<uint32_t>(block.group_min(group) >> 2) << 4 * group;
    }
    mins[row] = high;
  }
};

struct NibbleScalesAndMins {
  static constexpr int kGroups = 16;
  Lanes<uint16_t> d, dmin;
  std::array<Lanes<uint8_t>, kGroups> scales;  // with the minimum on top

  void set(int row, const blocks::Q2_K& block) {
    d[row] = block.d;
    dmin[row] = block.dmin;
    for (int group = 0; group < kGroups; ++group) scales[group][row] = block.scales[group];
  }
};

template <int kGroups>
struct SignedGroupScales {
  Lanes<uint16_t> d;
  std::array<Lanes<int8_t>, kGroups> scales;

  void set(int row, const auto& block) {
    d[row] = block.d;
    for (int group = 0; group < kGroups; ++group) scales[group][row] = static_cast<int8_t>(block.group_scale(group));
  }
};

// The scales of a block with a codebook, halved and rounded down to fit a nibble.
template <class Block>
struct OddGroupScales {
  static constexpr int kGroups = Block::kWeights / Block::kGroup;
  Lanes<uint16_t> d;
  std::array<Lanes<uint32_t>, kGroups / 8> halves;

  void set(int row, const Block& block) {
    d[row] = blocks::d_bits(block);
    std::array<uint32_t, kGroups / 8> words{};
    for (int group = 0; group < kGroups; ++group) {
      words[group / 8] |= static_cast<uint32_t>(block.group_scale(group) / 2) << group % 8 * 4;
    }
    for (size_t word = 0; word < words.size(); ++word) halves[word][row] = words[word];
  }
};

template <class Block>
struct Float8Scales {
  static constexpr int kGroups = Block::kWeights / Block::kGroup;
  std::array<Lanes<int8_t>, kGroups> bytes;

  void set(int row, const Block& block) {
    for (int group = 0; group < kGroups; ++group) bytes[group][row] = static_cast<int8_t>(block.scale_byte(group));
  }
};

constexpr uint32_t kEachByte = 0x01010101;

// The codes of a span, as eight quads of a byte a column. The bytes at one place in all the words are a string of bits,
// which has that column of each quad in turn. 8-bit codes are signed.
template <int kBits>
struct SpanCodes {
  std::array<Lanes<uint32_t>, kBits> words;

  // A quad's lowest `bits` lie in one word, from `shift` on in each byte. Any others begin the next word's bytes.
  struct Place {
    int word;
    int shift;
    int bits;
  };
  static constexpr Place place(int quad) {
    return {quad * kBits / 8, quad * kBits % 8, std::min(kBits, 8 - quad * kBits % 8)};
  }
  static constexpr uint32_t low_bits(int bits) { return ((1U << bits) - 1) * kEachByte; }

  void set(int row, const uint8_t* codes) {
    std::array<uint32_t, kBits> packed{};
    for (int quad = 0; quad < kSpan / kQuad; ++quad, codes += kQuad) {
      uint32_t bytes = 0;
      std::memcpy(&bytes, codes, sizeof bytes);
      if (kBits == 8) bytes ^= 0x80 * kEachByte;
      const auto [word, shift, bits] = place(quad);
      packed[word] |= (bytes & low_bits(bits)) << shift;
      if (bits < kBits) packed[word + 1] |= bytes >> bits & low_bits(kBits - bits);
    }
    for (int word = 0; word < kBits; ++word) words[word][row] = packed[word];
  }
};

// Unrolled, the accessor's indices are constants and the loop becomes a few vector instructions.
template <class Block>
std::array<uint8_t, Block::kWeights> codes_of(const Block& block) {
  std::array<uint8_t, Block::kWeights> codes;
#pragma GCC unroll 256
  for (int column = 0; column < Block::kWeights; ++column) codes[column] = static_cast<uint8_t>(block.code(column));
  return codes;
}

// Every quantized tile reaches the product as codes of kBits, in which kZero stands for 0.
template <class StoredBlock, class Scales>
struct QuantizedTile {
  using Block = StoredBlock;
  static constexpr int kColumns = Block::kWeights, kBits = Block::kBits, kZero = Block::kZero;
  Scales scales;
  std::array<SpanCodes<Block::kBits>, kColumns / kSpan> spans;

  void set(int row, const Block& block) {
    const auto codes = codes_of(block);
    for (int span = 0; span < kColumns / kSpan; ++span) spans[span].set(row, &codes[span * kSpan]);
    scales.set(row, block);
  }
};

// Keeps the block's nibbles, which the kernel replaces with their levels.
template <class Block, class Scales>
struct LevelTile : QuantizedTile<Block, Scales> {
  static constexpr int kBits = std::bit_width<unsigned>(-std::ranges::min(Block::kLevels)) + 1;
  static constexpr int kZero = 1 << (kBits - 1);
};

// TQ1_0: quad q of the tile is digit q % 5 of the bytes of word q / 5.
struct TritTile {
  using Block = blocks::TQ1_0;
  static constexpr int kColumns = Block::kWeights, kBits = Block::kBits, kZero = Block::kZero, kWords = 13;
  OneScale scales;
  std::array<Lanes<uint32_t>, kWords> words;

  void set(int row, const Block& block) {
    const auto codes = codes_of(block);
    for (int word = 0; word < kWords; ++word) {
      words[word][row] = 0;
      for (int byte = 0; byte < kQuad; ++byte) {
        uint32_t number = 0;
        for (int quad = 5 * word; quad < 5 * word + 5; ++quad) {
          number = 3 * number + (quad < kColumns / kQuad ? codes[quad * kQuad + byte] : 0);
        }
        words[word][row] |= blocks::trits_as_byte(number) << 8 * byte;
      }
    }
    scales.set(row, block);
  }
};

// Q1_0: bit q of a span's bytes is quad q.
struct SignTile {
  using Block = blocks::Q1_0;
  static constexpr int kColumns = Block::kWeights, kBits = Block::kBits, kZero = Block::kZero;
  OneScale scales;
  std::array<Lanes<uint32_t>, kColumns / kSpan> spans;

  void set(int row, const Block& block) {
    const auto quads = std::bit_cast<std::array<uint32_t, kColumns / kQuad>>(codes_of(block));
    for (auto& span : spans) span[row] = 0;
    for (int quad = 0; quad < kColumns / kQuad; ++quad) spans[quad / 8][row] |= quads[quad] >> 1 << quad % 8;
    scales.set(row, block);
  }
};

// The low byte of each entry's index; a plane for each further bit; and the signs. Those are a word for each span, in
// which byte i has column i of every quad. The IQ1 formats have instead a plane of the lowered entries.
template <class StoredBlock>
struct CodebookTile {
  using Block = StoredBlock;
  static constexpr bool kSigned = Block::kSigns != blocks::Signs::None;
  static constexpr int kColumns = Block::kWeights, kEntries = kColumns / Block::kWidth;
  static constexpr int kHighBits = Block::kIndexBits - 8, kPlaneWords = kEntries / 32;
  // A step of the codes, in the codebook's levels.
  static constexpr float kStep = !kSigned ? blocks::kIq1Shift : std::is_same_v<Block, blocks::IQ3_XXS> ? 2 : 1;
  static constexpr int kBits = std::bit_width(static_cast<unsigned>(Block::Codebook::kLevels.back() / kStep)) + 1;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr int kSignsAt = kHighBits * kPlaneWords;
  static constexpr int kWords = kSignsAt + (kSigned ? kColumns / kSpan : kPlaneWords);
  OddGroupScales<Block> scales;
  std::array<Lanes<uint32_t>, kWords> words;
  std::array<Lanes<uint8_t>, kEntries> low;

  static constexpr int high_word(int bit, unsigned entry) { return bit * kPlaneWords + entry / 32; }

  void set(int row, const Block& block) {
    std::array<uint32_t, kWords> packed{};
#pragma GCC unroll 64
    for (int e = 0; e < kEntries; ++e) {
      const uint32_t entry = block.entry(e);
      low[e][row] = static_cast<uint8_t>(entry);
      for (int bit = 0; bit < kHighBits; ++bit) packed[high_word(bit, e)] |= (entry >> (8 + bit) & 1) << e % 32;
      if constexpr (!kSigned) packed[kSignsAt] |= uint32_t{block.lowered(e)} << e;
    }
    if constexpr (kSigned) {
      for (int quad = 0; quad < kColumns / kQuad; ++quad) {
        const uint32_t four = block.signs(quad / 2) >> quad % 2 * 4 & 15;
        packed[kSignsAt + quad / 8] |= (four * 0x00204081 & kEachByte) << quad % 8;
      }
    }
    for (int word = 0; word < kWords; ++word) words[word][row] = packed[word];
    scales.set(row, block);
  }
};

// Returns visit(std::type_identity<Tile>) for the format's tile. A new format is a line here.
template <class Visitor>
constexpr auto visit_tile(Format format, const Visitor& visit) {
  using std::type_identity;
  switch (format) {
    case Format::F32: break;
    case Format::F16: return visit(type_identity<FloatTile<Format::F16>>{});
    case Format::BF16: return visit(type_identity<FloatTile<Format::BF16>>{});
    case Format::Q4_0: return visit(type_identity<QuantizedTile<blocks::Q4_0, OneScale>>{});
    case Format::Q4_1: return visit(type_identity<QuantizedTile<blocks::Q4_1, ScaleAndOffset>>{});
    case Format::Q5_0: return visit(type_identity<QuantizedTile<blocks::Q5_0, OneScale>>{});
    case Format::Q5_1: return visit(type_identity<QuantizedTile<blocks::Q5_1, ScaleAndOffset>>{});
    case Format::Q8_0: return visit(type_identity<QuantizedTile<blocks::Q8_0, OneScale>>{});
    case Format::Q4_K: return visit(type_identity<QuantizedTile<blocks::Q4_K, GroupScalesAndMins>>{});
    case Format::Q5_K: return visit(type_identity<QuantizedTile<blocks::Q5_K, GroupScalesAndMins>>{});
    case Format::Q6_K: return visit(type_identity<QuantizedTile<blocks::Q6_K, SignedGroupScales<16>>>{});
    case Format::Q2_K: return visit(type_identity<QuantizedTile<blocks::Q2_K, NibbleScalesAndMins>>{});
    case Format::Q3_K: return visit(type_identity<QuantizedTile<blocks::Q3_K, SignedGroupScales<16>>>{});
    case Format::IQ1_S: return visit(type_identity<CodebookTile<blocks::IQ1_S>>{});
    case Format::IQ1_M: return visit(type_identity<CodebookTile<blocks::IQ1_M>>{});
    case Format::IQ2_XXS: return visit(type_identity<CodebookTile<blocks::IQ2_XXS>>{});
    case Format::IQ2_XS: return visit(type_identity<CodebookTile<blocks::IQ2_XS>>{});
    case Format::IQ2_S: return visit(type_identity<CodebookTile<blocks::IQ2_S>>{});
    case Format::IQ3_XXS: return visit(type_identity<CodebookTile<blocks::IQ3_XXS>>{});
    case Format::IQ3_S: return visit(type_identity<CodebookTile<blocks::IQ3_S>>{});
    case Format::IQ4_NL: return visit(type_identity<LevelTile<blocks::IQ4_NL, OneScale>>{});
    case Format::IQ4_XS: return visit(type_identity<LevelTile<blocks::IQ4_XS, SignedGroupScales<8>>>{});
    case Format::MXFP4: return visit(type_identity<LevelTile<blocks::MXFP4, Float8Scales<blocks::MXFP4>>>{});
    case Format::NVFP4: return visit(type_identity<LevelTile<blocks::NVFP4, Float8Scales<blocks::NVFP4>>>{});
    case Format::TQ1_0: return visit(type_identity<TritTile>{});
    case Format::TQ2_0: return visit(type_identity<QuantizedTile<blocks::TQ2_0, OneScale>>{});
    case Format::Q1_0: return visit(type_identity<SignTile>{});
    case Format::Q2_0: return visit(type_identity<QuantizedTile<blocks::Q2_0, OneScale>>{});
    case Format::F8_E4M3: return visit(type_identity<FloatTile<Format::F8_E4M3>>{});
  }
  return visit(type_identity<FloatTile<Format::F32>>{});
}

}  // namespace sluice::cpu
