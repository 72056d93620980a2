#pragma once

// Reads a quantized tile, a vector of rows at a time. Every format comes out as scale * code + offset.

#include "backend/cpu/simd/decode_codebook.h"

namespace sluice::cpu::simd {

template <class S>
struct Affine {
  typename S::Floats scale;
  typename S::Floats offset;
};

template <class S>
[[gnu::always_inline]] inline Affine<S> decode_scales(const OneScale& scales, int /*group*/, int lane) {
  return {S::load_f16(&scales.d[lane]), typename S::Floats{}};
}

template <class S>
[[gnu::always_inline]] inline Affine<S> decode_scales(const ScaleAndOffset& scales, int /*group*/, int lane) {
  return {S::load_f16(&scales.d[lane]), S::load_f16(&scales.m[lane])};
}

template <class S>
[[gnu::always_inline]] inline Affine<S> decode_scales(const GroupScalesAndMins& scales, int group, int lane) {
  using Words = typename S::Words;
  const auto low = reinterpret_cast<Words>(S::widen(reinterpret_cast<const int8_t*>(&scales.scales[group][lane])));
  const Words min = (low >> 6 & 3) | (load<Words>(&scales.mins[lane]) >> 4 * group & 15) << 2;
  return {S::load_f16(&scales.d[lane]) * to_floats<S>(low & 63), -S::load_f16(&scales.dmin[lane]) * to_floats<S>(min)};
}

template <class S>
[[gnu::always_inline]] inline Affine<S> decode_scales(const NibbleScalesAndMins& scales, int group, int lane) {
  const auto both = S::widen(reinterpret_cast<const int8_t*>(&scales.scales[group][lane]));
  return {S::load_f16(&scales.d[lane]) * to_floats<S>(both & 15),
          -S::load_f16(&scales.dmin[lane]) * to_floats<S>(both >> 4 & 15)};
}

template <class S, int kGroups>
[[gnu::always_inline]] inline Affine<S> decode_scales(const SignedGroupScales<kGroups>& scales, int group, int lane) {
  return {S::load_f16(&scales.d[lane]) * to_floats<S>(S::widen(&scales.scales[group][lane])), typename S::Floats{}};
}

template <class S, class Block>
[[gnu::always_inline]] inline Affine<S> decode_scales(const OddGroupScales<Block>& scales, unsigned group, int lane) {
  constexpr float kUnit = Block::kUnit * CodebookTile<Block>::kStep;
  const auto half = load<typename S::Words>(&scales.halves[group / 8][lane]) >> group % 8 * 4 & 15;
  const auto multiple = S::fma(to_floats<S>(half), splat<S>(2 * kUnit), splat<S>(kUnit));
  return {S::load_f16(&scales.d[lane]) * multiple, typename S::Floats{}};
}

template <class S, class Block>
[[gnu::always_inline]] inline Affine<S> decode_scales(const Float8Scales<Block>& scales, int group, int lane) {
  using Floats = typename S::Floats;
  const auto byte = S::widen(&scales.bytes[group][lane]) & 255;
  if constexpr (std::is_same_v<Block, blocks::MXFP4>) {
    return {reinterpret_cast<Floats>(byte < 2 ? (byte + 1) << 21 : (byte - 1) << 23), Floats{}};
  } else {
    return {byte < 8 ? to_floats<S>(byte) * 0x1p-10F : reinterpret_cast<Floats>((byte << 20) + (119 << 23)), Floats{}};
  }
}

// The same scales as two factors: the block's, and a whole number for each group.

template <class S, int kGroups>
[[gnu::always_inline]] inline typename S::Floats decode_block_scale(const SignedGroupScales<kGroups>& scales,
                                                                    int lane) {
  return S::load_f16(&scales.d[lane]);
}

template <class S, int kGroups>
[[gnu::always_inline]] inline typename S::Ints decode_sub_scale(const SignedGroupScales<kGroups>& scales, int group,
                                                                int lane) {
  return S::widen(&scales.scales[group][lane]);
}

template <class S, class Block>
[[gnu::always_inline]] inline typename S::Floats decode_block_scale(const OddGroupScales<Block>& scales, int lane) {
  return S::load_f16(&scales.d[lane]) * (Block::kUnit * CodebookTile<Block>::kStep);
}

template <class S, class Block>
[[gnu::always_inline]] inline typename S::Ints decode_sub_scale(const OddGroupScales<Block>& scales, unsigned group,
                                                                int lane) {
  return (load<typename S::Ints>(&scales.halves[group / 8][lane]) >> group % 8 * 4 & 15) * 2 + 1;
}

template <class S>
concept CentresCodes = requires {
  S::in_both_halves;
};

// Where a product takes off the code that stands for 0.
enum class Zero : uint8_t {
  InOffset,    // in F32, where a format's minimums are too
  InCodes,     // which are signed
  InTotals,    // which start at minus its share
  InPartials,  // likewise; see centred_product.h
};

template <class S, class Tile>
constexpr Zero zero_of() {
  if (Tile::kZero == 0) return Zero::InOffset;
  if (Tile::kBits == 8 && S::kSignedBytes) return Zero::InCodes;
  // This needs partial sums of 32 bits, and codes that may pass 127.
  if (S::partial_quads(8) == kSpan / kQuad && !S::kSignedBytes) return Zero::InTotals;
  return CentresCodes<S> && Tile::kZero == kCentre ? Zero::InPartials : Zero::InOffset;
}

// All that a product needs to know of a format.
struct CodeShape {
  int groups;  // in a span; a group's weights share their scales
  int partial_quads;
  Zero zero;

