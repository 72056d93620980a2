#pragma once

// How a GEMM's warp delivers a tile's sums. It has up to 64 a lane, so unlike the GEMV it cannot afford a branch for
// each.

#include "backend/cuda/device/predicated.cuh"
#include "backend/cuda/ops/epilogue.cuh"

namespace sluice::cuda {

// Each element gets one addition, so its order is fixed, and the kernel need not wait to read it.
template <bool kAccumulate, int kGroups>
SLUICE_DEVICE void write_rows(const Destination& to, const Sums (&sums)[kGroups]) {
  const Epilogue::Place place = to.place();
  const float* biases = to.args.epilogue.bias;
  const float scale = to.scale();
  const int row = to.tile * kTileRows + lane_index() / 4;
  const int first_token = to.tokens.begin + lane_index() % 4 * 2;
  float* out = place.out + int64_t{first_token} * place.width + row;
  int tokens_left[2];
  float bias[2] = {};
#pragma unroll
  for (int bottom = 0; bottom < 2; ++bottom) {
    const bool present = row + 8 * bottom < to.part().rows;
    tokens_left[bottom] = present ? to.tokens.end - first_token : 0;
    if (present && biases != nullptr)
      bias[bottom] = biases[to.tokens.expert * place.width + to.part().first_row + row + 8 * bottom];
  }
#pragma unroll
  for (int i = 0; i < 4 * kGroups; ++i) {
    const int bottom = i / 2 % 2;
    float* at = out + place.width * token_of(i) + 8 * bottom;
    const float value = fmaf(sums[i / 4][i % 4], scale, bias[bottom]);
    if constexpr (kAccumulate) {
      add_in_memory_if(token_of(i) < tokens_left[bottom], at, value);
    } else {
      store_if(token_of(i) < tokens_left[bottom], at, value);
    }
  }
}

template <int kGroups>
SLUICE_DEVICE void write_sums(const Destination& to, Sums (&sums)[kGroups]) {
  unscale_tokens(to, sums);
  if (to.args.epilogue.out == nullptr) return GatedWriter(to).write(sums);
  if (to.args.epilogue.accumulate) return write_rows<true>(to, sums);
  write_rows<false>(to, sums);
}

}  // namespace sluice::cuda
