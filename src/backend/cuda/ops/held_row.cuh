#pragma once

// The norm of a generated token, which a whole step waits for. The code is short and straight, and the row is read
// once.

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

constexpr int kHeldRowThreads = 512;

// One row on its way to an F16 operand, in the first threads of a block. A residual sum has kernel instances of its
// own, so that other rows pay nothing for it.
template <bool kMayHaveSum>
class HeldRow {
 public:
  static constexpr int kThreads = kHeldRowThreads;

  SLUICE_DEVICE explicit HeldRow(const NormSource& source) : source_(source) {}

  // They come from memory, and need no wait for the previous kernel, so this goes first.
  SLUICE_DEVICE void load_weights() {
    if (has_sum()) read_spare(weights_, source_.sum.weight);
    if (source_.weight == nullptr) return;
    const int mask = source_.group - 1;  // all ones without groups
    read(weights_, [&](int column) { return source_.weight + (column & mask); });
  }

  SLUICE_DEVICE void load(int64_t row) {
    const float* from = source_.rows + row * (source_.pitch > 0 ? source_.pitch : source_.width);
    read(held_, [&](int column) { return from + column; });
    if (has_sum()) read_spare(held_, source_.sum.residual + row * source_.width);
    if (source_.gates != nullptr) load_gates(row);
  }