  constexpr int group_quads() const { return kSpan / kQuad / groups; }
  constexpr bool is_signed() const { return zero == Zero::InCodes; }
};

// The weights of one span of a panel, which are decoded as they are asked for.
template <class S, class Tile>
class PackedSpan {
 public:
  static constexpr int kGroups = kSpan / Tile::Block::kGroup;
  static constexpr CodeShape kShape{kGroups, std::min(S::partial_quads(Tile::kBits), kSpan / kQuad / kGroups),
                                    zero_of<S, Tile>()};
  static constexpr int kVectors = kPanelRows / S::kLanes, kZero = Tile::kZero;

  [[gnu::always_inline]] PackedSpan(const Tile& tile, int span) : tile_(tile), span_(span), reader_(tile, span) {}

  [[gnu::always_inline]] typename S::Words codes(int quad, int vector) const {
    return reader_(quad, vector * S::kLanes);
  }

  [[gnu::always_inline]] Affine<S> affine(int group, int vector) const {
    Affine<S> affine = decode_scales<S>(tile_.scales, span_ * kGroups + group, vector * S::kLanes);
    if constexpr (!kShape.is_signed() && Tile::kZero != 0) affine.offset = affine.scale * float{-Tile::kZero};
    return affine;
  }

  [[gnu::always_inline]] typename S::Floats block_scale(int vector) const {
    return decode_block_scale<S>(tile_.scales, vector * S::kLanes);
  }
  [[gnu::always_inline]] typename S::Ints sub_scale(int group, int vector) const {
    return S::in_both_halves(decode_sub_scale<S>(tile_.scales, span_ * kGroups + group, vector * S::kLanes));
  }

 private:
  const Tile& tile_;
  int span_;
  CodeReader<S, Tile> reader_;
};

// A span of kPanels panels that is decoded once, for many tokens. Formats of one shape get the same zero point.
template <class S, CodeShape kCodeShape, int kPanels>
class DecodedSpan {
 public:
  static constexpr CodeShape kShape = kCodeShape;
  static constexpr int kVectors = kPanels * kPanelRows / S::kLanes, kZero = kByteCentre;

  template <class Packed>
  [[gnu::always_inline]] void set(int panel, const Packed& span) {
    constexpr uint32_t kRaise = kShape.zero == Zero::InTotals ? (kZero - Packed::kZero) * kEachByte : 0;
#pragma GCC unroll 4
    for (int from = 0; from < Packed::kVectors; ++from) {
      const int vector = panel * Packed::kVectors + from;
#pragma GCC unroll 2
      for (int group = 0; group < kShape.groups; ++group) {
        const Affine<S> affine = span.affine(group, from);
        scales_[group][vector] = affine.scale;
        if constexpr (kShape.zero == Zero::InOffset) offsets_[group][vector] = affine.offset;
      }
#pragma GCC unroll 8
      for (int quad = 0; quad < kSpan / kQuad; ++quad) codes_[quad][vector] = span.codes(quad, from) + kRaise;
    }
  }

  [[gnu::always_inline]] typename S::Words codes(int quad, int vector) const { return codes_[quad][vector]; }
  [[gnu::always_inline]] Affine<S> affine(int group, int vector) const {
    return {scales_[group][vector], kShape.zero == Zero::InOffset ? offsets_[group][vector] : typename S::Floats{}};
  }

 private:
  std::array<std::array<typename S::Words, kVectors>, kSpan / kQuad> codes_;
  // Apart, because GCC copies a struct of vectors in halves, and a load of the whole then stalls.
  std::array<std::array<typename S::Floats, kVectors>, kShape.groups> scales_;
  std::array<std::array<typename S::Floats, kVectors>, kShape.groups> offsets_;
};

template <class S, class Tile>
void decode_quantized_row(const std::byte* panel, int row, int columns, float* out) {
  using Weights = PackedSpan<S, Tile>;
  const int vector = row / S::kLanes;
  const int lane = row % S::kLanes;
  for (int column = 0; column < columns; column += kQuad) {
    const Weights span(reinterpret_cast<const Tile*>(panel)[column / Tile::kColumns], column % Tile::kColumns / kSpan);
    const Affine<S> affine = span.affine(column % kSpan / Tile::Block::kGroup, vector);
    const uint32_t bytes = span.codes(column % kSpan / kQuad, vector)[lane];
    for (int i = 0; i < kQuad; ++i) {
      const auto byte = static_cast<uint8_t>(bytes >> 8 * i);
      const auto code = static_cast<float>(Weights::kShape.is_signed() ? static_cast<int8_t>(byte) : byte);
      out[column + i] = affine.scale[lane] * code + affine.offset[lane];
    }
  }
}

template <class S, class Tile>
void decode_float_row(const std::byte* panel, int row, int columns, float* out) {
  const int lane = row % S::kLanes;
  const auto* tiles = reinterpret_cast<const Tile*>(panel);
  for (int column = 0; column < columns; ++column) out[column] = load_floats<S>(tiles[column], row - lane)[lane];
}

}  // namespace sluice::cpu::simd
