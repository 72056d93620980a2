#version 460
// Some heads of one KV head, for a segment of one row's keys. A thread scores one key of each tile, and adds up one
// octet of the values.

#include "common.glsl"
#include "attention_sparse.glsl"

layout(constant_id = 5) const uint kLines = 1;  // heads, which divide those of a KV head

shared vec4 queries[kLines * kSize / 4];
shared uvec2 places[kThreads];  // a key's page, and its row there
shared float weights[kLines * kThreads];
shared float largest[kLines];
shared float decays[kLines];

void score_key(uint kv_head, uvec2 place) {
  const Address keys = head_address(args.keys, kKeyFormat, kSize, args.kv_heads, place.x, kv_head);
  float products[kLines];
  [[unroll]] for (uint line = 0; line < kLines; ++line) products[line] = 0;
  for (uint octet = 0; octet < kSize / 8; ++octet) {
    vec4 low, high;
    read_octet(keys, kKeyFormat, kSize, place.y, octet, low, high);
    [[unroll]] for (uint line = 0; line < kLines; ++line) {
      const uint first = line * (kSize / 4) + 2 * octet;
      products[line] = add_products(high, queries[first + 1], add_products(low, queries[first], products[line]));
    }
  }
  [[unroll]] for (uint line = 0; line < kLines; ++line) weights[line * kThreads + THREAD] = products[line] * args.scale;
}

void weigh(uint keys) {
  barrier();
  if (THREAD < kLines) {
    float most = largest[THREAD];
    for (uint key = 0; key < keys; ++key) most = max(most, weights[THREAD * kThreads + key]);
    decays[THREAD] = exp(largest[THREAD] - most);
    largest[THREAD] = most;
  }
  barrier();
  [[unroll]] for (uint line = 0; line < kLines; ++line)
    weights[line * kThreads + THREAD] = exp(weights[line * kThreads + THREAD] - largest[line]);
  barrier();
}

void main() {
  const Row row = args.rows.at[GROUP.y];
  const uint first_head = GROUP.y * args.heads + GROUP.x * kLines;
  const uint kv_head = GROUP.x * kLines / (args.heads / args.kv_heads);
  const uint chosen = chosen_keys(row.position);
  const uint begin = GROUP.z * args.segment_keys;
  const uint end = min(begin + args.segment_keys, seen_keys(row.position));
  if (begin >= end) return;
  for (uint i = THREAD; i < kLines * kSize / 4; i += kThreads) queries[i] = args.queries.at[first_head * (kSize / 4) + i];
  if (THREAD < kLines) largest[THREAD] = -1e37;

  precise vec4 lows[kLines];
  precise vec4 highs[kLines];
  precise float totals[kLines];
  [[unroll]] for (uint line = 0; line < kLines; ++line) {
    lows[line] = vec4(0);
    highs[line] = vec4(0);
    totals[line] = 0;
  }
  for (uint first = begin; first < end; first += kThreads) {
    const uint keys = min(kThreads, end - first);
    const uint key = min(first + THREAD, end - 1);
    uint position = complete_keys(row.position) + key - chosen;
    if (key < chosen) position = uint(args.numbers.at[GROUP.y * args.count + key / args.block]) * args.block + key % args.block;
    barrier();
    places[THREAD] = uvec2(page_of(args.tables, row.sequence, position / kPageTokens), position % kPageTokens);
    score_key(kv_head, places[THREAD]);
    weigh(keys);
    [[unroll]] for (uint line = 0; line < kLines; ++line) {
      lows[line] *= decays[line];
      highs[line] *= decays[line];
      totals[line] *= decays[line];
    }
    for (uint i = 0; i < keys && THREAD < kSize / 8; ++i) {
      vec4 low, high;
      read_octet(head_address(args.values, kValueFormat, kSize, args.kv_heads, places[i].x, kv_head), kValueFormat, kSize,
                 places[i].y, THREAD, low, high);
      [[unroll]] for (uint line = 0; line < kLines; ++line) {
        const float weight = weights[line * kThreads + i];
        lows[line] = fma(low, vec4(weight), lows[line]);
        highs[line] = fma(high, vec4(weight), highs[line]);
        totals[line] += weight;
      }
    }
  }

  if (THREAD >= kSize / 8) return;
  [[unroll]] for (uint line = 0; line < kLines; ++line) {
    const uint partial = partial_start(first_head + line, GROUP.z);
    [[unroll]] for (uint i = 0; i < 8; ++i) {
      const float sum = i < 4 ? lows[line][i % 4] : highs[line][i % 4];
      if (args.segments == 1) {
        args.target.at[(first_head + line) * kSize + 8 * THREAD + i] = sum / totals[line];
      } else {
        args.partials.at[partial + 8 * THREAD + i] = sum;
      }
    }
    if (args.segments == 1 || THREAD != 0) continue;
    args.partials.at[partial + kSize] = largest[line];
    args.partials.at[partial + kSize + 1] = totals[line];
  }
}
