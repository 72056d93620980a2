#pragma once

// Routing by one warp, for a kernel that needs only one of a token's experts. It covers routers without groups whose
// softmax has no selection bias, so that a logit or its sigmoid orders the experts.

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/few_experts.h"

namespace sluice::cuda {

SLUICE_DEVICE float sigmoid_score(float logit) { return __frcp_rn(1 + expf(-logit)); }

// Lane l has the keys of experts l, l + 32 and so on. They lie between the padding's, 0, and UINT32_MAX.
template <int kOwn>
SLUICE_DEVICE void read_keys(const RouteArgs& args, const float* logits, uint32_t (&keys)[kOwn]) {
  float scores[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) scores[i] = __ldcg(logits + min(32 * i + lane_index(), args.experts - 1));
  if (args.sigmoid) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int expert = min(32 * i + lane_index(), args.experts - 1);
      scores[i] = sigmoid_score(scores[i]) + (args.selection_bias != nullptr ? args.selection_bias[expert] : 0);
    }
  }
#pragma unroll
  for (int i = 0; i < kOwn; ++i)
    keys[i] = 32 * i + lane_index() < args.experts ? min(max(ordered(scores[i]), 1U), UINT32_MAX - 1) : 0;
}

// The expert that `rank` others come before. Among equal keys the lower index is first.
template <int kOwn>
SLUICE_DEVICE int expert_of_rank(const uint32_t (&keys)[kOwn], int rank) {
  const auto over_keys = [&](uint32_t start, auto fold) {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) start = fold(start, keys[i], 32 * i + lane_index());
    return start;
  };
  // A difference wraps around, so the largest is that of the largest key below `bound`.
  const auto next_below = [&](uint32_t bound) {
    const auto fold = [&](uint32_t best, uint32_t key, int) { return max(best, key - bound); };
    return min(bound + __reduce_max_sync(kAllLanes, over_keys(0, fold)), bound);
  };
  const auto count_above = [&](uint32_t bound) -> int {
    const auto fold = [&](uint32_t count, uint32_t key, int) { return count + (key > bound ? 1 : 0); };
    return __reduce_add_sync(kAllLanes, over_keys(0, fold));
  };
  uint32_t key = UINT32_MAX;
#pragma unroll 1
  for (int turn = 0; turn <= rank; ++turn) key = next_below(key);
  int before = count_above(key);
  if (before > rank) {  // equal keys took one turn together
    key = next_below(UINT32_MAX);
#pragma unroll 1
    while (count_above(key - 1) <= rank) key = next_below(key);
    before = count_above(key);
  }
  int expert = -1;
#pragma unroll 1
  for (; before <= rank; ++before) {
    const auto fold = [&](uint32_t first, uint32_t own, int index) {
      return own == key && index > expert ? min(first, index) : first;
    };
    expert = __reduce_min_sync(kAllLanes, over_keys(UINT32_MAX, fold));
  }
  return expert;
}

SLUICE_DEVICE int expert_of_rank(const RouteArgs& args, const float* logits, int rank) {
  const auto among = [&]<int kOwn>() {
    uint32_t keys[kOwn];
    read_keys(args, logits, keys);
    return expert_of_rank(keys, rank);
  };
  if (args.experts <= 128) return among.template operator()<4>();
  if (args.experts <= 256) return among.template operator()<8>();
  return among.template operator()<kMostRankedExperts / 32>();
}

// Lane r gives the expert of rank r, and gets its weight. At most 32 are used.
SLUICE_DEVICE float route_weight(const RouteArgs& args, const float* logits, int expert) {
  const bool is_used = lane_index() < args.used;
  const float logit = is_used ? __ldcg(logits + expert) : 0;
  float score = sigmoid_score(logit);
  if (!args.sigmoid) {
    const float largest = __shfl_sync(kAllLanes, logit, 0);
    score = expf(logit - largest);
    float total = 0;  // which renormalizing cancels, but a logit that is not finite must still show
#pragma unroll 8
    for (int other = lane_index(); other < args.experts; other += 32) total += expf(__ldcg(logits + other) - largest);
    score *= __frcp_rn(across_lanes(total, Plus{}));
  }
  if (!is_used) score = 0;
  const float factor = args.renormalize ? args.scale / (across_lanes(score, Plus{}) + 1e-20F) : args.scale;
  return score * factor * (is_used && args.expert_scales != nullptr ? args.expert_scales[expert] : 1);
}

}  // namespace sluice::cuda
