#version 460
// Flash attention for a run of a prompt, on cooperative matrices. A subgroup has kM lines, whose queries and sums stay
// in its matrices. Which thread holds which element is the device's secret, so scores go through shared memory.

#include "common.glsl"
#include "coopmat.glsl"
#include "attention.glsl"

// The columns of the queries that stay in registers. The rest stay in shared memory.
layout(constant_id = 20) const uint kHeld = 16;

const uint kKeys = 32;  // a tile
const uint kOctets = kSize / 8;
const uint kPitch = kOctets + 1;  // pitches are odd, to spread the rows over the banks
const uint kScorePitch = kKeys / 4 + 1;
const uint kWeightPitch = kKeys / 8 + 1;
const uint kRestPitch = (kSize - kHeld) / 8 + 1;
const uint kSharers = kSubgroupSize / kM;  // threads to a line: 1, 2 or 4
const uint kSharedOctets = kKeys / 8 / kSharers;  // of a line's scores, for each of them
const uint kOwnOctets = (kKeys * kOctets + kThreads - 1) / kThreads;

shared uvec4 tile[kKeys * kPitch];  // of queries at first, and then of keys and of values in turn
shared uvec4 rest_of_queries[kHeld == kSize ? 1 : kLines * kRestPitch];
shared vec4 scores[kLines * kScorePitch];
shared uvec4 weights[kLines * kWeightPitch];
shared vec4 factors[kLines * kN / 4];  // each line's, repeated to make a matrix
shared float shares[kLines * kSharers];  // each thread's part of its line's largest score, and in the end of its total

uint kv_head, lowest, highest, sequence;
uvec4 loaded[kOwnOctets];

uint page_at(uint key) { return page_of(args.tables, sequence, min(key, highest) / kPageTokens); }

// Rows that no line sees may hold anything, so one that is seen stands in for them.
void load_tile(Address slot, uint format, uint page, uint start) {
  const Address head = head_address(slot, format, kSize, args.kv_heads, page, kv_head);
  [[unroll]] for (uint i = 0; i < kOwnOctets; ++i) {
    const uint index = min(i * kThreads + THREAD, kKeys * kOctets - 1);
    const uint row = clamp(start + index / kOctets, lowest, highest) % kPageTokens;
    if (format == kCacheF16) {
      loaded[i] = Words4(head).at[row * kOctets + index % kOctets];
    } else {
      vec4 low, high;
      read_octet(head, format, kSize, row, index % kOctets, low, high);
      loaded[i] = packed_halves(low, high);
    }
  }
}

void stage_tile() {
  barrier();
  [[unroll]] for (uint i = 0; i < kOwnOctets; ++i) {
    const uint index = i * kThreads + THREAD;
    if (index < kKeys * kOctets) tile[index / kOctets * kPitch + index % kOctets] = loaded[i];
  }
  barrier();
}

void spread(uint line, uint sharer, float factor) {
  for (uint i = sharer; i < kN / 4; i += kSharers) factors[line * (kN / 4) + i] = vec4(factor);
}

// score_of, for four keys from `first` on.
vec4 scores_of(vec4 products, uint first, uint position) {
  vec4 x = products * args.scale;
  if (args.softcap != 0) {
    [[dont_unroll]] for (uint i = 0; i < 4; ++i) x = vec4(x.yzw, capped(x.x, args.softcap));
  }
  const uvec4 places = first - first_key(position) + uvec4(0, 1, 2, 3);  // which wrap around for earlier keys
  return mix(x, vec4(kUnseen), greaterThan(places, uvec4(last_key(position) - first_key(position))));
}

// Later lines see more keys. They start from the last one back, and then the earlier half from the first one on, so
// that a processor with two workgroups has a long one and a short one.
uint block_of_lines() {
  const uint blocks = ceil_div(args.row_count * group_size(), kLines);
  return GROUP.y < blocks / 2 ? blocks - 1 - GROUP.y : GROUP.y - blocks / 2;
}

