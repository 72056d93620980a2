#version 460
// Finishes one output's draw. Where it cuts tokens, the summaries narrow them to a list of candidates, in no order.
// Every sum over that list is an integer, so its order changes nothing.

#include "common.glsl"
#include "sample.glsl"

const uint kOk = 0, kNotFinite = 1, kNothingAllowed = 2;
const float kWholeMass = 2147483648.0;

shared uint histogram[kThreads];  // there are 256
shared uint sixteenths[16];
shared uvec2 found;
shared uint counter;
shared uint carries;
shared uint live_chunks[kThreads];
shared uint live_count;

uint chunks;
float largest;
float mass_unit;
float least;  // the smallest logit that is still kept
float most;   // and the largest
float expected_depth;  // of a kept logit below `largest`

vec4 summary(uint chunk) { return args.summaries.at[GROUP.y * chunks + chunk]; }
uint candidate(uint index) { return args.candidates.at[GROUP.y * args.vocabulary + index]; }
float logit_of(uint token) { return args.logits.at[GROUP.y * args.vocabulary + token]; }
bool is_kept(float logit) { return logit >= least && logit <= most; }
uint mass_of(float logit) { return is_kept(logit) ? uint(exp(logit - largest) * mass_unit + 0.5) : 0; }

float nearness(float logit) {
  precise float gap = largest - logit - expected_depth;
  return -abs(gap);
}

// Integers in the order of the floats, with both zeros the same.
uint ordered(float x) {
  const uint bits = floatBitsToUint(x);
  return bits > 0x80000000u ? ~bits : bits | 0x80000000u;
}
float unordered(uint key) { return uintBitsToFloat(key >= 0x80000000u ? key & 0x7fffffffu : ~key); }

// What `cut` ranks, and what each weighs.
const uint kCountChunks = 0, kCountLogits = 1, kWeighLogits = 2, kWeighNearness = 3;

// The largest value such that those from it up weigh `target`, or kDropped. It is found a byte at a time.
float cut(uint count, uint kind, uint target) {
  uint prefix = 0;
  [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
    histogram[THREAD] = 0;
    barrier();
    if (THREAD == 0) found = uvec2(kThreads, 0);
    for (uint i = THREAD; i < count; i += kThreads) {
      const float logit = kind == kCountChunks ? summary(i).z : logit_of(candidate(i));
      const uint key = ordered(kind == kWeighNearness ? nearness(logit) : logit) >> shift;
      if (key >> 8 == prefix) atomicAdd(histogram[key & 255], kind >= kWeighLogits ? mass_of(logit) : 1);
    }
    barrier();
    uint above = 0;
    for (uint i = THREAD + 1; i % 16 != 0; ++i) above += histogram[i];
    const uint own = histogram[THREAD];
    if (THREAD % 16 == 0) sixteenths[THREAD / 16] = above + own;
    barrier();
    for (uint i = THREAD / 16 + 1; i < 16; ++i) above += sixteenths[i];
    if (above < target && above + own >= target) found = uvec2(THREAD, above);
    barrier();
    const uvec2 next = found;
    if (next.x == kThreads) return kDropped;
    prefix = prefix << 8 | next.x;
    target -= next.y;
  }
  return unordered(prefix);
}

// Lists the tokens from `least` up.
uint collect() {
  if (THREAD == 0) counter = 0;
  for (uint first = 0; first < chunks; first += kThreads) {
    if (THREAD == 0) live_count = 0;
    barrier();
    if (first + THREAD < chunks && summary(first + THREAD).z >= least)
      live_chunks[atomicAdd(live_count, 1)] = first + THREAD;
    barrier();
    for (uint i = 0; i < live_count; ++i) {
      const uint token = live_chunks[i] * kChunkTokens + THREAD;
      const float logit = token < args.vocabulary ? logit_of(token) : kDropped;
      if (logit >= least && logit > kDropped)
        args.candidates.at[GROUP.y * args.vocabulary + atomicAdd(counter, 1)] = token;
    }
    memoryBarrierBuffer();
    barrier();
  }
  return counter;
}

uint mass_of_candidates(uint count) {
  barrier();
  if (THREAD == 0) counter = 0;
  barrier();
  uint own = 0;
  for (uint i = THREAD; i < count; i += kThreads) own += mass_of(logit_of(candidate(i)));
  atomicAdd(counter, own);
  barrier();
  return counter;
}

// The sum of exp(logit - largest) over the kept candidates, each times its depth if asked. It has 64 bits, so that the
// least likely still count.
float fine_sum(uint count, bool of_depths) {
  barrier();
  if (THREAD == 0) counter = carries = 0;
  barrier();
  uvec2 own = uvec2(0);
  for (uint i = THREAD; i < count; i += kThreads) {
    const float logit = logit_of(candidate(i));
    const float depth = min(largest - logit, 64);
    if (is_kept(logit)) own = advanced(own, uint(exp(-depth) * (of_depths ? depth : 1) * kWholeMass + 0.5));
  }
  const uint before = atomicAdd(counter, own.x);
  atomicAdd(carries, advanced(own, before).y);
  barrier();
  return 2 * float(carries) + float(counter) / kWholeMass;
}

