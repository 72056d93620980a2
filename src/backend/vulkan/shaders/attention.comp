#version 460
// Flash attention in plain F32 arithmetic, a page at a time: for a run of a prompt, or for a segment of a row's keys.

#include "common.glsl"
#include "attention.glsl"
#include "attention_merge.glsl"

// Whether the last workgroup of a head's segments merges them. kLines is then 1.
layout(constant_id = 7) const bool kMerges = false;

const uint kParts = kThreads / kPageTokens;  // threads that share a key
const uint kOctets = kValueSize / 8;
const uint kSlices = kThreads / kOctets > 16 ? 16 : kThreads / kOctets;  // threads that share an octet of the values
const uint kKeyTurns = (kSize / 8 + kParts - 1) / kParts;
const uint kValueTurns = (kPageTokens + kSlices - 1) / kSlices;
// The octets that a thread asks for at once. Those of the values are on their way while the keys are multiplied.
const uint kMostAhead = kThreads < 256 ? 1 : kLines == 1 ? 16 : 4;
const uint kKeysAhead = kKeyTurns < kMostAhead ? kKeyTurns : kMostAhead;
const uint kValuesAhead = kValueTurns < kMostAhead ? kValueTurns : kMostAhead;

shared vec4 queries[kLines * kSize / 4];
shared float exchange[8 * kThreads];  // parts of products, and in the end of a line's sums
shared float weights[kLines * kPageTokens];
shared float largest[kLines];
shared float decays[kLines];
shared float slice_totals[kSlices];
shared uint ticket;

uint lowest, highest;
uvec4 loaded_keys[kKeysAhead];
uvec4 loaded_values[kValuesAhead];

// Rows that no line sees may hold anything, so one that is seen stands in for them.
uint row_in_page(uint start, uint key) { return clamp(start + min(key, kPageTokens - 1), lowest, highest) - start; }

void load_keys(Address keys, uint start, uint first_turn) {
  [[unroll]] for (uint i = 0; i < kKeysAhead; ++i) {
    const uint octet = min((first_turn + i) * kParts + THREAD % kParts, kSize / 8 - 1);
    loaded_keys[i] = load_octet(keys, kKeyFormat, kSize, row_in_page(start, THREAD / kParts), octet);
  }
}

void load_values(Address values, uint start, uint first_turn) {
  [[unroll]] for (uint i = 0; i < kValuesAhead; ++i) {
    const uint row = row_in_page(start, (first_turn + i) * kSlices + THREAD / kOctets);
    loaded_values[i] = load_octet(values, kValueFormat, kSize, row, THREAD % kOctets);
  }
}

void stage_queries(uint first_row, uint kv_head, uint first_line, uint line_count) {
  [[dont_unroll]] for (uint i = THREAD; i < kLines * kSize / 4; i += kThreads) {
    const uint line = first_line + min(i / (kSize / 4), line_count - 1);
    queries[i] = args.queries.at[head_index(first_row, kv_head, line) * (kSize / 4) + i % (kSize / 4)];
  }
  if (THREAD < kLines) largest[THREAD] = kNoScoreYet;
  barrier();
}

void multiply_keys(Address keys, uint start) {
  float products[kLines];
  [[unroll]] for (uint line = 0; line < kLines; ++line) products[line] = 0;
  [[dont_unroll]] for (uint turn = 0; turn < kKeyTurns; turn += kKeysAhead) {
    if (turn > 0) load_keys(keys, start, turn);
    [[unroll]] for (uint i = 0; i < kKeysAhead; ++i) {
      const uint octet = (turn + i) * kParts + THREAD % kParts;
      if (kSize / 8 % (kKeysAhead * kParts) != 0 && octet >= kSize / 8) continue;
      vec4 low, high;
      widen_octet(loaded_keys[i], kKeyFormat, low, high);
      [[unroll]] for (uint line = 0; line < kLines; ++line) {
        const uint first = line * (kSize / 4) + 2 * octet;
        products[line] = add_products(high, queries[first + 1], add_products(low, queries[first], products[line]));
      }
    }
  }
  [[unroll]] for (uint line = 0; line < kLines; ++line) exchange[line * kThreads + THREAD] = products[line];
}

void weigh(uint page_start, uint first_line, uint position) {
  barrier();
  [[dont_unroll]] for (uint i = THREAD; i < kLines * kPageTokens; i += kThreads) {
    precise float product = 0;
    for (uint part = 0; part < kParts; ++part) product += exchange[i * kParts + part];
    const uint token = (first_line + i / kPageTokens) / group_size();
    weights[i] = score_of(product, page_start + i % kPageTokens, position + token);
  }
  barrier();
  if (THREAD < kLines) {
    vec4 fours = vec4(largest[THREAD]);
    for (uint key = 0; key < kPageTokens; key += 4) {
      const uint at = THREAD * kPageTokens + (key + 4 * THREAD) % kPageTokens;
      fours = max(fours, vec4(weights[at], weights[at + 1], weights[at + 2], weights[at + 3]));
    }
    const float most = max(max(fours.x, fours.y), max(fours.z, fours.w));
    decays[THREAD] = decay(largest[THREAD], most);
    largest[THREAD] = most;
  }
  barrier();
  [[dont_unroll]] for (uint i = THREAD; i < kLines * kPageTokens; i += kThreads)
    weights[i] = weight_of(weights[i], largest[i / kPageTokens]);
  barrier();
}

