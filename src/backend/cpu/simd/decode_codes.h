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
  const auto [word, shift, bits] = Codes::place(quad);
  Words bytes = load<Words>(&codes.words[word][lane]) >> shift & Codes::low_bits(bits);
  if (bits < Block::kBits)
    bytes |= (load<Words>(&codes.words[word + 1][lane]) & Codes::low_bits(Block::kBits - bits)) << bits;
  return Block::kBits == 8 && !S::kSignedBytes ? bytes ^ 0x80 * kEachByte : bytes;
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

// The codes of one span of a tile.
template <class S, class Tile>
class CodeReader {
 public:
  CodeReader(const Tile& tile, unsigned span) : tile_(tile), span_(span) {}

  [[gnu::always_inline]] typename S::Words operator()(int quad, int lane) const {
    return decode_quad<S>(tile_, span_, quad, lane);
  }

 private:
  const Tile& tile_;
  unsigned span_;
};

}  // namespace sluice::cpu::simd
