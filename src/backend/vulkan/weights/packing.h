#pragma once

// How matrices lie on the device, for shaders/weights.glsl to read. Codes and scales are kept exactly.
//
// A row is cut into units of 32 weights, the last padded with zeros. A unit is some quads of 16 bytes, some words, and
// perhaps a short of 16 bits; a group of units may share one more word. Eight rows make a tile, which has all its
// quads, then its words, its shorts and its groups' words. Each of those goes unit by unit, with the eight rows
// innermost, so neighbouring threads load neighbouring bytes.

#include <array>
#include <vector>

#include "checkpoint/weight.h"

namespace sluice::vulkan {

constexpr int kTileRows = 8;
constexpr int kUnitColumns = 32;

struct Packing {
  enum class Codes { F32, F16, BF16, Even, Levels, BookOf4, BookOf8, TernaryBook, F8 };
  enum class Scales {
    None,
    PerGroup,    // the group's word is an F16 scale and an F16 offset
    Half,        // the short is the scale
    BrainFloat,  // likewise
    // In the rest the short, or a word's top, has small factors of the group's scale and minimum.
    TwoSigned,
    ScaleAndMin,
    TwoScalesAndMins,
    TwoFp8,
    OddInShort,
    OddInWord,
  };

  Codes codes = Codes::F32;
  int bits = 0;  // of a code, of which a lone one is the second; for a codebook, of the fraction in its levels
  int zero = 0;
  Scales scales = Scales::None;
  int quads = 0;
  int words = 0;
  int shorts = 0;
  int group = 0;        // weights that share a word; 0: there is none
  int table_words = 0;  // of levels or of a codebook

  int64_t tile_bytes(int64_t columns) const;
};

Packing packing_of(Format format);
// A smaller packing for Q4_0 rows in which every 128 weights have one scale, as those of W4A16 checkpoints do.
bool has_groups_of_128(const Weight& weight);
Packing packing_for_groups_of_128();
std::vector<uint32_t> table_of(Format format);

// Null rows become zeros.
void pack_tile(Format format, const Packing& packing, const std::array<const std::byte*, kTileRows>& rows,
               int64_t columns, std::byte* tile);

}  // namespace sluice::vulkan
