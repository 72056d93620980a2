#pragma once

// The codes of the IQ1, IQ2 and IQ3 formats, which take a table lookup for every four or eight weights.

#include "backend/cpu/simd/decode_codes.h"

namespace sluice::cpu::simd {

// The codebook as quads of codes, before signs and shifts.
template <class Block>
alignas(64) inline constexpr auto kCodebookQuads = [] {
  using Tile = CodebookTile<Block>;
  std::array<uint32_t, (Block::kWidth / kQuad) << Block::kIndexBits> quads{};
  for (int at = 0; at < std::ssize(quads) * kQuad; ++at) {
    const auto level = static_cast<int>(Block::level(at / Block::kWidth, at % Block::kWidth) / Tile::kStep);
    quads[at / kQuad] |= static_cast<uint32_t>(Tile::kZero + level) << at % kQuad * 8;
  }
  return quads;
}();

template <class S, class Block>
class CodeReader<S, CodebookTile<Block>> {
 public:
  using Tile = CodebookTile<Block>;
  using Words = typename S::Words;

  [[gnu::always_inline]] CodeReader(const Tile& tile, unsigned span) : tile_(tile), span_(span) {
    if constexpr (Tile::kHighBits > 0) {
#pragma GCC unroll 32
      for (int at = 0; at < kEntries * kPanelRows; at += S::kLanes)
        store(indices(at / kPanelRows, at % kPanelRows), &wide_indices_[at / kPanelRows][at % kPanelRows]);
      // Or else the compiler takes each index out of its vector, which costs several loads' time.
      asm("" : "+m"(wide_indices_));
    }
  }

  [[gnu::always_inline]] Words operator()(int quad, int lane) const {
    using Bytes = typename S::Bytes;
    const int entry = quad / kEntryQuads;
    const Words codes = look_up(entry, quad % kEntryQuads, lane);
    if constexpr (Tile::kSigned) {
      const auto bit = static_cast<int8_t>(1 << quad);
      const Bytes negative = (load<Bytes>(&tile_.words[Tile::kSignsAt + span_][lane]) & bit) == bit;
      return reinterpret_cast<Words>(negative ? reinterpret_cast<Bytes>(2 * Tile::kZero * kEachByte - codes)
                                              : reinterpret_cast<Bytes>(codes));
    } else {
      const Words plane = load<Words>(&tile_.words[Tile::kSignsAt][lane]) >> first();
      return (plane & 1U << entry) != 0 ? codes - kEachByte : codes + kEachByte;
    }
  }

 private:
  static constexpr int kEntries = kSpan / Block::kWidth;
  static constexpr unsigned kEntryQuads = Block::kWidth / kQuad;

  size_t first() const { return span_ * kEntries; }

  [[gnu::always_inline]] Words indices(int entry, int lane) const {
    const auto* low = reinterpret_cast<const int8_t*>(&tile_.low[first() + entry][lane]);
    auto index = reinterpret_cast<Words>(S::widen(low) & 255);
#pragma GCC unroll 3
    for (int bit = 0; bit < Tile::kHighBits; ++bit) {
      const Words plane = load<Words>(&tile_.words[Tile::high_word(bit, first())][lane]) >> first() % 32;
      index |= plane << (8 + bit - entry) & 256U << bit;
    }
    return index;
  }

  // Loads limit a lookup, so neighbouring rows share the load of their indices.
  [[gnu::always_inline]] size_t index(int entry, int row) const {
    if constexpr (Tile::kHighBits > 0) {
      return static_cast<uint32_t>(load<uint64_t>(&wide_indices_[entry][row & ~1]) >> row % 2 * 32);
    } else {
      const uint8_t* low = tile_.low[first()].data() + entry * kPanelRows;
      return size_t{load<uint16_t>(low + (row & ~1))} >> row % 2 * 8 & 255;
    }
  }

  // Quad `part` of an entry of the span. Both quads of an entry come from one load, which the compiler makes once.
  [[gnu::always_inline]] Words look_up(int entry, int part, int lane) const {
    const uint32_t* table = kCodebookQuads<Block>.data();
    const auto address = [&](int row) { return table + index(entry, lane + row) * kEntryQuads; };
    if constexpr (kEntryQuads == 1) return S::load_lanes(address);
    return load_lane_pairs<S>(address)[part];
  }

  const Tile& tile_;
  size_t span_;
  alignas(64) std::array<Lanes<uint32_t>, kEntries> wide_indices_;
};

}  // namespace sluice::cpu::simd
