#pragma once

#include <algorithm>
#include <bit>

#include "backend/common/records.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"
#include "backend/cuda/ops/sample.h"
#include "base/arithmetic.h"
#include "plan/plan.h"

namespace sluice::cuda {

class Streamer;

// Generated steps are padded to these sizes, and each size has one graph.
constexpr int bucket_for(int rows) {
  constexpr int kLargestExact = 8;  // a short draft has no padding, whose rows would be routed to experts too
  constexpr int kLargestPower = 64;
  if (rows <= kLargestExact) return rows;
  return rows <= kLargestPower ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))
                               : round_up(rows, kLargestPower);
}

// All that launches depend on. The rest of a step is in device memory, so a recorded step replays unchanged.
struct BatchShape {
  Role role = Role::Prompt;
  int rows = 0;
  int sequences = 0;  // each generated token counts as a sequence of its own
  int longest = 0;    // the most rows that one sequence has
  int outputs = 0;
  VocabularyGap gap;

  static constexpr BatchShape generated(int bucket, VocabularyGap gap = {}) {
    return {Role::Generated, bucket, bucket, 1, bucket, gap};
  }
};

// A step as kernels see it.
struct Batch {
  Queue queue;
  BatchShape shape;
  // These have an entry for each row.
  const Token* tokens = nullptr;
  const int32_t* positions = nullptr;
  const int32_t* segments = nullptr;
  const int32_t* port_rows = nullptr;
  // Both have the first pool's page tables. Each output counts as a sequence of one token.
  Sequences sequences;
  Sequences output_sequences;
  int64_t pool_stride = 0;
  // These three are by sequence, and a generated run has the entry of its first token.
  const int32_t* run_rows = nullptr;
  const int32_t* run_ends = nullptr;
  const Journal* journals = nullptr;
  const int32_t* output_rows = nullptr;
  const int32_t* output_port_rows = nullptr;
  const DeviceOutput* outputs = nullptr;
  Token* last_drawn = nullptr;
  Streamer* streamer = nullptr;  // for a prompt

  Sequences of(ValueInfo::Rows extent, int pool = 0) const {
    Sequences view = extent == ValueInfo::Rows::Tokens ? sequences : output_sequences;
    view.pages += pool * pool_stride;
    return view;
  }
  // In a Generated step too, each run is one sequence here. Its later tokens leave empty ones.
  Sequences whole_runs(int pool = 0) const {
    Sequences view = of(ValueInfo::Rows::Tokens, pool);
    view.total = run_ends;
    if (shape.role == Role::Generated) view.tokens = shape.rows;
    return view;
  }
};

}  // namespace sluice::cuda
