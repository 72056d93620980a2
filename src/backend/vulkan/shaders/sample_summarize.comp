#version 460
// Delivers, adjusts and summarises one chunk of one output's logits. That settles a draw which cuts no tokens.

#include "common.glsl"
#include "sample.glsl"

const uint kOwn = kChunkTokens / kThreads;

shared uint occurrences[kChunkTokens];
shared float biases[kChunkTokens];
shared float deductions[kChunkTokens];

// The index of the first tally from `token` on.
uint first_tally(Output draw, uint token) {
  uint low = 0;
  for (uint high = draw.tally_count; low < high;) {
    const uint middle = (low + high) / 2;
    if (args.description.at[draw.tallies + 3 * middle] < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

void gather_adjustments(Output draw, uint first) {
  for (uint i = THREAD; i < kChunkTokens; i += kThreads) {
    occurrences[i] = 0;
    biases[i] = 0;
    deductions[i] = 0;
  }
  barrier();
  for (uint i = THREAD; i < draw.recent_count; i += kThreads) {
    const uint token = args.description.at[draw.recent + i];
    const uint within = (int(token) < 0 ? args.last_drawn.at[draw.sequence] : token) - first;
    if (within < kChunkTokens) atomicAdd(occurrences[within], 1);
  }
  for (uint i = THREAD; i < draw.bias_count; i += kThreads) {
    const uint within = args.description.at[draw.biases + 2 * i] - first;
    if (within < kChunkTokens) biases[within] = uintBitsToFloat(args.description.at[draw.biases + 2 * i + 1]);
  }
  for (uint i = first_tally(draw, first) + THREAD; i < draw.tally_count; i += kThreads) {
    const uint tally = draw.tallies + 3 * i;
    const uint within = args.description.at[tally] - first;
    if (within >= kChunkTokens) break;
    atomicAdd(occurrences[within], args.description.at[tally + 1]);
    deductions[within] = uintBitsToFloat(args.description.at[tally + 2]);
  }
  barrier();
}

float adjusted(Output draw, float logit, uint within) {
  if (floatBitsToUint(biases[within]) == 0xff800000u) return kDropped;
  logit += biases[within];
  if (occurrences[within] != 0) {
    logit = logit > 0 ? logit / draw.repeat_penalty : logit * draw.repeat_penalty;
    logit -= float(occurrences[within]) * draw.frequency_penalty + draw.presence_penalty;
  }
  return clamp(logit - deductions[within], kDropped, -kDropped);
}

void main() {
  const Output draw = args.outputs.at[GROUP.y];
  const uint first = GROUP.x * kChunkTokens;
  const uint row = GROUP.y * args.vocabulary;
  const bool adjusts = draw.recent_count + draw.bias_count + draw.tally_count != 0;
  if (adjusts) gather_adjustments(draw, first);

  float logits[kOwn];
  [[unroll]] for (uint i = 0; i < kOwn; ++i)
    logits[i] = args.logits.at[row + min(first + i * kThreads + THREAD, args.vocabulary - 1)];
  const bool noisy = (draw.flags & kDraws) != 0 && draw.temperature > 0 && !cuts(draw);
  vec2 best = vec2(kDropped, 0);
  float largest = kDropped;
  float mass = 0;
  [[unroll]] for (uint i = 0; i < kOwn; ++i) {
    const uint token = first + i * kThreads + THREAD;
    float logit = kDropped;
    if (token >= args.gap_begin && token < args.gap_end) {
      args.logits.at[row + token] = kDropped;
    } else if (token < args.vocabulary) {
      logit = logits[i];
      if ((draw.flags & kKeepsLogits) != 0) args.kept_logits.at[row + token] = logit;
      if (!is_finite(logit)) {
        mass = -1e6;
        logit = kDropped;
      }
      if (adjusts) logit = adjusted(draw, logit, token - first);
      if (draw.mask != 0 && (args.description.at[draw.mask + token / 32] >> token % 32 & 1) == 0) logit = kDropped;
      if (adjusts || draw.mask != 0) args.logits.at[row + token] = logit;
    }
    logits[i] = logit;
    largest = max(largest, logit);
    if (logit > kDropped) best = better(best, vec2(noisy ? noisy_score(draw, logit, token) : logit, float(token)));
  }
  if ((draw.flags & kDraws) != 0) best = group_best(best);
  if (cuts(draw)) {
    largest = best.x;
    [[unroll]] for (uint i = 0; i < kOwn; ++i) mass += logits[i] > kDropped ? exp(logits[i] - largest) : 0;
  }
  mass = group_sum(mass);
  if (THREAD == 0) args.summaries.at[GROUP.y * gl_NumWorkGroups.x + GROUP.x] = vec4(best, largest, mass);
}
