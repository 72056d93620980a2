#version 460
// Normalises, rotates and delivers one head of one token: a query, a key or a value.

#include "common.glsl"
#include "cache.glsl"
#include "reduce.glsl"

layout(constant_id = 2) const uint kSize = 8;
layout(constant_id = 3) const uint kKeyHadamard = 0;
layout(constant_id = 4) const uint kValueHadamard = 0;
layout(constant_id = 5) const uint kQueryPeriod = 0;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats source;
  Floats queries;
  Rows rows;
  Address keys;
  Address values;
  Words2 turns;  // of each pair at position 1, as a 64-bit fraction; and then the axis of each
  Floats norms;  // for each kind of head: whether it has one, its epsilon, and its weights
  uint query_heads;
  uint kv_heads;
  uint key_format;
  uint value_format;
  uint normed;  // the elements that a norm covers, from the first
  uint first_turned;
  uint pairs;
  uint adjacent;
  float magnitude;
  float query_gain;
}
args;

shared float head[kSize];

#include "hadamard.glsl"

#include "direction.glsl"

void rotate(Row row) {
  for (uint pair = THREAD; pair < args.pairs; pair += kThreads) {
    const uvec2 turn = args.turns.at[pair];
    const uint position = position_of_pair(row, args.turns, args.pairs, pair);
    uint carried, unused;
    umulExtended(turn.x, position, carried, unused);
    const vec2 by = direction(turn.y * position + carried) * args.magnitude;
    const uint i = args.first_turned + (args.adjacent != 0 ? 2 * pair : pair);
    const uint j = i + (args.adjacent != 0 ? 1 : args.pairs);
    const vec2 x = vec2(head[i], head[j]);
    head[i] = x.x * by.x - x.y * by.y;
    head[j] = x.x * by.y + x.y * by.x;
  }
}

float nibble_of(float x, float factor) { return clamp(floor(fma(x, factor, 0.5)), -8, 7); }

// As plan/nibble_rounding.h. A thread takes a group.
void store_nibbles(Address to, uint row) {
  for (uint first = 32 * THREAD; first < kSize; first += 32 * kThreads) {
    float extreme = 0;
    [[dont_unroll]] for (uint i = first; i < first + 32; ++i) {
      // As bits, among which a NaN is the largest.
      if ((floatBitsToUint(head[i]) & 0x7fffffffu) > (floatBitsToUint(extreme) & 0x7fffffffu)) extreme = head[i];
    }
    float best_fit = 0;
    float best_factor = 0;
    float scale = is_finite(extreme) ? 0 : extreme;
    [[dont_unroll]] for (uint trial = 0; trial < 3 && is_finite(extreme) && abs(extreme) >= 1.1920929e-7; ++trial) {
      const float factor = -(7.6 + 0.5 * float(trial)) / extreme;
      vec2 sums = vec2(0);  // of products, and of squares
      [[dont_unroll]] for (uint i = first; i < first + 32; ++i) {
        const float code = nibble_of(head[i], factor);
        sums += code * vec2(head[i], code);
      }
      if (sums.x * sums.x / sums.y <= best_fit) continue;
      best_fit = sums.x * sums.x / sums.y;
      best_factor = factor;
      scale = sums.x / sums.y;
    }
    const uint start = row * kSize + first;
    [[dont_unroll]] for (uint octet = 0; octet < 4; ++octet) {
      uint codes = 0;
      [[dont_unroll]] for (uint i = 0; i < 8; ++i)
        codes |= (uint(nibble_of(head[first + 8 * octet + i], best_factor) + 8) & 15) << i % 4 * 8 + i / 4 * 4;
      Words(to).at[start / 8 + octet] = codes;
    }
    Floats(to).at[kPageTokens * kSize / 8 + start / 32] = scale;
  }
}

void store(Address to, uint format, uint row) {
  if (kKeyHadamard + kValueHadamard != 0 && format == kCacheQ4) {
    store_nibbles(to, row);
    return;
  }
  for (uint four = THREAD; four < kSize / 4; four += kThreads) {
    const vec4 x = vec4(head[4 * four], head[4 * four + 1], head[4 * four + 2], head[4 * four + 3]);
    const uint index = row * (kSize / 4) + four;
    if (format == kCacheF16) {
      Words2(to).at[index] = uvec2(to_halves(x.xy), to_halves(x.zw));
    } else if (format == kCacheBF16) {
      Words2(to).at[index] = uvec2(to_brain_float(x.x) | to_brain_float(x.y) << 16,
                                   to_brain_float(x.z) | to_brain_float(x.w) << 16);
    } else {
      uint largest = 0;  // as bits, among which a NaN is the largest
      [[dont_unroll]] for (uint i = 0; i < 32; ++i)
        largest = max(largest, floatBitsToUint(head[four / 8 * 32 + i]) & 0x7fffffffu);
      const float scale = uintBitsToFloat(largest) / 127;
      const uvec4 codes = uvec4(roundEven(scale > 0 ? x / scale : vec4(0)) + 128) << uvec4(0, 8, 16, 24);
      Words(to).at[index] = codes.x | codes.y | codes.z | codes.w;
      if (four % 8 == 0) Floats(to).at[kPageTokens * kSize / 4 + index / 8] = scale;
    }
  }
}

void main() {
  const uint kQuery = 0, kKey = 1, kValue = 2;
  const uint kind = GROUP.x < args.query_heads ? kQuery : GROUP.x < args.query_heads + args.kv_heads ? kKey : kValue;
  const Row row = args.rows.at[GROUP.y];
  const uint norm = kind * (args.normed + 2);
  const bool normalises = args.norms.at[norm] != 0;
  const uint page = kind == kQuery ? 0 : page_of(args.tables, row.sequence, row.position / kPageTokens);

  float squares = 0;
  for (uint i = THREAD; i < kSize; i += kThreads) {
    const float x = args.source.at[(GROUP.y * gl_NumWorkGroups.x + GROUP.x) * kSize + i];
    head[i] = x;
    if (i < args.normed) squares = fma(x, x, squares);
  }
  if (normalises) {
    const float factor = inversesqrt(group_sum(squares) / float(args.normed) + args.norms.at[norm + 1]);
    for (uint i = THREAD; i < args.normed; i += kThreads) head[i] = head[i] * factor * args.norms.at[norm + 2 + i];
  }
  barrier();
  if (kind != kValue) rotate(row);
  barrier();

  if (kKeyHadamard + kValueHadamard != 0) transform_head(kind == kValue ? kValueHadamard : kKeyHadamard);

  if (kind == kQuery) {
    const float scale = kQueryPeriod != 0 ? 1 + args.query_gain * log(float(1 + row.rope_position / max(kQueryPeriod, 1))) : 1;
    for (uint i = THREAD; i < kSize; i += kThreads)
      args.queries.at[(GROUP.y * args.query_heads + GROUP.x) * kSize + i] = head[i] * scale;
    return;
  }
  const uint format = kind == kKey ? args.key_format : args.value_format;
  const uint index = (GROUP.x - args.query_heads) % args.kv_heads;
  store(head_address(kind == kKey ? args.keys : args.values, format, kSize, args.kv_heads, page, index), format,
        row.position % kPageTokens);
}
