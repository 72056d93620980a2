// What goes before and after the int8 products, where their blocks do not do that themselves.

#include <algorithm>

#include "backend/cuda/ops/strips.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kRoundThreads = 512;
constexpr int kMixThreads = 256;

// The order is left to chance, since a visit's bits do not depend on its group.
SLUICE_DEVICE void group_visits(const RoundArgs& args) {
  __shared__ int places[kMaxExperts];  // first how many visits each has, and then where its next goes
  __shared__ int total;
  const Assignments& routes = args.routes;
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) places[expert] = total = 0;
  __syncthreads();
  for (int visit = threadIdx.x; visit < routes.count(); visit += blockDim.x)
    atomicAdd(&places[routes.expert(visit)], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < args.experts; expert += blockDim.x) {
    int left = places[expert];
    if (left == 0) continue;
    int group = atomicAdd(&total, ceil_div(left, VisitGroup::kMost));
    places[expert] = group * VisitGroup::kMost;
    for (; left > 0; left -= VisitGroup::kMost, ++group) {
      args.groups.list[group].expert = expert;
      args.groups.list[group].count = min(left, VisitGroup::kMost);
    }
  }
  __syncthreads();
  for (int visit = threadIdx.x; visit < routes.count(); visit += blockDim.x) {
    const int place = atomicAdd(&places[routes.expert(visit)], 1);
    args.groups.list[place / VisitGroup::kMost].visits[place % VisitGroup::kMost] = visit;
  }
  if (threadIdx.x == 0) *args.groups.count = total;
}

// A block a row, and one more for the groups.
__global__ void __launch_bounds__(kRoundThreads) round_kernel(const __grid_constant__ RoundArgs args) {
  wait_for_previous_kernel();
  // A later kernel may count on the routes being settled.
  let_next_kernel_start();
  if (blockIdx.x == args.rows) return group_visits(args);
  const int64_t row = blockIdx.x;
  const int width = args.source.width;
  const auto value = [&](int column) {
    if (args.source.rows == nullptr) return __half2float(load<half>(args.operand.at(row, column)));
    const float* own = args.source.rows + row * (args.has_gates ? 2 * width : width) + column;
    if (args.has_gates) return int8::gated(args.gating, own[0], own[width]);
    return args.activates ? int8::activated(args.gating.activation, *own) : *own;
  };
  RowRounder rounder(args.source);
  rounder.read(value);
  rounder.finish(value, args.out + row * int8::strips_in(width),
                 args.copy != nullptr ? args.copy + row * width : nullptr);
}

__global__ void mix_visits_kernel(const __grid_constant__ MixVisitsArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Assignments& routes = args.routes;
  const Mixing& mixing = args.mixing;
  const int64_t token = blockIdx.x;
  const int column = blockIdx.y * kMixThreads + threadIdx.x;
  if (column >= mixing.width) return;
  float* out = mixing.out + token * mixing.width + column;
  const float residual = mixing.accumulate ? *out : 0;
  float sum = 0;
#pragma unroll 4
  for (int rank = 0; rank < routes.used; ++rank) {
    const int visit = token * routes.used + rank;
    const bool here = args.expert_tiles == nullptr || args.expert_tiles[routes.expert(visit)] != nullptr;
    const float* rows = here ? args.sums : mixing.elsewhere;
    sum += routes.routes[(2 * token + 1) * routes.used + rank] * __ldcv(rows + int64_t{visit} * mixing.width + column);
  }
  *out = residual + sum;
}

}  // namespace

void round_rows(const Queue& queue, const RoundArgs& args) {
  const int blocks = args.rows + (args.groups.list != nullptr ? 1 : 0);
  const int threads = std::min(64 * int8::strips_in(args.source.width), kRoundThreads);
  launch(queue, round_kernel, {.blocks = dim3(blocks), .threads = threads}, args);
}

void mix_visits(const Queue& queue, const MixVisitsArgs& args) {
  const dim3 blocks(args.routes.tokens, ceil_div(args.mixing.width, kMixThreads));
  launch(queue, mix_visits_kernel, {.blocks = blocks, .threads = kMixThreads}, args);
}

}  // namespace sluice::cuda