// Of the logits that are not dropped. Each thread takes fixed tokens, so these sums too have one order.
float standard_deviation() {
  const float kDeepest = 1e15;  // so that the squares stay finite
  float count = 0;
  float sum = 0;
  for (uint token = THREAD; token < args.vocabulary; token += kThreads) {
    if (logit_of(token) == kDropped) continue;
    count += 1;
    sum += min(largest - logit_of(token), kDeepest);
  }
  count = group_sum(count);
  const float mean = group_sum(sum) / count;
  float squares = 0;
  for (uint token = THREAD; token < args.vocabulary; token += kThreads) {
    if (logit_of(token) == kDropped) continue;
    const float deviation = min(largest - logit_of(token), kDeepest) - mean;
    squares += deviation * deviation;
  }
  return sqrt(group_sum(squares) / count);
}

uint share_of(float whole, float share) { return max(uint(ceil(share * whole)), 1); }

void keep_typical(uint count, float p) {
  const float mass = fine_sum(count, false);
  expected_depth = fine_sum(count, true) / mass;
  mass_unit = kWholeMass / mass;
  const float edge = cut(count, kWeighNearness, share_of(kWholeMass, p));
  vec2 ends = vec2(kDropped);  // the largest, and the smallest negated
  for (uint i = THREAD; i < count; i += kThreads) {
    const float logit = logit_of(candidate(i));
    if (is_kept(logit) && nearness(logit) >= edge) ends = max(ends, vec2(logit, -logit));
  }
  most = largest = group_max(ends.x);
  least = -group_max(ends.y);
}

void exclude_top_choices(uint count, float threshold) {
  const float least_odds = threshold * fine_sum(count, false);
  float smallest = most;
  for (uint i = THREAD; i < count; i += kThreads) {
    const float logit = logit_of(candidate(i));
    if (is_kept(logit) && exp(logit - largest) >= least_odds) smallest = min(smallest, logit);
  }
  most = -group_max(-smallest);
}

float min_p_cut(float p) { return p >= 1 ? largest : p > 0 ? largest + min(log(p), 0) : kDropped; }

vec2 draw_with_cuts(Output draw) {
  float mass = 0;
  for (uint chunk = THREAD; chunk < chunks; chunk += kThreads) {
    const vec4 own = summary(chunk);
    if (own.z > kDropped) mass += own.w * exp(own.z - largest);
  }
  mass = group_sum(mass);
  const bool has_top_k = draw.top_k > 0 && draw.top_k < args.vocabulary;
  // Without a filter before top-p, the summaries give its total, and only what it and min-p may keep need be listed.
  const bool lists_all_kept = has_top_k || draw.top_n_sigma > 0 || draw.typical_p < 1;
  most = largest;
  least = lists_all_kept ? kDropped : min_p_cut(draw.min_p);
  if (draw.top_n_sigma > 0) least = largest - min(draw.top_n_sigma, 1e15) * standard_deviation();
  // The k-th largest logit is no smaller than the k-th largest of the chunks' own.
  if (has_top_k) least = max(least, cut(chunks, kCountChunks, draw.top_k));
  if (!lists_all_kept && draw.top_p < 1) {
    // All the tokens below this hold less than top-p leaves out.
    least = max(least, largest + log(mass * (1 - draw.top_p) / float(2 * args.vocabulary)));
  }
  const uint count = collect();
  if (has_top_k) least = max(least, cut(count, kCountLogits, draw.top_k));
  if (draw.typical_p < 1) {
    keep_typical(count, draw.typical_p);
    mass = fine_sum(count, false);
  }
  if (draw.top_p < 1) {
    mass_unit = kWholeMass / (lists_all_kept ? min(mass, float(count)) : mass);
    const float whole = lists_all_kept ? float(mass_of_candidates(count)) : kWholeMass;
    least = max(least, cut(count, kWeighLogits, share_of(whole, draw.top_p)));
  }
  least = max(least, min_p_cut(draw.min_p));
  if ((draw.flags & kXtcStrikes) != 0) exclude_top_choices(count, draw.xtc_threshold);

  vec2 best = vec2(kDropped, 0);
  for (uint i = THREAD; i < count; i += kThreads) {
    const uint token = candidate(i);
    const float logit = logit_of(token);
    if (is_kept(logit)) best = better(best, vec2(draw.temperature > 0 ? noisy_score(draw, logit, token) : logit, float(token)));
  }
  return group_best(best);
}

void main() {
  const Output draw = args.outputs.at[GROUP.y];
  chunks = ceil_div(args.vocabulary, kChunkTokens);
  vec2 best = vec2(kDropped, 0);
  float faults = 0;
  for (uint chunk = THREAD; chunk < chunks; chunk += kThreads) {
    const vec4 own = summary(chunk);
    best = better(best, own.xy);
    if (own.w < 0) faults = 1;
  }
  uvec2 result = uvec2(kOk, 0);
  if (group_max(faults) != 0) {
    result.x = kNotFinite;
  } else if ((draw.flags & kDraws) != 0) {
    best = group_best(best);
    largest = best.x;
    if (largest > kDropped && cuts(draw)) best = draw_with_cuts(draw);
    result = largest > kDropped ? uvec2(kOk, uint(best.y)) : uvec2(kNothingAllowed, 0);
  }
  if (THREAD != 0) return;
  args.results.at[GROUP.y] = result;
  if ((draw.flags & kDrawsLast) != 0) args.last_drawn.at[draw.sequence] = result.y;
}