void merge_if_last(uint head, uint count) {
  memoryBarrierBuffer();
  barrier();
  if (THREAD == 0) ticket = atomicAdd(args.tickets.at[head], 1);
  barrier();
  if (ticket != count - 1) return;
  memoryBarrierBuffer();
  if (THREAD == 0) args.tickets.at[head] = 0;
  merge(head, count);
}

void main() {
  const uint kv_head = GROUP.x % args.kv_heads;
  const uint segment = GROUP.x / args.kv_heads;
  const uint first_row = args.first_row + GROUP.z;
  const uint first_line = GROUP.y * kLines;
  const uint line_count = min(kLines, args.row_count * group_size() - first_line);
  const Row row = args.rows.at[first_row];
  lowest = first_key(row.position + first_line / group_size());
  highest = last_key(row.position + (first_line + line_count - 1) / group_size());
  uint first_page = lowest / kPageTokens;
  uint end_page = highest / kPageTokens + 1;
  if (args.most_segments != 0) {
    first_page += segment * segment_pages(row.position);
    end_page = min(end_page, first_page + segment_pages(row.position));
    if (first_page >= end_page) return;
  }
  const bool is_whole = args.most_segments == 0 || kMerges && segment_count(row.position) == 1;
  uint page = page_of(args.tables, row.sequence, first_page);


  const uint octet = THREAD % kOctets;
  const uint slice = THREAD / kOctets;
  precise vec4 lows[kLines];
  precise vec4 highs[kLines];
  precise float totals[kLines];
  [[unroll]] for (uint line = 0; line < kLines; ++line) {
    lows[line] = vec4(0);
    highs[line] = vec4(0);
    totals[line] = 0;
  }
  for (uint index = first_page; index < end_page; ++index) {
    const uint start = index * kPageTokens;
    const Address keys = head_address(args.keys, kKeyFormat, kSize, args.kv_heads, page, kv_head);
    const Address values = head_address(args.values, kValueFormat, kSize, args.kv_heads, page, kv_head);
    load_keys(keys, start, 0);
    load_values(values, start, 0);
    if (index + 1 < end_page) page = page_of(args.tables, row.sequence, index + 1);
    if (index == first_page) stage_queries(first_row, kv_head, first_line, line_count);
    multiply_keys(keys, start);
    weigh(start, first_line, row.position);
    if (slice < kSlices) {
      [[unroll]] for (uint line = 0; line < kLines; ++line) {
        const float factor = decays[line];
        lows[line] *= factor;
        highs[line] *= factor;
        totals[line] *= factor;
      }
      [[dont_unroll]] for (uint turn = 0; turn < kValueTurns; turn += kValuesAhead) {
        if (turn > 0) load_values(values, start, turn);
        [[unroll]] for (uint i = 0; i < kValuesAhead; ++i) {
          const uint key = (turn + i) * kSlices + slice;
          if (kPageTokens % (kValuesAhead * kSlices) != 0 && key >= kPageTokens) continue;
          vec4 low, high;
          widen_octet(loaded_values[i], kValueFormat, low, high);
          [[unroll]] for (uint line = 0; line < kLines; ++line) {
            const float weight = weights[line * kPageTokens + key];
            lows[line] = fma(low, vec4(weight), lows[line]);
            highs[line] = fma(high, vec4(weight), highs[line]);
            totals[line] += weight;
          }
        }
      }
    }
  }

  // The sums shift down, so that there is one copy of this code and they can still stay in registers.
  [[dont_unroll]] for (uint line = 0; line < line_count; ++line) {
    barrier();
    [[unroll]] for (uint i = 0; i < 8; ++i) exchange[8 * THREAD + i] = i < 4 ? lows[0][i % 4] : highs[0][i % 4];
    if (octet == 0 && slice < kSlices) slice_totals[slice] = totals[0];
    [[unroll]] for (uint next = 1; next < kLines; ++next) {
      lows[next - 1] = lows[next];
      highs[next - 1] = highs[next];
      totals[next - 1] = totals[next];
    }
    barrier();
    const uint head = head_index(first_row, kv_head, first_line + line);
    [[dont_unroll]] for (uint column = THREAD; column < kValueSize; column += kThreads) {
      precise vec2 sums = vec2(0);
      for (uint i = 0; i < kSlices; ++i) sums += vec2(exchange[i * kValueSize + column], slice_totals[i]);
      if (is_whole) {
        deliver(head, column, sums, largest[line]);
        continue;
      }
      const uint first = segment_start(head, segment);
      args.segments.at[first + column] = sums.x;
      if (column < 2) args.segments.at[first + kValueSize + column] = column == 0 ? largest[line] : sums.y;
    }
  }
  if (kMerges && !is_whole) merge_if_last(head_index(first_row, kv_head, first_line), segment_count(row.position));
}
