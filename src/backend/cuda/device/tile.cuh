#pragma once

// A warp's 16 rows of F32 sums, as tensor cores leave them in registers. Only this type knows which lane holds what, so
// that kernels can speak of rows and columns.

#include "backend/cuda/device/ptx.cuh"

namespace sluice::cuda {

// A lane has two of the rows, and two neighbouring columns in each group of eight. Below, `own_row` is 0 or 1, and
// `column` counts from the lane's first. Both are constants once a loop is unrolled.
template <int kColumns>
struct SumTile {
  static constexpr int kGroups = kColumns / 8;
  Sums groups[kGroups];

  SLUICE_DEVICE static int row(int own_row) { return lane_index() / 4 + 8 * own_row; }
  SLUICE_DEVICE static int first_column() { return lane_index() % 4 * 2; }

  // Combines a value from each of the lanes that share a row.
  SLUICE_DEVICE static float across_row(float value, auto combine) { return across_lanes(value, combine, 1, 4); }
  // The same for the lanes that share a column.
  SLUICE_DEVICE static float across_column(float value, auto combine) { return across_lanes(value, combine, 4); }

  SLUICE_DEVICE float& at(int own_row, int column) { return groups[column / 8][2 * own_row + column % 2]; }

  // Calls visit(element, own_row, column).
  SLUICE_DEVICE void for_each(auto visit) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int i = 0; i < 4; ++i) visit(groups[group][i], i / 2, 8 * group + i % 2);
    }
  }

  // Calls visit(element, the next one, column) along one of the lane's rows.
  SLUICE_DEVICE void for_each_pair(int own_row, auto visit) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      visit(groups[group][2 * own_row], groups[group][2 * own_row + 1], 8 * group);
  }

  SLUICE_DEVICE void map(auto function) {
    for_each([&](float& x, int, int) { x = function(x); });
  }

  // Makes a score -infinity unless visible(own_row, column).
  SLUICE_DEVICE void mask(auto visible) {
    for_each([&](float& x, int own_row, int column) {
      if (!visible(own_row, column)) x = -INFINITY;
    });
  }

  SLUICE_DEVICE void scale_rows(const float (&factors)[2]) {
    for_each([&](float& x, int own_row, int) { x *= factors[own_row]; });
  }

  // Of the whole row, by the whole warp.
  SLUICE_DEVICE float row_max(int own_row) {
    float largest = -INFINITY;
    for_each_pair(own_row, [&](float x, float next, int) { largest = fmaxf(fmaxf(largest, x), next); });
    return across_row(largest, Max{});
  }

  // Makes the tile the left factor of the next product, with a fragment for every 16 columns.
  template <class Element>
  SLUICE_DEVICE void round_to(Fragment* fragments) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int own_row = 0; own_row < 2; ++own_row) {
        fragments[group / 2].pairs[group % 2 * 2 + own_row] =
            pack<Element>(groups[group][2 * own_row], groups[group][2 * own_row + 1]);
      }
    }
  }
};

}  // namespace sluice::cuda
