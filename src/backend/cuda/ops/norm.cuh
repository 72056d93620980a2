#pragma once

#include "backend/cuda/device/octet.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

constexpr int kNormThreads = 256;

// Normalises one row into F16 with the first kThreads threads of a block. It is built before the wait for the previous
// kernel, which hides the load of its weights. A row of up to kHeld * 2048 stays in registers and is read once; the
// bits are the same either way.
template <int kHeld>
class RowNormalizer {
 public:
  static constexpr int kThreads = kNormThreads;

  SLUICE_DEVICE explicit RowNormalizer(const NormSource& source)
      : source_(source), reciprocal_width_(1.0F / source.width) {
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) weights_[turn] = weights_at(column(turn));
  }

  // `destination(column)` is where eight elements go. Columns from the width up to `pitch` become zeros. Returns
  // what undoes the row's own scale.
  SLUICE_DEVICE float run(int64_t row, int pitch, auto destination) const {
    const float* in = source_.rows + row * source_.width;
    Octet held[kHeld];
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) held[turn] = load_octet(in, column(turn), source_.width);
    const auto over_row = [&](auto measure, auto combine) {
      float result = 0;
#pragma unroll
      for (int turn = 0; turn < kHeld; ++turn) result = combine(result, measure(held[turn]));
      for (int turn = kHeld; column(turn) < source_.width; ++turn) {
        result = combine(result, measure(load_octet(in, column(turn), source_.width)));
      }
      return across_block(result, combine);
    };
    float factor = 0;
    float undo = 1;
    if (source_.weight != nullptr) {
      const float squares = over_row([](const Octet& x) { return x.sum_of_squares(); }, Plus{});
      factor = rsqrtf(fmaf(squares, reciprocal_width_, source_.epsilon));
    } else {
      const int shift = shift_for_f16(over_row([](const Octet& x) { return x.largest_magnitude(); }, Max{}));
      factor = power_of_two(shift);
      undo = power_of_two(-shift);
    }

    const auto write = [&](int at, Octet values, const Octet& weights) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = values[i] * factor * weights[i];
      store(destination(at), values.packed<half>());
    };
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) {
      if (column(turn) < pitch) write(column(turn), held[turn], weights_[turn]);
    }
    for (int turn = kHeld; column(turn) < pitch; ++turn) {
      write(column(turn), load_octet(in, column(turn), source_.width), weights_at(column(turn)));
    }
    return undo;
  }

 private:
  SLUICE_DEVICE static int column(int turn) { return (turn * kThreads + static_cast<int>(threadIdx.x)) * 8; }

  SLUICE_DEVICE Octet weights_at(int at) const {
    return source_.weight != nullptr ? load_octet(source_.weight, at, source_.width) : Octet{1, 1, 1, 1, 1, 1, 1, 1};
  }

  SLUICE_DEVICE static float across_block(float value, auto combine) {
    __shared__ float of_warp[kThreads / 32];
    value = across_lanes(value, combine);
    if (lane_index() == 0) of_warp[threadIdx.x / 32] = value;
    sync_first<kThreads>();
    float result = 0;
#pragma unroll
    for (const float part : of_warp) result = combine(result, part);
    return result;
  }

  const NormSource& source_;
  float reciprocal_width_;
  Octet weights_[kHeld];
};

}  // namespace sluice::cuda
