#pragma once

// Rounds rows of activations into strips. A warp takes a span at a time, and a lane a column.

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/int8_gemv.h"

namespace sluice::cuda {

SLUICE_DEVICE void round_span(float value, Strip* row, unsigned span) {
  Strip& strip = row[span / int8::kStripSpans];
  span %= int8::kStripSpans;
  const unsigned lane = lane_index();
  const int8::SpanRounding rounding(__reduce_max_sync(kAllLanes, int8::magnitude_bits(value)));
  const int rounded = rounding(value);
  // Both halves' sums at once, each in 16 bits.
  const unsigned sums = __reduce_add_sync(kAllLanes, static_cast<unsigned>(rounded + 128) << lane / 16 * 16);
  strip.values[span * int8::kSpanColumns + lane] = value;
  strip.rounded[span * int8::kSpanColumns + lane % 8 / 2 * 8 + lane / 8 * 2 + lane % 2] = static_cast<int8_t>(rounded);
  if (lane < 2) strip.half_sums[span][lane] = static_cast<int>(sums >> lane * 16 & 0xffff) - 16 * 128;
  if (lane == 0) strip.scales[span] = rounding.scale;
}

// Rounds one row with the whole block, with the same bits whatever its size. A warp's first few spans stay in
// registers, so that their loads can go ahead of others. value(column) is called for columns below the width.
class RowRounder {
 public:
  // This may come before the wait for the previous kernel.
  SLUICE_DEVICE explicit RowRounder(const NormSource& norm) : norm_(norm) {
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) weights_[turn] = weight(column(turn));
  }

  SLUICE_DEVICE void read(auto value) {
#pragma unroll
    for (int turn = 0; turn < kHeld; ++turn) values_[turn] = column(turn) < norm_.width ? value(column(turn)) : 0;
  }

  // The strips' scales first hold each span's sum of squares.
  SLUICE_DEVICE void finish(auto value, Strip* out, float* copy) const {
    const int spans = int8::strips_in(norm_.width) * int8::kStripSpans;
    const auto squares = [&](unsigned span) -> float& { return out[span / 8].scales[span % 8]; };
    const auto over_spans = [&](auto visit) {
#pragma unroll
      for (int turn = 0; turn < kHeld; ++turn) {
        if (span(turn) < spans) visit(turn, values_[turn], weights_[turn]);
      }
#pragma unroll 1
      for (int turn = kHeld; span(turn) < spans; ++turn)
        visit(turn, column(turn) < norm_.width ? value(column(turn)) : 0, weight(column(turn)));
    };
    float factor = 1;
    if (norm_.weight != nullptr) {
      over_spans([&](int turn, float x, float /*weight*/) { squares(span(turn)) = across_lanes(x * x, Plus{}); });
      __syncthreads();
      float total = 0;
#pragma unroll 1
      for (int other = lane_index(); other < spans; other += 32) total += squares(other);
      __syncthreads();
      factor = rsqrtf(__fdividef(across_lanes(total, Plus{}), static_cast<float>(norm_.width)) + norm_.epsilon);
    }
    over_spans([&](int turn, float x, float weight) {
      x = x * weight * factor;
      if (copy != nullptr && column(turn) < norm_.width) copy[column(turn)] = x;
      round_span(x, out, span(turn));
    });
  }

 private:
  static constexpr int kHeld = 5;

  SLUICE_DEVICE static int column(int turn) { return static_cast<int>(turn * blockDim.x + threadIdx.x); }
  SLUICE_DEVICE static int span(int turn) { return static_cast<int>(turn * (blockDim.x / 32)) + warp_index(); }
  SLUICE_DEVICE float weight(int at) const {
    return at < norm_.width && norm_.weight != nullptr ? norm_.weight[at] : 1;
  }

  const NormSource& norm_;
  float weights_[kHeld];
  float values_[kHeld];
};

}  // namespace sluice::cuda
