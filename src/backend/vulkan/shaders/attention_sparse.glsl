// What the shaders of attention to chosen blocks share. The keys that a token sees are numbered from 0: those of its
// chosen blocks, and then the last ones.

#include "cache.glsl"

layout(constant_id = 2) const uint kKeyFormat = 0;
layout(constant_id = 3) const uint kValueFormat = 0;
layout(constant_id = 4) const uint kSize = 16;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats4 queries;
  Floats numbers;
  Floats target;
  Floats partials;  // for each row, head and segment: the values' weighted sum, the largest score, and the weights' sum
  Rows rows;
  Address keys;
  Address values;
  uint heads;
  uint kv_heads;
  uint block;
  uint count;     // of chosen blocks
  uint segments;  // that a token's keys are cut into; with 1 the result goes straight to the target
  uint segment_keys;
  float scale;
}
args;

uint complete_keys(uint position) { return (position + 1) / args.block * args.block; }
uint chosen_keys(uint position) { return min(complete_keys(position), args.count * args.block); }
uint seen_keys(uint position) { return chosen_keys(position) + position + 1 - complete_keys(position); }
uint partial_start(uint head, uint segment) { return (head * args.segments + segment) * (kSize + 2); }
