#version 460
// Flash attention in plain F32 arithmetic, a page at a time: for a run of a prompt, or for a segment of a row's keys.

#include "common.glsl"
#include "attention.glsl"

const uint kParts = kThreads / kPageTokens;  // threads that share a key
const uint kOctets = kValueSize / 8;
const uint kSlices = kThreads / kOctets > 16 ? 16 : kThreads / kOctets;  // threads that share an octet of the values

shared vec4 queries[kLines * kSize / 4];
shared float exchange[8 * kThreads];  // parts of products, and in the end of a line's sums
shared float weights[kLines * kPageTokens];
shared float largest[kLines];
shared float decays[kLines];
shared float slice_totals[kSlices];

void multiply_keys(Address keys, uint row) {
  float products[kLines];
  [[unroll]] for (uint line = 0; line < kLines; ++line) products[line] = 0;
  for (uint octet = THREAD % kParts; octet < kSize / 8; octet += kParts) {
    vec4 low, high;
    read_octet(keys, kKeyFormat, kSize, row, octet, low, high);
    [[unroll]] for (uint line = 0; line < kLines; ++line) {
      const uint first = line * (kSize / 4) + 2 * octet;
      products[line] = add_products(high, queries[first + 1], add_products(low, queries[first], products[line]));
    }
  }
  [[unroll]] for (uint line = 0; line < kLines; ++line) exchange[line * kThreads + THREAD] = products[line];
}

void weigh(uint page_start, uint first_line, uint position) {
  barrier();
  [[dont_unroll]] for (uint i = THREAD; i < kLines * kPageTokens; i += kThreads) {
    float product = 0;
    for (uint part = 0; part < kParts; ++part) product += exchange[i * kParts + part];
    const uint token = (first_line + i / kPageTokens) / group_size();
    weights[i] = score_of(product, page_start + i % kPageTokens, position + token);
  }
  barrier();
  if (THREAD < kLines) {
    float most = largest[THREAD];
    for (uint key = 0; key < kPageTokens; ++key)
      most = max(most, weights[THREAD * kPageTokens + (key + THREAD) % kPageTokens]);
    decays[THREAD] = decay(largest[THREAD], most);
    largest[THREAD] = most;
  }
  barrier();
  [[dont_unroll]] for (uint i = THREAD; i < kLines * kPageTokens; i += kThreads)
    weights[i] = weight_of(weights[i], largest[i / kPageTokens]);
  barrier();
}

void main() {
  const uint kv_head = GROUP.x % args.kv_heads;
  const uint segment = GROUP.x / args.kv_heads;
  const uint first_row = args.first_row + GROUP.z;
  const uint first_line = GROUP.y * kLines;
  const uint line_count = min(kLines, args.row_count * group_size() - first_line);
  const Row row = args.rows.at[first_row];
  const uint lowest = first_key(row.position + first_line / group_size());
  const uint highest = last_key(row.position + (first_line + line_count - 1) / group_size());
  uint first_page = lowest / kPageTokens;
  uint end_page = highest / kPageTokens + 1;
  if (args.most_segments != 0) {
    first_page += segment * segment_pages(row.position);
    end_page = min(end_page, first_page + segment_pages(row.position));
    if (first_page >= end_page) return;
  }

  [[dont_unroll]] for (uint i = THREAD; i < kLines * kSize / 4; i += kThreads) {
    const uint line = first_line + min(i / (kSize / 4), line_count - 1);
    queries[i] = args.queries.at[head_index(first_row, kv_head, line) * (kSize / 4) + i % (kSize / 4)];
  }
  if (THREAD < kLines) largest[THREAD] = kNoScoreYet;
  barrier();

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
    const uint page = page_of(args.tables, row.sequence, index);
    const uint start = index * kPageTokens;
    // Rows that no line sees may hold anything, so one that is seen stands in for them.
    multiply_keys(head_address(args.keys, kKeyFormat, kSize, args.kv_heads, page, kv_head),
                  clamp(start + THREAD / kParts, lowest, highest) - start);
    weigh(start, first_line, row.position);
    if (slice < kSlices) {
      [[unroll]] for (uint line = 0; line < kLines; ++line) {
        const float factor = decays[line];
        lows[line] *= factor;
        highs[line] *= factor;
        totals[line] *= factor;
      }
      const Address values = head_address(args.values, kValueFormat, kSize, args.kv_heads, page, kv_head);
      for (uint turn = 0; turn < (kPageTokens + kSlices - 1) / kSlices; ++turn) {
        const uint key = turn * kSlices + slice;
        if (kPageTokens % kSlices != 0 && key >= kPageTokens) break;
        vec4 low, high;
        read_octet(values, kValueFormat, kSize, clamp(start + key, lowest, highest) - start, octet, low, high);
        [[unroll]] for (uint line = 0; line < kLines; ++line) {
          const float weight = weights[line * kPageTokens + key];
          lows[line] = fma(low, vec4(weight), lows[line]);
          highs[line] = fma(high, vec4(weight), highs[line]);
          totals[line] += weight;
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
      vec2 sums = vec2(0);
      for (uint i = 0; i < kSlices; ++i) sums += vec2(exchange[i * kValueSize + column], slice_totals[i]);
      if (args.most_segments == 0) {
        Floats(args.target).at[head * kValueSize + column] = sums.x / with_sink(sums.y, largest[line], head);
        continue;
      }
      const uint first = segment_start(head, segment);
      args.segments.at[first + column] = sums.x;
      if (column < 2) args.segments.at[first + kValueSize + column] = column == 0 ? largest[line] : sums.y;
    }
  }
}
