#pragma once

// decode_quad gives the codes of four columns of a span, for a vector of rows: a byte a column, and a word a row.

#include "backend/cpu/simd/vector.h"

namespace sluice::cpu::simd {

template <class S, class Block, class Scales>
[[gnu::always_inline]] inline typename S::Words decode_quad(const QuantizedTile<Block, Scales>& tile, unsigned span,
                                                            int quad, int lane) {
  using Words = typename S::Words;
  using Codes = SpanCodes<Block::kBits>;
  const Codes& codes = tile.spans[span];
  if constexpr (Block::kBits == 8) {
    return load<Words>(&codes.words[quad][lane]) ^ (S::kSignedBytes ? 0 : 0x80 * kEachByte);
  } else {
    Words bytes = load<Words>(&codes.words[Codes::low_word(quad)][lane]) >> Codes::low_shift(quad) & Codes::kLowMask;
    if constexpr (Codes::kHighBits > 0) {
      const auto high = load<Words>(&codes.words[Codes::high_word(quad)][lane]);
      const int shift = Codes::high_shift(quad) - Codes::kLowBits;
      bytes |= (shift < 0 ? high << -shift : high >> shift) & Codes::kHighMask << Codes::kLowBits;
    }
    return bytes;
  }
}

template <class Block, int kZero>
inline constexpr auto kLevelCodes = [] {
  std::array<int8_t, 16> codes{};
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = static_cast<int8_t>(Block::kLevels[i] + kZero);
  return codes;
}();

template <class S, class Block, class Scales>
[[gnu::always_inline]] inline typename S::Words decode_quad(const LevelTile<Block, Scales>& tile, unsigned span,
                                                            int quad, int lane) {
  using Tile = LevelTile<Block, Scales>;
  constexpr int kZero = Tile::kBits == 8 && S::kSignedBytes ? 0 : Tile::kZero;
  const QuantizedTile<Block, Scales>& nibbles = tile;
  return S::pick_bytes(kLevelCodes<Block, kZero>.data(), decode_quad<S>(nibbles, span, quad, lane));
}

template <class S>
[[gnu::always_inline]] inline typename S::Words decode_quad(const TritTile& tile, unsigned span, int quad, int lane) {
  constexpr uint32_t kEvenBytes = 0x00ff00ff;
  const unsigned index = span * (kSpan / kQuad) + quad;
  const auto bytes = load<typename S::Words>(&tile.words[index / 5][lane]);
  const uint32_t power = blocks::power_of_three(static_cast<int>(index % 5));
  const auto even = ((bytes & kEvenBytes) * power & kEvenBytes) * 3;
  const auto odd = ((bytes >> 8 & kEvenBytes) * power & kEvenBytes) * 3;
  return (even >> 8 & kEvenBytes) | (odd & ~kEvenBytes);
}

template <class S>
[[gnu::always_inline]] inline typename S::Words decode_quad(const SignTile& tile, unsigned span, int quad, int lane) {
  return (load<typename S::Words>(&tile.spans[span][lane]) >> quad & kEachByte) << 1;
}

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

// Quad `part` of entry `within` of those from `first` on.
template <class S, class Block>
[[gnu::always_inline]] inline typename S::Words look_up(const CodebookTile<Block>& tile, unsigned first, int within,
                                                        int part, int lane) {
  using Words = typename S::Words;
  using Tile = CodebookTile<Block>;
  constexpr unsigned kEntryQuads = Block::kWidth / kQuad;
  const uint32_t* table = kCodebookQuads<Block>.data() + part;
  const uint32_t* low = &tile.words[first / 4 + within / 4][lane];
  if constexpr (Tile::kHighBits == 0 && !S::kGathersAtOnce) {
    const uint8_t* bytes = reinterpret_cast<const uint8_t*>(low) + within % 4;
    return load_lanes<S>([&](size_t row) { return table + size_t{bytes[row * sizeof *low]} * kEntryQuads; });
  } else {
    Words entry = load<Words>(low) >> within % 4 * 8 & 255;
#pragma GCC unroll 3
    for (int bit = 0; bit < Tile::kHighBits; ++bit) {
      const Words plane = load<Words>(&tile.words[Tile::high_word(bit, first)][lane]) >> first % 32;
      entry |= plane << (8 + bit - within) & 256U << bit;
    }
    return S::gather(table, entry * kEntryQuads);
  }
}

template <class S, class Block>
[[gnu::always_inline]] inline typename S::Words decode_quad(const CodebookTile<Block>& tile, unsigned span, int quad,
                                                            int lane) {
  using Words = typename S::Words;
  using Bytes = typename S::Bytes;
  using Tile = CodebookTile<Block>;
  constexpr int kEntryQuads = Block::kWidth / kQuad;
  const unsigned first = span * (kSpan / Block::kWidth);
  const int within = quad / kEntryQuads;
  const Words codes = look_up<S>(tile, first, within, quad % kEntryQuads, lane);

  if constexpr (Tile::kSigned) {
    const auto bit = static_cast<int8_t>(1 << quad);
    const Bytes negative = (load<Bytes>(&tile.words[Tile::kSignsAt + span][lane]) & bit) == bit;
    return reinterpret_cast<Words>(negative ? reinterpret_cast<Bytes>(2 * Tile::kZero * kEachByte - codes)
                                            : reinterpret_cast<Bytes>(codes));
  } else {
    const Words plane = load<Words>(&tile.words[Tile::kSignsAt][lane]) >> first;
    return (plane & 1U << within) != 0 ? codes - kEachByte : codes + kEachByte;
  }
}

}  // namespace sluice::cpu::simd
