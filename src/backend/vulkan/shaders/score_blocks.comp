#version 460
// A thread scores a block at a time.

#include "common.glsl"
#include "select_blocks.glsl"

layout(constant_id = 2) const uint kSize = 16;
layout(constant_id = 3) const uint kHeadsAtOnce = 1;  // divides the heads

void main() {
  const uint complete = complete_blocks();
  if (complete <= args.wanted) return;
  const uint sequence = args.rows.at[own_row()].sequence;
  for (uint number = gl_GlobalInvocationID.x; number < complete; number += gl_NumWorkGroups.x * kThreads) {
    const uint position = (number + 1) * args.block - 1;
    const Address keys =
        head_address(args.keys, kCacheF16, kSize, 1, page_of(args.tables, sequence, position / kPageTokens), 0);
    precise float score = 0;
    for (uint head = own_row() * args.heads; head < (own_row() + 1) * args.heads; head += kHeadsAtOnce) {
      float products[kHeadsAtOnce];
      [[unroll]] for (uint i = 0; i < kHeadsAtOnce; ++i) products[i] = 0;
      for (uint octet = 0; octet < kSize / 8; ++octet) {
        vec4 low, high;
        read_octet(keys, kCacheF16, kSize, position % kPageTokens, octet, low, high);
        [[unroll]] for (uint i = 0; i < kHeadsAtOnce; ++i) {
          const uint first = (head + i) * (kSize / 4) + 2 * octet;
          products[i] = add_products(high, args.queries.at[first + 1], add_products(low, args.queries.at[first], products[i]));
        }
      }
      [[unroll]] for (uint i = 0; i < kHeadsAtOnce; ++i) score += max(products[i], 0);
    }
    args.scores.at[GROUP.y * args.score_pitch + number] = floatBitsToUint(score) & 0x7fffffffu;
  }
}
