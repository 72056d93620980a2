#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

// Below every score, even that of a logit which is not a number.
constexpr float kExcluded = -std::numeric_limits<float>::infinity();

void score(Routing::Scoring scoring, std::span<const float> logits, std::span<float> scores) {
  if (scoring == Routing::Scoring::Sigmoid) {
    std::ranges::transform(logits, scores.begin(), [](float logit) { return 1 / (1 + std::exp(-logit)); });
    return;
  }
  const float largest = std::ranges::max(logits);
  std::ranges::transform(logits, scores.begin(), [&](float logit) { return std::exp(logit - largest); });
  const auto total = static_cast<float>(std::accumulate(scores.begin(), scores.end(), 0.0));
  for (float& each : scores) each /= total;
}

// The index of the first of the best scores, which it excludes from later calls.
size_t take_best(std::span<float> scores) {
  const auto best = std::ranges::max_element(scores);
  *best = kExcluded;
  return best - scores.begin();
}

float ordered(float score) { return std::fmax(score, std::numeric_limits<float>::lowest()); }

void exclude_worse_groups(const Routing& routing, std::span<float> selection, std::span<float> group_scores) {
  const size_t size = selection.size() / group_scores.size();
  for (size_t group = 0; group < group_scores.size(); ++group) {
    float best = kExcluded;
    float second = kExcluded;
    for (const float each : selection.subspan(group * size, size)) {
      second = std::max(second, std::min(best, each));
      best = std::max(best, each);
    }
    group_scores[group] = ordered(routing.group_best == 2 ? best + second : best);
  }
  for (int taken = 0; taken < routing.groups_used; ++taken) take_best(group_scores);
  for (size_t group = 0; group < group_scores.size(); ++group) {
    if (group_scores[group] != kExcluded) std::ranges::fill(selection.subspan(group * size, size), kExcluded);
  }
}

void choose(const Routing& routing, std::span<const float> logits, float* scratch, float* out) {
  const size_t count = logits.size();
  const std::span scores(scratch, count);
  const std::span selection(scratch + count, count);
  score(routing.scoring, logits, scores);
  for (size_t i = 0; i < count; ++i)
    selection[i] = ordered(scores[i] + (routing.selection_bias.empty() ? 0 : routing.selection_bias[i]));
  if (routing.groups_used < routing.groups)
    exclude_worse_groups(routing, selection, std::span(scratch + 2 * count, routing.groups));

  const std::span weights(out + routing.used, routing.used);
  for (int rank = 0; rank < routing.used; ++rank) {
    const size_t expert = take_best(selection);
    out[rank] = static_cast<float>(expert);
    weights[rank] = scores[expert];
  }
  const float total = routing.renormalize ? std::accumulate(weights.begin(), weights.end(), 1e-20F) : 1;
  for (float& weight : weights) weight = weight / total * routing.scale;
  for (int rank = 0; rank < routing.used && !routing.expert_scales.empty(); ++rank)
    weights[rank] *= routing.expert_scales[static_cast<size_t>(out[rank])];
}

}  // namespace

Router::Router(const Capacity& capacity, Carver& carver) {
  for (const Op& op : capacity.plan.ops) {
    if (const auto* route = std::get_if<Route>(&op))
      scratch_.stride = std::max(scratch_.stride, int64_t{2} * capacity.plan[route->logits].width + route->groups);
  }
  scratch_.data = carver.take<float>(capacity.threads * scratch_.stride);
}

void Router::run(const Context& context, const Route& route) const {
  const size_t count = context.plan[route.logits].width;
  context.pool.for_ranges(context.rows(route.out), 4, [&](int64_t begin, int64_t end, int thread) {
    for (int64_t row = begin; row < end; ++row)
      choose(route, {context[route.logits][row], count}, scratch_[thread], context[route.out][row]);
  });
}

}  // namespace sluice::cpu
