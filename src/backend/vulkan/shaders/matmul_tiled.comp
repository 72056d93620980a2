#version 460
// The prompt's product in plain F32 arithmetic. A thread keeps the sums of a few runs of four rows, for a few lines.

#include "common.glsl"
#include "matmul.glsl"

const uint kRowLanes = 16;
const uint kLineLanes = kThreads / kRowLanes;
const uint kOwnRuns = kBlockRows / 4 / kRowLanes;
const uint kOwnLines = kBlockLines / kLineLanes;
const uint kInputPitch = 9;

// By each four columns, then by a row's place in its run, so that neighbouring threads read neighbouring words.
shared vec4 weights[8 * kBlockRows];
shared vec4 inputs[kBlockLines * kInputPitch];

void stage_round() {
  if (decodes()) {
    const vec4 scales = scales_of(loaded_units[0], THREAD);
    const uint place = THREAD % 4 * (kBlockRows / 4) + THREAD / 4;
    [[unroll]] for (uint four = 0; four < 8; ++four)
      weights[four * kBlockRows + place] = weights_of(loaded_units[0], scales, THREAD, four);
  }
  [[unroll]] for (uint i = 0; i < kOwnPieces; ++i) {
    const uint piece = i * kThreads + THREAD;
    if (piece >= kPieces) continue;
    const uint first = piece / kLinePieces * kInputPitch + piece % kLinePieces * (kHalfInput ? 2 : 1);
    inputs[first] = kHalfInput ? from_halves(loaded_pieces[i].xy) : uintBitsToFloat(loaded_pieces[i]);
    if (kHalfInput) inputs[first + 1] = from_halves(loaded_pieces[i].zw);
  }
}

void main() {
  load_table(args.table);
  if (!begin_block()) return;
  const uint row_lane = THREAD % kRowLanes;
  const uint first_line = THREAD / kRowLanes * kOwnLines;
  vec4 sums[kOwnLines * kOwnRuns];
  [[unroll]] for (uint i = 0; i < kOwnLines * kOwnRuns; ++i) sums[i] = vec4(0);

  [[dont_unroll]] for (uint round = 0; round <= units(); ++round) {
    if (round > 0) {
      barrier();
      stage_round();
      barrier();
    }
    if (round < units()) load_round(round);
    if (round > 0 && first_line < line_count) {
      [[dont_unroll]] for (uint four = 0; four < 8; ++four) {
        vec4 x[kOwnLines];
        [[unroll]] for (uint line = 0; line < kOwnLines; ++line)
          x[line] = inputs[(first_line + line) * kInputPitch + four];
        [[unroll]] for (uint row = 0; row < 4 * kOwnRuns; ++row) {
          const vec4 w = weights[four * kBlockRows + row % 4 * (kBlockRows / 4) + row / 4 * kRowLanes + row_lane];
          [[unroll]] for (uint line = 0; line < kOwnLines; ++line) {
            const uint i = line * kOwnRuns + row / 4;
            sums[i][row % 4] = add_products(w, x[line], sums[i][row % 4]);
          }
        }
      }
    }
  }

  // The sums shift down, so that there is one copy of this code and they can still stay in registers.
  [[dont_unroll]] for (uint i = 0; i < kOwnLines * kOwnRuns; ++i) {
    emit_in_block(first_line + i / kOwnRuns, 4 * (i % kOwnRuns * kRowLanes + row_lane), sums[0]);
    [[unroll]] for (uint j = 1; j < kOwnLines * kOwnRuns; ++j) sums[j - 1] = sums[j];
  }
}
