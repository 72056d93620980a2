#version 460
// Joins the segments of one head of one row, in order.

#include "common.glsl"
#include "attention_sparse.glsl"

void main() {
  const uint count = ceil_div(seen_keys(args.rows.at[GROUP.y].position), args.segment_keys);
  const uint head = GROUP.y * args.heads + GROUP.x;
  float largest = kLowest;
  for (uint segment = 0; segment < count; ++segment)
    largest = max(largest, args.partials.at[partial_start(head, segment) + kSize]);
  for (uint column = THREAD; column < kSize; column += kThreads) {
    precise vec2 sums = vec2(0);
    for (uint segment = 0; segment < count; ++segment) {
      const uint first = partial_start(head, segment);
      sums += exp(args.partials.at[first + kSize] - largest) *
              vec2(args.partials.at[first + column], args.partials.at[first + kSize + 1]);
    }
    args.target.at[head * kSize + column] = sums.x / sums.y;
  }
}