void main() {
  kv_head = GROUP.x;
  const uint first_line = block_of_lines() * kLines;
  const uint line_count = min(kLines, args.row_count * group_size() - first_line);
  const Row row = args.rows.at[args.first_row];
  sequence = row.sequence;
  lowest = first_key(row.position + first_line / group_size());
  highest = last_key(row.position + (first_line + line_count - 1) / group_size());
  const uint own_lines = gl_SubgroupID * kM;
  const uint line = own_lines + gl_SubgroupInvocationID % kM;
  const uint sharer = gl_SubgroupInvocationID / kM;
  const uint position = row.position + (first_line + min(line, line_count - 1)) / group_size();

  Left queries[kHeld / kK];
  [[dont_unroll]] for (uint first = 0; first < kLines; first += kKeys) {
    barrier();
    for (uint i = THREAD; i < kKeys * kOctets; i += kThreads) {
      const uint head = head_index(args.first_row, kv_head, first_line + min(first + i / kOctets, line_count - 1));
      const uint index = 2 * (head * kOctets + i % kOctets);
      const uvec4 octet = packed_halves(args.queries.at[index], args.queries.at[index + 1]);
      if (i % kOctets < kHeld / 8) {
        tile[i / kOctets * kPitch + i % kOctets] = octet;
      } else {
        rest_of_queries[(first + i / kOctets) * kRestPitch + i % kOctets - kHeld / 8] = octet;
      }
    }
    barrier();
    if (own_lines / kKeys * kKeys == first) {
      [[unroll]] for (uint k = 0; k < kHeld / kK; ++k)
        coopMatLoad(queries[k], tile, own_lines % kKeys * kPitch + k * kK / 8, kPitch, BY_ROWS);
    }
  }

  Sums sums[kValueSize / kN];
  [[unroll]] for (uint j = 0; j < kValueSize / kN; ++j) sums[j] = Sums(0);
  float largest = kNoScoreYet;
  precise float total = 0;  // of this thread's share of the keys
  uint page = page_at(lowest);
  load_tile(args.keys, kKeyFormat, page, lowest / kKeys * kKeys);
  for (uint start = lowest / kKeys * kKeys; start <= highest; start += kKeys) {
    stage_tile();
    load_tile(args.values, kValueFormat, page, start);
    page = page_at(start + kKeys);
    [[unroll]] for (uint j = 0; j < kKeys / kN; ++j) {
      Sums products = Sums(0);
      Right keys;
      [[unroll]] for (uint k = 0; k < kHeld / kK; ++k) {
        coopMatLoad(keys, tile, j * kN * kPitch + k * kK / 8, kPitch, BY_COLUMNS);
        products = coopMatMulAdd(queries[k], keys, products);
      }
      [[dont_unroll]] for (uint k = kHeld / kK; k < kSize / kK; ++k) {
        Left rest;
        coopMatLoad(rest, rest_of_queries, own_lines * kRestPitch + (k * kK - kHeld) / 8, kRestPitch, BY_ROWS);
        coopMatLoad(keys, tile, j * kN * kPitch + k * kK / 8, kPitch, BY_COLUMNS);
        products = coopMatMulAdd(rest, keys, products);
      }
      coopMatStore(products, scores, own_lines * kScorePitch + j * kN / 4, kScorePitch, BY_ROWS);
    }
    subgroupBarrier();
    vec4 own[2 * kSharedOctets];
    vec4 most = vec4(largest);
    [[unroll]] for (uint i = 0; i < 2 * kSharedOctets; ++i) {
      const uint four = 2 * (i / 2 * kSharers + sharer) + i % 2;
      own[i] = scores_of(scores[line * kScorePitch + four], start + 4 * four, position);
      most = max(most, own[i]);
    }
    shares[line * kSharers + sharer] = max(max(most.x, most.y), max(most.z, most.w));
    subgroupBarrier();
    const float before = largest;
    [[unroll]] for (uint i = 0; i < kSharers; ++i) largest = max(largest, shares[line * kSharers + i]);
    spread(line, sharer, decay(before, largest));
    total *= decay(before, largest);
    [[unroll]] for (uint octet = 0; octet < kSharedOctets; ++octet) {
      vec4 low, high;
      [[unroll]] for (uint i = 0; i < 4; ++i) {
        low[i] = weight_of(own[2 * octet][i], largest);
        high[i] = weight_of(own[2 * octet + 1][i], largest);
        total += low[i] + high[i];
      }
      // Scaled up, so that F16 keeps the small ones.
      weights[line * kWeightPitch + octet * kSharers + sharer] = packed_halves(low * 1024, high * 1024);
    }

    stage_tile();
    if (start + kKeys <= highest) load_tile(args.keys, kKeyFormat, page, start + kKeys);
    Sums decays;
    coopMatLoad(decays, factors, own_lines * (kN / 4), kN / 4, BY_ROWS);
    [[unroll]] for (uint j = 0; j < kValueSize / kN; ++j) sums[j] = sums[j] * decays;
    [[unroll]] for (uint k = 0; k < kKeys / kK; ++k) {
      Left weighing;
      coopMatLoad(weighing, weights, own_lines * kWeightPitch + k * kK / 8, kWeightPitch, BY_ROWS);
      [[unroll]] for (uint j = 0; j < kValueSize / kN; ++j) {
        Right values;
        coopMatLoad(values, tile, k * kK * kPitch + j * kN / 8, kPitch, BY_ROWS);
        sums[j] = coopMatMulAdd(weighing, values, sums[j]);
      }
    }
  }

  shares[line * kSharers + sharer] = total;
  subgroupBarrier();
  total = 0;
  for (uint i = 0; i < kSharers; ++i) total += shares[line * kSharers + i];
  const uint head = head_index(args.first_row, kv_head, first_line + line);
  const float factor = 1 / (1024 * with_sink(total, largest, head));
  [[unroll]] for (uint j = 0; j < kValueSize / kN; ++j) {
    coopMatStore(sums[j], scores, own_lines * kScorePitch, kScorePitch, BY_ROWS);
    subgroupBarrier();
    [[dont_unroll]] for (uint i = sharer; i < kN / 4 && line < line_count; i += kSharers)
      Floats4(args.target).at[(head * kValueSize + j * kN) / 4 + i] = scores[line * kScorePitch + i] * factor;
    subgroupBarrier();
  }
}
