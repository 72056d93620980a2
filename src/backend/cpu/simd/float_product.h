#pragma once

// The product of F32 rows and unquantized panels, which may be weights, keys or values.

#include "backend/cpu/simd/vector.h"

namespace sluice::cpu::simd {

// Keeps kRows x kVectors sums in registers, from output `column` on.
template <class S, class Tile, int kRows, int kVectors>
void multiply_block(const FloatProduct& product, int row, int column) {
  using Floats = typename S::Floats;
  const ConstRows in{product.in[row], product.in.stride};
  const Rows out{product.out[row] + column, product.out.stride};
  const std::byte* panels = product.panels.first + column / kPanelRows * product.panels.stride;
  const int64_t panel_bytes = product.panels.stride;
  const int64_t ahead = product.panels.prefetch;
  const CacheLevel into = product.panels.prefetch_into;

  std::array<std::array<Floats, kVectors>, kRows> sums;
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    sums[i / kVectors][i % kVectors] =
        product.accumulate ? load<Floats>(out[i / kVectors] + i % kVectors * S::kLanes) : Floats{};
  }
  for (int64_t k = 0, depth = product.depth; k < depth; ++k) {
    std::array<Floats, kVectors> weights;
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const Tile* tile = reinterpret_cast<const Tile*>(panels + v * S::kLanes / kPanelRows * panel_bytes) + k;
      if (v * S::kLanes % kPanelRows == 0) prefetch<S>(tile, ahead, sizeof(Tile), into);
      weights[v] = load_floats<S>(*tile, v * S::kLanes % kPanelRows);
    }
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const Floats value = splat<S>(in[r][k]);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) sums[r][v] = S::fma(weights[v], value, sums[r][v]);
    }
  }
#pragma GCC unroll 32
  for (int i = 0; i < kRows * kVectors; ++i) {
    store(sums[i / kVectors][i % kVectors], out[i / kVectors] + i % kVectors * S::kLanes);
  }
}

// Covers the rows from `row` on, with blocks of kRows and then with smaller ones.
template <class S, class Tile, int kRows>
void multiply_rows(const FloatProduct& product, int row) {
  constexpr int kPanelVectors = kPanelRows / S::kLanes;
  // Several panels at once where registers allow, which shares the loads of `in` and hides the sums' latency.
  constexpr int kWideVectors = std::max<int>(kPanelVectors, std::bit_floor(std::min(4U, unsigned{S::kSums / kRows})));
  const int columns = product.panels.count * kPanelRows;
  const int end = row + (product.rows - row) / kRows * kRows;
  for (int column = 0; column < columns && row < end;) {
    const bool wide = column + kWideVectors * S::kLanes <= columns;
    const auto multiply =
        wide ? multiply_block<S, Tile, kRows, kWideVectors> : multiply_block<S, Tile, kRows, kPanelVectors>;
    for (int first = row; first < end; first += kRows) multiply(product, first, column);
    column += wide ? kWideVectors * S::kLanes : kPanelRows;
  }
  if constexpr (kRows > 1) {
    if (end < product.rows) multiply_rows<S, Tile, kRows <= 4 ? kRows - 1 : 4>(product, end);
  }
}

template <class S, class Tile>
void float_product(const FloatProduct& product) {
  multiply_rows<S, Tile, S::kProductRows>(product, 0);
}

}  // namespace sluice::cpu::simd
