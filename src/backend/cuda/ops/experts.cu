#include <algorithm>
#include <array>

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/device/scan.cuh"
#include "backend/cuda/ops/experts.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kGroupThreads = 1024;
constexpr int kRowThreads = 256;

// Above what has been taken, 0, and what has been ruled out, 1.
SLUICE_DEVICE uint32_t key_of(float score) { return max(ordered(score), 2U); }

// Lane l has entries l, l + 32, and so on. Takes the largest key out, and among equals the first.
template <int kOwn>
SLUICE_DEVICE int take_best(uint32_t (&keys)[kOwn]) {
  uint32_t best = 0;
  unsigned index = 0;
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    if (keys[i] > best) {
      best = keys[i];
      index = 32 * i + lane_index();
    }
  }
  index = __reduce_min_sync(kAllLanes, best == __reduce_max_sync(kAllLanes, best) ? index : UINT32_MAX);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) keys[i] = index == 32 * i + lane_index() ? 0 : keys[i];
  return index;
}

// Rules out the experts of all but the best groups.
SLUICE_DEVICE void keep_best_groups(const RouteArgs& args, uint32_t* keys, uint32_t* group_keys) {
  const int size = args.experts / args.groups;
  __syncwarp();
  for (int group = lane_index(); group < args.groups; group += 32) {
    float best = -INFINITY;
    float second = -INFINITY;
    for (int expert = group * size; expert < (group + 1) * size; ++expert) {
      const float score = unordered(keys[expert]);
      second = fmaxf(second, fminf(best, score));
      best = fmaxf(best, score);
    }
    group_keys[group] = key_of(args.group_best == 2 ? best + second : best);
  }
  __syncwarp();
  for (int group = lane_index(); group < args.groups; group += 32) {
    int better = 0;
    for (int other = 0; other < args.groups; ++other) {
      better +=
          group_keys[other] > group_keys[group] || (group_keys[other] == group_keys[group] && other < group) ? 1 : 0;
    }
    for (int i = 0; i < size && better >= args.groups_used; ++i) keys[group * size + i] = 1;
  }
  __syncwarp();
}

// A warp a token. Every step waits for this, so a lane keeps its kOwn experts in registers.
template <int kOwn>
__global__ void route_kernel(const __grid_constant__ RouteArgs args) {
  extern __shared__ float all_scores[];  // then the experts' keys, the groups' keys, and the chosen experts
  auto* all_keys = reinterpret_cast<uint32_t*>(all_scores + args.experts);
  uint32_t* chosen = all_keys + args.experts + args.groups;
  let_next_kernel_start();
  const int lane = lane_index();
  const auto for_own = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (32 * i + lane < args.experts) visit(i, 32 * i + lane);
    }
  };
  float biases[kOwn] = {};
  if (args.selection_bias != nullptr) for_own([&](int i, int expert) { biases[i] = args.selection_bias[expert]; });
  wait_for_previous_kernel();

  float scores[kOwn] = {};
  float largest = -INFINITY;
  for_own([&](int i, int expert) { scores[i] = args.logits[int64_t{blockIdx.x} * args.experts + expert]; });
  for_own([&](int i, int) { largest = fmaxf(largest, scores[i]); });
  largest = unordered(__reduce_max_sync(kAllLanes, ordered(largest)));
  float total = 0;
  for_own([&](int i, int) {
    const float power = expf(args.sigmoid ? -scores[i] : scores[i] - largest);
    scores[i] = args.sigmoid ? __frcp_rn(1 + power) : power;
    total += scores[i];
  });
  const float share = args.sigmoid ? 1 : __frcp_rn(across_lanes(total, Plus{}));
  uint32_t keys[kOwn] = {};
  for_own([&](int i, int expert) {
    const float score = scores[i] * share;
    all_scores[expert] = score;
    keys[i] = key_of(score + biases[i]);
  });
  if (args.groups_used < args.groups) {
    for_own([&](int i, int expert) { all_keys[expert] = keys[i]; });
    keep_best_groups(args, all_keys, all_keys + args.experts);
    for_own([&](int i, int expert) { keys[i] = all_keys[expert]; });
  }

#pragma unroll 1
  for (int rank = 0; rank < args.used; ++rank) {
    const int expert = take_best(keys);
    if (lane == rank % 32) chosen[rank] = expert;
  }
  __syncwarp();
  float chosen_total = 0;
#pragma unroll 1
  for (int rank = lane; rank < args.used; rank += 32) chosen_total += all_scores[chosen[rank]];
  const float factor = args.renormalize ? args.scale / (across_lanes(chosen_total, Plus{}) + 1e-20F) : args.scale;
  float* routes = args.routes + int64_t{blockIdx.x} * 2 * args.used;
#pragma unroll 1
  for (int rank = lane; rank < args.used; rank += 32) {
    routes[rank] = static_cast<float>(chosen[rank]);
    routes[args.used + rank] =
        all_scores[chosen[rank]] * factor * (args.expert_scales != nullptr ? args.expert_scales[chosen[rank]] : 1);
  }
}