  // `destination(column)` is where four elements go. Columns from the width up to `pitch` become zeros. Returns what
  // undoes the row's own scale. One of a row's blocks `keeps` its residual sum.
  SLUICE_DEVICE float write(int64_t row, bool keeps, int pitch, auto destination) {
    const bool has_norm = source_.weight != nullptr && source_.gates == nullptr;
    if (has_sum()) {
      add_residual(row, keeps);
    } else if (source_.gates != nullptr) {
      apply_gates();
    }
    float factor = 0;
    float undo = 1;
    if (has_norm) {
      float squares = 0;
      for_each_turn([&](int turn) {
        squares += sum_of_squares(held_[turn]);
        held_[turn] = times(held_[turn], weights_[turn]);
      });
      factor = rsqrtf(__fdividef(across_block(across_lanes(squares, Plus{}), Plus{}), source_.width) + source_.epsilon);
    } else {
      float largest = 0;
      for_each_turn([&](int turn) {
        const float4& x = held_[turn];
        largest = fmaxf(fmaxf(fmaxf(fabsf(x.x), fabsf(x.y)), fmaxf(fabsf(x.z), fabsf(x.w))), largest);
      });
      largest = __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(largest)));
      const int shift = shift_for_f16(across_block(largest, Max{}));
      factor = power_of_two(shift);
      undo = power_of_two(-shift);
    }
    for_each_turn([&](int turn) {
      const float4 x = times(held_[turn], {factor, factor, factor, factor});
      if (column(turn) < pitch) store(destination(column(turn)), uint2{pack<half>(x.x, x.y), pack<half>(x.z, x.w)});
    });
    return undo;
  }

 private:
  static constexpr int kTurnColumns = 4 * kThreads;
  static constexpr int kTurns = NormSource::kMostHeldColumns / kTurnColumns;
  static constexpr int kSumTurns = ResidualSum::kMostColumns / kTurnColumns;
  static_assert(2 * kSumTurns <= kTurns);
  using Quads = float4[kTurns];

  SLUICE_DEVICE bool has_sum() const { return kMayHaveSum && source_.sum.residual != nullptr; }

  SLUICE_DEVICE static int column(int turn) { return turn * kTurnColumns + 4 * static_cast<int>(threadIdx.x); }

  SLUICE_DEVICE static float4 times(const float4& a, const float4& b) {
    return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w};
  }
  SLUICE_DEVICE static float sum_of_squares(const float4& x) {
    return fmaf(x.x, x.x, x.y * x.y) + fmaf(x.z, x.z, x.w * x.w);
  }

  SLUICE_DEVICE void for_each_turn(auto visit) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn > 0 && turn * kTurnColumns >= source_.width) break;
      visit(turn);
    }
  }

  SLUICE_DEVICE void read(Quads& quads, auto place) const {
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (column(turn) < source_.width) quads[turn] = cuda::load<float4>(place(column(turn)));
    }
  }

  // A row with a sum leaves the later turns' registers spare. Those take the residual, and the sum's weights.
  SLUICE_DEVICE void read_spare(Quads& quads, const float* from) const {
#pragma unroll
    for (int turn = 0; turn < kSumTurns; ++turn) {
      if (column(turn) < source_.width) quads[kSumTurns + turn] = cuda::load<float4>(from + column(turn));
    }
  }

  // The squares are added in the order of across_threads() in a block with a thread for each quad.
  SLUICE_DEVICE void add_residual(int64_t row, bool keeps) {
    __shared__ float of_warps[kSumTurns][kThreads / 32];
    static_assert(sizeof of_warps == 32 * sizeof(float));
    const ResidualSum& sum = source_.sum;
#pragma unroll
    for (int turn = 0; turn < kSumTurns; ++turn) {
      const float squares = across_lanes(sum_of_squares(held_[turn]), Plus{});
      if (lane_index() == 0) of_warps[turn][threadIdx.x / 32] = squares;
    }
    sync_first<kThreads>();
    const float squares = across_lanes(of_warps[lane_index() / 16][lane_index() % 16], Plus{});
    const float factor = rsqrtf(fmaf(squares, sum.reciprocal_width, sum.epsilon));
    const auto add = [&](float x, float weight, float residual) {
      return (x * (factor * weight) + residual) * sum.scale;
    };
#pragma unroll
    for (int turn = 0; turn < kSumTurns; ++turn) {
      if (column(turn) >= source_.width) break;
      float4& x = held_[turn];
      const float4 &weights = weights_[kSumTurns + turn], &residual = held_[kSumTurns + turn];
      x = {add(x.x, weights.x, residual.x), add(x.y, weights.y, residual.y), add(x.z, weights.z, residual.z),
           add(x.w, weights.w, residual.w)};
      if (keeps) store(sum.out + row * source_.width + column(turn), x);
    }
  }

  // Every turn has the same weights here, so the gates take the registers of the others.
  SLUICE_DEVICE void load_gates(int64_t row) {
    group_weights_ = weights_[0];
    read(weights_, [&](int column) { return source_.gates + row * source_.width + column; });
  }

  // A group is a power of two, and lies within a warp.
  SLUICE_DEVICE void apply_gates() {
    const SmoothGate smooth(source_.gate_activation);
    const bool is_sigmoid = source_.gate_activation == Activation::Sigmoid;
    const auto activated = [&](float gate) {
      return sigmoid_share(is_sigmoid ? 1 : gate, gate * fmaf(smooth.cubic * gate, gate, smooth.linear));
    };
    if (source_.group > 0) {
      float squares[kTurns];
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) squares[turn] = sum_of_squares(held_[turn]);
#pragma unroll 1
      for (int lanes = 1; lanes < source_.group / 4; lanes *= 2) {
#pragma unroll
        for (float& sum : squares) sum += __shfl_xor_sync(kAllLanes, sum, lanes);
      }
      for_each_turn([&](int turn) {
        const float factor = rsqrtf(__fdividef(squares[turn], source_.group) + source_.epsilon);
        if (column(turn) < source_.width)
          held_[turn] = times(times(held_[turn], {factor, factor, factor, factor}), group_weights_);
      });
    }
    for_each_turn([&](int turn) {
      const float4& gates = weights_[turn];
      held_[turn] =
          times(held_[turn], {activated(gates.x), activated(gates.y), activated(gates.z), activated(gates.w)});
    });
  }

  // From the same value in all lanes of each warp.
  SLUICE_DEVICE static float across_block(float of_warp, auto combine) {
    __shared__ float4 of_warps[kThreads / 128];
    if (lane_index() == 0) reinterpret_cast<float*>(of_warps)[threadIdx.x / 32] = of_warp;
    sync_first<kThreads>();
    const auto of_four = [&](const float4& x) { return combine(combine(x.x, x.y), combine(x.z, x.w)); };
    return of_four({of_four(of_warps[0]), of_four(of_warps[1]), of_four(of_warps[2]), of_four(of_warps[3])});
  }

  const NormSource& source_;
  Quads held_ = {};
  Quads weights_ = {};  // or the gates
  float4 group_weights_ = {};
};

}  // namespace sluice::cuda
