// Joins the segments of one head of one row, in order. It follows attention.glsl.

shared vec2 summaries[kThreads];  // there are no more segments than threads

uint segment_count(uint position) { return ceil_div(pages_seen(position), segment_pages(position)); }

// `sums` has the values' weighted sum and the weights' sum.
void deliver(uint head, uint column, vec2 sums, float largest) {
  precise float result = sums.x / with_sink(sums.y, largest, head);
  Floats(args.target).at[head * kValueSize + column] = result;
}

const uint kAtOnce = 4;

void load_parts(out float parts[kAtOnce], uint head, uint first, uint count, uint column) {
  [[unroll]] for (uint i = 0; i < kAtOnce; ++i)
    parts[i] = args.segments.at[segment_start(head, min(first + i, count - 1)) + column];
}

// Every thread must call it.
void merge(uint head, uint count) {
  float parts[kAtOnce];
  load_parts(parts, head, 0, count, min(THREAD, kValueSize - 1));
  if (THREAD < count) {
    const uint first = segment_start(head, THREAD) + kValueSize;
    summaries[THREAD] = vec2(args.segments.at[first], args.segments.at[first + 1]);
  }
  barrier();
  float largest = kNoScoreYet;
  for (uint segment = 0; segment < count; ++segment) largest = max(largest, summaries[segment].x);
  [[dont_unroll]] for (uint column = THREAD; column < kValueSize; column += kThreads) {
    precise vec2 sums = vec2(0);
    [[dont_unroll]] for (uint first = 0; first < count; first += kAtOnce) {
      if (first > 0 || column > THREAD) load_parts(parts, head, first, count, column);
      [[unroll]] for (uint i = 0; i < kAtOnce; ++i) {
        if (first + i >= count) continue;
        const vec2 summary = summaries[first + i];
        sums = fma(vec2(decay(summary.x, largest)), vec2(parts[i], summary.y), sums);
      }
    }
    deliver(head, column, sums, largest);
  }
}
