#version 460
// The StoreBlockKeys op, for one head of one row. The key is the last.

#include "common.glsl"
#include "cache.glsl"
#include "direction.glsl"
#include "reduce.glsl"

layout(constant_id = 2) const uint kSize = 16;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats source;
  Floats queries;
  Rows rows;
  Address keys;
  Words2 turns;
  Floats query_norm;
  Floats key_norm;
  uint heads;
  uint block;
  uint pairs;
  uint adjacent;
  float magnitude;
  float query_epsilon;
  float key_epsilon;
}
args;

shared float head[kSize];

void normalize_and_rotate(Floats weights, float epsilon, Row row) {
  precise float squares = 0;
  for (uint i = THREAD; i < kSize; i += kThreads) squares = fma(head[i], head[i], squares);
  const float factor = inversesqrt(group_sum(squares) / kSize + epsilon);
  for (uint i = THREAD; i < kSize; i += kThreads) head[i] *= factor * weights.at[i];
  barrier();
  for (uint pair = THREAD; pair < args.pairs; pair += kThreads) {
    const uvec2 turn = args.turns.at[pair];
    const uint position = position_of_pair(row, args.turns, args.pairs, pair);
    uint carried, unused;
    umulExtended(turn.x, position, carried, unused);
    const vec2 by = direction(turn.y * position + carried) * args.magnitude;
    const uint i = args.adjacent != 0 ? 2 * pair : pair;
    const uint j = i + (args.adjacent != 0 ? 1 : args.pairs);
    const vec2 x = vec2(head[i], head[j]);
    head[i] = x.x * by.x - x.y * by.y;
    head[j] = x.x * by.y + x.y * by.x;
  }
  barrier();
}

Words cached_key(uint sequence, uint position) {
  const uint page = page_of(args.tables, sequence, position / kPageTokens);
  return Words(advanced(head_address(args.keys, kCacheF16, kSize, 1, page, 0), position % kPageTokens * kSize * 2));
}

// Two elements of the key of the token `back` positions before this one.
vec2 own_key(Row row, uint back, uint pair) {
  if (back > GROUP.y || args.rows.at[GROUP.y - back].run != row.run)
    return unpackHalf2x16(cached_key(row.sequence, row.position - back).at[pair]);
  const uint first = ((GROUP.y - back) * (args.heads + 1) + args.heads) * kSize + 2 * pair;
  return unpackHalf2x16(to_halves(vec2(args.source.at[first], args.source.at[first + 1])));
}

// The token `back` positions before this one, as far as RoPE goes. One in an image is in the same run.
Row earlier_row(Row row, uint back) {
  if (back <= GROUP.y && args.rows.at[GROUP.y - back].run == row.run) return args.rows.at[GROUP.y - back];
  row.rope_position -= back;
  return row;
}

void main() {
  const Row row = args.rows.at[GROUP.y];
  const bool is_query = GROUP.x < args.heads;
  const bool completes = (row.position + 1) % args.block == 0;
  const uint first = (GROUP.y * (args.heads + 1) + GROUP.x) * kSize;
  for (uint pair = THREAD; pair < kSize / 2; pair += kThreads) {
    precise vec2 x = vec2(args.source.at[first + 2 * pair], args.source.at[first + 2 * pair + 1]);
    if (!is_query && completes) {
      x = vec2(0);
      for (uint back = 0; back < args.block; ++back) x += own_key(row, back, pair);
      x /= float(args.block);
    }
    head[2 * pair] = x.x;
    head[2 * pair + 1] = x.y;
  }
  barrier();
  if (is_query) {
    normalize_and_rotate(args.query_norm, args.query_epsilon, row);
    for (uint i = THREAD; i < kSize; i += kThreads) args.queries.at[(GROUP.y * args.heads + GROUP.x) * kSize + i] = head[i];
    return;
  }
  if (completes) normalize_and_rotate(args.key_norm, args.key_epsilon, earlier_row(row, args.block - 1));
  for (uint pair = THREAD; pair < kSize / 2; pair += kThreads)
    cached_key(row.sequence, row.position).at[pair] = to_halves(vec2(head[2 * pair], head[2 * pair + 1]));
}
