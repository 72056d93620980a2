#pragma once

// How matrices lie on the device, for shaders/weights.glsl to read. Codes and scales are kept exactly.
//
// A row is cut into units of 32 weights, the last padded with zeros. A unit is some quads of 16 bytes, some words, and
// up to 24 further bits: perhaps a short, and perhaps a byte or a nibble. A group of units may share an F16 scale, or
// two. Eight rows make a tile, which has all its quads, then its words, its shorts, its groups' scales, and its bytes
// or nibbles. Each of those goes unit by unit, with the eight rows innermost, so neighbouring threads load
// neighbouring bytes.

#include <array>
#include <vector>

#include "checkpoint/weight.h"

namespace sluice::vulkan {

constexpr int kTileRows = 8;
constexpr int kUnitColumns = 32;

struct Packing {
  enum class Codes { F32, F16, BF16, Even, Levels, BookOf4, BookOf8, TernaryBook, F8, Trits };
  enum class Scales {
    None,
    PerGroup,     // the group has a scale and an offset
    OnePerGroup,  // or a scale alone
    Half,         // the further bits are the scale
    PowerOfTwo,   // or its exponent
    TwoFp8,       // or those of the unit's halves
    // In the rest the further bits, or a word's top, have small factors of the group's scale and minimum.
    OneSigned,
    TwoSigned,
    ScaleAndMin,
    TwoScalesAndMins,
    TwoOdd,
    OddInWord,
  };

  Codes codes = Codes::F32;
  int bits = 0;  // of a code, of which a lone one is the second; for a codebook, of the fraction in its levels
  int zero = 0;
  Scales scales = Scales::None;
  int quads = 0;
  int words = 0;
  int further_bits = 0;
  int group = 0;        // weights that share a scale; 0: there is none
  int table_words = 0;  // of levels or of a codebook

  constexpr int shorts() const { return further_bits / 16; }
  constexpr int small_bits() const { return further_bits % 16; }
  constexpr int group_bytes() const {
    return scales == Scales::PerGroup || scales == Scales::ScaleAndMin || scales == Scales::TwoScalesAndMins ? 4 : 2;
  }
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
