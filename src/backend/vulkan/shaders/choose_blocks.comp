#version 460
// Finds the least score to keep a byte at a time (a radix select). A thread has a stretch of the row's scores.

#include "common.glsl"
#include "select_blocks.glsl"

shared uint counts[256];
shared uint least;  // its bytes so far
shared uint ties;   // how many to keep of the scores that have these
shared uvec2 stretch_counts[kThreads];

uint score(uint number) { return args.scores.at[GROUP.y * args.score_pitch + number]; }

void main() {
  const uint complete = complete_blocks();
  uint to = own_row() * args.wanted;
  if (complete <= args.wanted) {
    for (uint number = THREAD; number < args.wanted; number += kThreads) args.target.at[to + number] = number;
    return;
  }
  if (THREAD == 0) {
    least = 0;
    ties = args.wanted;
  }
  [[dont_unroll]] for (int shift = 24; shift >= 0; shift -= 8) {
    for (uint bin = THREAD; bin < 256; bin += kThreads) counts[bin] = 0;
    barrier();
    for (uint number = THREAD; number < complete; number += kThreads) {
      const uint digit = (score(number) ^ least) >> shift;
      if (digit < 256) atomicAdd(counts[digit], 1);
    }
    barrier();
    if (THREAD == 0) {
      uint digit = 255;
      for (; counts[digit] < ties; --digit) ties -= counts[digit];
      least |= digit << shift;
    }
    barrier();
  }

  const uint begin = THREAD * ceil_div(complete, kThreads);
  const uint end = min(complete, begin + ceil_div(complete, kThreads));
  uvec2 own = uvec2(0);  // the higher scores, and the ties
  for (uint number = begin; number < end; ++number) own += uvec2(score(number) > least, score(number) == least);
  stretch_counts[THREAD] = own;
  barrier();
  uvec2 before = uvec2(0);
  for (uint thread = 0; thread < THREAD; ++thread) before += stretch_counts[thread];
  to += before.x + min(before.y, ties);
  for (uint number = begin; number < end; ++number) {
    if (score(number) > least || score(number) == least && before.y++ < ties) args.target.at[to++] = number;
  }
}
