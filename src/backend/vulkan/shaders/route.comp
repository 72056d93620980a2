#version 460
// The Route op, for one row.

#include "common.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const uint kExperts = 1;
layout(constant_id = 2) const uint kUsed = 1;
layout(constant_id = 3) const bool kByLogits = false;  // whether they are in the order of the selection scores

#include "choice.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats logits;
  Address selection_bias;
  Address expert_scales;
  Floats target;
  uint softmax;
  uint groups;
  uint groups_used;
  uint group_best;
  uint renormalizes;
  float scale;
}
args;

const float kWorst = -1e37;  // what is not a number counts as this, which still beats the excluded

shared float scores[kExperts];
shared float selection[kExperts];
shared float group_scores[kExperts];

void score() {
  float largest = kLowest;
  for (uint i = THREAD; i < kExperts; i += kThreads) {
    scores[i] = args.logits.at[GROUP.y * kExperts + i];
    largest = max(largest, scores[i]);
  }
  largest = args.softmax != 0 ? group_max(largest) : 0;
  float total = 0;
  for (uint i = THREAD; i < kExperts; i += kThreads) {
    scores[i] = args.softmax != 0 ? exp(scores[i] - largest) : sigmoid(scores[i]);
    total += scores[i];
  }
  total = args.softmax != 0 ? group_sum(total) : 1;
  for (uint i = THREAD; i < kExperts; i += kThreads) {
    scores[i] /= total;
    const float biased = scores[i] + (present(args.selection_bias) ? Floats(args.selection_bias).at[i] : 0);
    selection[i] = is_nan(biased) ? kWorst : max(biased, kWorst);
  }
  barrier();
}

bool beats(float score, uint index, float other, uint other_index) {
  return score > other || score == other && index < other_index;
}

void exclude_worse_groups() {
  const uint size = kExperts / args.groups;
  for (uint group = THREAD; group < args.groups; group += kThreads) {
    vec2 best = vec2(kLowest);
    for (uint i = group * size; i < (group + 1) * size; ++i)
      best = vec2(max(best.x, selection[i]), max(best.y, min(best.x, selection[i])));
    group_scores[group] = args.group_best == 2 ? best.x + best.y : best.x;
  }
  barrier();
  for (uint i = THREAD; i < kExperts; i += kThreads) {
    uint rank = 0;
    for (uint other = 0; other < args.groups; ++other)
      rank += beats(group_scores[other], other, group_scores[i / size], i / size) ? 1 : 0;
    if (rank >= args.groups_used) selection[i] = kLowest;
  }
  barrier();
}

void main() {
  score();
  if (args.groups_used < args.groups) exclude_worse_groups();
  for (uint i = THREAD; i < kExperts; i += kThreads)
    offer(i, key_of(kByLogits ? args.logits.at[GROUP.y * kExperts + i] : selection[i]));
  choose();
  for (uint rank = THREAD; rank < kUsed; rank += kThreads) {
    float total = 1e-20;
    for (uint other = 0; other < kUsed; ++other) total += scores[chosen[other]];
    const uint expert = chosen[rank];
    float weight = scores[expert] / (args.renormalizes != 0 ? total : 1) * args.scale;
    if (present(args.expert_scales)) weight *= Floats(args.expert_scales).at[expert];
    args.target.at[2 * GROUP.y * kUsed + rank] = float(expert);
    args.target.at[(2 * GROUP.y + 1) * kUsed + rank] = weight;
  }
}
