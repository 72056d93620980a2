// What the attention shaders share. A line is one query head of one token. A workgroup's lines share a KV head, and go
// token after token through consecutive rows of one sequence. Keys come in tiles at absolute positions, and a tile that
// a line cannot see leaves it exactly as it was, so its neighbours change none of its bits.

#include "cache.glsl"

layout(constant_id = 2) const uint kKeyFormat = 0;
layout(constant_id = 3) const uint kValueFormat = 0;
layout(constant_id = 4) const uint kSize = 16;       // of a query, and of a row in either slot
layout(constant_id = 5) const uint kValueSize = 16;  // the part of a row that is the value
layout(constant_id = 6) const uint kLines = 16;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats4 queries;
  Address target;
  // For each row, head and segment: the values' weighted sum, the largest score, and the weights' sum.
  CoherentFloats segments;
  Words tickets;  // for each row and head, the segments that are done; 0 between dispatches
  Rows rows;
  Address keys;
  Address values;
  Address sinks;
  uint heads;
  uint kv_heads;
  uint first_row;
  uint row_count;
  uint window;
  uint last_of_run;  // a position that all lines see, even from before it; 0 if attention is causal
  uint most_segments;  // that a token's keys are cut into; 0: they are not cut
  float scale;
  float softcap;
}
args;

const float kUnseen = kLowest;
const float kNoScoreYet = -1e37;

uint group_size() { return args.heads / args.kv_heads; }
uint first_key(uint position) { return args.window != 0 && position >= args.window ? position + 1 - args.window : 0; }
uint last_key(uint position) { return max(position, args.last_of_run); }

// Where a line's head is among those of all rows.
uint head_index(uint first_row, uint kv_head, uint line) {
  return (first_row + line / group_size()) * args.heads + kv_head * group_size() + line % group_size();
}

float score_of(float product, uint key, uint position) {
  if (key > last_key(position) || key < first_key(position)) return kUnseen;
  return args.softcap != 0 ? capped(product * args.scale, args.softcap) : product * args.scale;
}

float weight_of(float score, float largest) {
  return floatBitsToUint(score) == floatBitsToUint(kUnseen) ? 0 : exp(score - largest);
}

// What the sums so far are multiplied by when the largest score moves.
float decay(float before, float after) { return before == after ? 1 : exp(before - after); }

float with_sink(float total, float largest, uint head) {
  return present(args.sinks) ? total + exp(Floats(args.sinks).at[head % args.heads] - largest) : total;
}

// These follow from the token's own position alone.
uint pages_seen(uint position) { return position / kPageTokens - first_key(position) / kPageTokens + 1; }
uint segment_pages(uint position) { return ceil_div(pages_seen(position), args.most_segments); }
uint segment_start(uint head, uint segment) { return (head * args.most_segments + segment) * (kValueSize + 2); }
