#pragma once

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// One block of a product's operand.
struct TokenBlock {
  int expert = 0;
  int begin;
  int end;

  // The experts come from an earlier kernel, so for them this waits. A caller may know that there are none.
  SLUICE_DEVICE TokenBlock(const ProductArgs& args, int index, bool dense = false)
      : begin(index << args.in.block_shift), end(min(begin + args.in.block_rows(), args.tokens)) {
    if (dense || args.blocks.experts == nullptr) return;
    const float* listed =
        args.blocks.experts + index + args.blocks.token_of_block(index) * args.blocks.routes_per_token;
    if (!args.blocks.settled) wait_for_previous_kernel();
    expert = static_cast<int>(__ldcg(listed));
    if (args.blocks.tokens != nullptr) end = begin + __ldcg(args.blocks.tokens + index);
    std::byte* const* tiles = args.matrix.parts[0].expert_tiles;
    if (tiles != nullptr && !empty() && tiles[expert] == nullptr) end = begin;
  }

  SLUICE_DEVICE bool empty() const { return begin == end; }
};

// Where a warp's sums go: one tile's rows, for the groups of 8 tokens in one block.
struct Destination {
  const ProductArgs& args;
  int part_index;
  int tile;
  TokenBlock tokens;

  SLUICE_DEVICE const Part& part() const { return args.matrix.parts[part_index]; }
  SLUICE_DEVICE float scale() const { return part().scale * args.epilogue.scale; }
  SLUICE_DEVICE Epilogue::Place place() const {
    const Epilogue::Place& own = args.epilogue.places[part_index];
    return own.out != nullptr ? own : Epilogue::Place{args.epilogue.out + part().first_row, args.epilogue.width};
  }
};

// Of a lane's sum number i, counted from the lane's first token.
constexpr int token_of(int i) { return i / 4 * 8 + i % 2; }

class LinearWriter {
 public:
  SLUICE_DEVICE explicit LinearWriter(const Destination& to)
      : width_(to.place().width), scale_(to.scale()), accumulate_(to.args.epilogue.accumulate) {
    const Epilogue& epilogue = to.args.epilogue;
    const int row = to.tile * kTileRows + lane_index() / 4;
    const int token = to.tokens.begin + lane_index() % 4 * 2;
    out_ = to.place().out + int64_t{token} * width_ + row;
#pragma unroll
    for (int bottom = 0; bottom < 2; ++bottom) {
      const bool present = row + 8 * bottom < to.part().rows;
      tokens_left_[bottom] = present ? to.tokens.end - token : 0;
      bias_[bottom] = present && epilogue.bias != nullptr
                          ? epilogue.bias[to.tokens.expert * width_ + to.part().first_row + row + 8 * bottom]
                          : 0;
    }
  }

  // Each element gets one addition, so its order is fixed, and the kernel need not wait to read it.
  template <int kGroups>
  SLUICE_DEVICE void write(const Sums (&sums)[kGroups]) const {
    const auto for_each = [&](auto put) {
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        if (present(i)) put(place(i), fmaf(sums[i / 4][i % 4], scale_, bias_[i / 2 % 2]));
      }
    };
    if (accumulate_) return for_each([](float* to, float value) { add_in_memory(to, value); });
    for_each([](float* to, float value) { *to = value; });
  }

 private:
  SLUICE_DEVICE bool present(int i) const { return token_of(i) < tokens_left_[i / 2 % 2]; }
  SLUICE_DEVICE float* place(int i) const { return out_ + int64_t{width_} * token_of(i) + i / 2 % 2 * 8; }

  float* out_;
  int width_;
  float scale_;
  bool accumulate_;
  int tokens_left_[2];
  float bias_[2];
};

class GatedWriter {
 public:
  SLUICE_DEVICE explicit GatedWriter(const Destination& to)
      : scale_(to.scale()), gated_scale_(to.args.epilogue.gated_scale), gate_(to.args.epilogue.gate_activation) {
    const int token = to.tokens.begin + lane_index() / 4;
    out_ = to.args.epilogue.gated.at(token, to.tile * 8 + lane_index() % 4 * 2);
    tokens_left_ = to.tile < to.part().tile_count ? to.tokens.end - token : 0;
    if (to.args.epilogue.gated_scales == nullptr) return;
    const int first = to.tokens.begin + lane_index() % 4 * 2;
    own_scales_ = to.args.epilogue.gated_scales + first;
    scales_left_ = to.tokens.end - first;
  }

  template <int kGroups>
  SLUICE_DEVICE void write(const Sums (&sums)[kGroups]) const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto gated = [&](int i) {
        const float gated_scale = 8 * group + i < scales_left_ ? own_scales_[8 * group + i] : gated_scale_;
        return gate_(sums[group][i] * scale_, sums[group][i + 2] * scale_) * gated_scale;
      };
      const uint32_t by_token = transpose(pack<half>(gated(0), gated(1)));
      if (8 * group < tokens_left_) store(out_ + 8 * group * kSlabRowBytes, by_token);
    }
  }

 private:
  std::byte* out_;
  float scale_;
  float gated_scale_;
  const float* own_scales_ = nullptr;  // from that of the lane's first sum on
  int scales_left_ = 0;
  SmoothGate gate_;
  int tokens_left_;
};

// Undoes the scale that each token's row was given, if rows have their own.
template <int kGroups>
SLUICE_DEVICE void unscale_tokens(const Destination& to, Sums (&sums)[kGroups]) {
  const float* scales = to.args.epilogue.token_scales;
  if (scales == nullptr) return;
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    sums[i / 4][i % 4] *= scales[min(to.tokens.begin + lane_index() % 4 * 2 + token_of(i), to.tokens.end - 1)];
  }
}

}  // namespace sluice::cuda