// Counts each expert's assignments, gives it whole blocks for them, and then hands out their lines.
__global__ void __launch_bounds__(kGroupThreads) group_kernel(const __grid_constant__ GroupArgs args) {
  constexpr int kOwnExperts = kMaxExperts / kGroupThreads;
  __shared__ int counts[kMaxExperts];  // and later each expert's next free line
  let_next_kernel_start();
  const Assignments& assignments = args.assignments;
  const int first_expert = threadIdx.x * kOwnExperts;
  for (int i = 0; i < kOwnExperts; ++i) counts[first_expert + i] = 0;
  __syncthreads();
  wait_for_previous_kernel();
#pragma unroll 4
  for (int index = threadIdx.x; index < assignments.count(); index += kGroupThreads)
    atomicAdd(&counts[assignments.expert(index)], 1);
  for (int block = threadIdx.x; block < args.blocks; block += kGroupThreads) args.block_tokens[block] = 0;
  __syncthreads();

  int own_blocks = 0;
  for (int i = 0; i < kOwnExperts; ++i) own_blocks += ceil_div(counts[first_expert + i], args.block_rows);
  int block = sum_before(own_blocks);
  for (int expert = first_expert; expert < first_expert + kOwnExperts; ++expert) {
    int left = counts[expert];
    counts[expert] = block * args.block_rows;
#pragma unroll 1
    for (; left > 0; left -= args.block_rows, ++block) {
      args.block_experts[block] = static_cast<float>(expert);
      args.block_tokens[block] = min(left, args.block_rows);
    }
  }
  if (threadIdx.x == kGroupThreads - 1) *args.filled_blocks = block;
  __syncthreads();
#pragma unroll 4
  for (int index = threadIdx.x; index < assignments.count(); index += kGroupThreads)
    assignments.lines[index] = atomicAdd(&counts[assignments.expert(index)], 1);
}

// A block an assignment.
__global__ void scatter_kernel(const __grid_constant__ ScatterArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int token = blockIdx.x;
  const int64_t line = args.assignments.line(token * args.assignments.used + blockIdx.y);
  for (int column = threadIdx.x * 8; column < args.in.pitch; column += blockDim.x * 8) {
    store(args.out.at(line, column), load<uint4>(args.in.at(token, column)));
  }
  if (threadIdx.x == 0 && args.token_scales != nullptr) args.line_scales[line] = args.token_scales[token];
}

// A thread takes one column, or four neighbouring ones.
template <class Vector>
__global__ void mix_kernel(const __grid_constant__ MixArgs args) {
  constexpr int kBatch = 8;
  constexpr int kColumns = sizeof(Vector) / sizeof(float);
  using Floats = std::array<float, kColumns>;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Assignments& assignments = args.assignments;
  const int token = blockIdx.x;
  const int column = (blockIdx.y * kRowThreads + threadIdx.x) * kColumns;
  if (column >= args.width) return;
  const float* weights = assignments.routes + (int64_t{token} * 2 + 1) * assignments.used;
  float* out = args.out + int64_t{token} * args.width + column;
  const Floats residual = args.accumulate ? bits_as<Floats>(load<Vector>(out)) : Floats{};
  Floats sums{};
  for (int first = 0; first < assignments.used; first += kBatch) {
    Floats terms[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int rank = min(first + i, assignments.used - 1);
      const float* row = args.rows + assignments.line(token * assignments.used + rank) * args.width;
      terms[i] = bits_as<Floats>(load<Vector>(row + column));
      for (float& term : terms[i]) term *= weights[rank];
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      for (int c = 0; c < kColumns; ++c)
        sums[c] = fmaf(terms[i][c], first + i < assignments.used ? 1.0F : 0.0F, sums[c]);
    }
  }
  for (int c = 0; c < kColumns; ++c) sums[c] += residual[c];
  store(out, bits_as<Vector>(sums));
}

}  // namespace

void route(const Queue& queue, const RouteArgs& args) {
  launch(queue,
         args.experts <= 128   ? route_kernel<4>
         : args.experts <= 256 ? route_kernel<8>
         : args.experts <= 512 ? route_kernel<16>
                               : route_kernel<kMaxExperts / 32>,
         {.blocks = dim3(args.tokens), .threads = 32, .shared_bytes = (2 * args.experts + args.groups + args.used) * 4},
         args);
}

int GroupArgs::blocks_for(int assignments, int experts, int block_rows) {
  return std::min(assignments, (assignments + experts * (block_rows - 1)) / block_rows);
}

void group_by_expert(const Queue& queue, const GroupArgs& args) {
  launch(queue, group_kernel, {.blocks = dim3(1), .threads = kGroupThreads}, args);
}

void scatter_to_lines(const Queue& queue, const ScatterArgs& args) {
  launch(queue, scatter_kernel, {.blocks = dim3(args.assignments.tokens, args.assignments.used), .threads = 128}, args);
}

void combine_experts(const Queue& queue, const MixArgs& args) {
  const int tokens = args.assignments.tokens;
  const int columns = tokens >= 32 && args.width % 4 == 0 ? 4 : 1;
  launch(queue, columns == 4 ? mix_kernel<float4> : mix_kernel<float>,
         {.blocks = dim3(tokens, ceil_div(args.width, kRowThreads * columns)), .threads = kRowThreads}, args);
}

}  // namespace sluice::cuda
