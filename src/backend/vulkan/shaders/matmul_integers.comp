#version 460
// The prompt's product in integer dot products, for quantized weights. A thread keeps the sums of a few runs of four
// rows, for a few lines.

#include "common.glsl"
#define BYTE_OPERAND
#include "matmul.glsl"
#include "integers.glsl"

const uint kRowLanes = 16;
const uint kLineLanes = kThreads / kRowLanes;
const uint kOwnRuns = kBlockRows / 4 / kRowLanes;
const uint kOwnLines = kBlockLines / kLineLanes;

// For each unit of a round. A row has its levels' halves and its scales, and goes by its place in its run first, so
// that neighbouring threads read neighbouring pieces.
shared uvec4 weights[kDepth][3][kBlockRows];
shared uvec4 inputs[kPieces];

void stage_round() {
  [[unroll]] for (uint r = 0; r < kOwnUnits; ++r) {
    if (!decodes()) continue;
    const uint row = (r * kThreads + THREAD) % kBlockRows;
    const uint within = (r * kThreads + THREAD) / kBlockRows;
    const uint place = row % 4 * (kBlockRows / 4) + row / 4;
    [[unroll]] for (uint i = 0; i < 2; ++i) {
      const uvec4 levels = half_of_levels(loaded_units[r], THREAD, i);
      weights[within][i][place] = byte_zero() == 0 ? levels : levels + (128 - byte_zero()) * 0x01010101u ^ 0x80808080u;
    }
    weights[within][2][place] = floatBitsToUint(scales_of(loaded_units[r], THREAD));
  }
  [[unroll]] for (uint i = 0; i < kOwnPieces; ++i) {
    const uint piece = i * kThreads + THREAD;
    if (piece < kPieces) inputs[piece] = loaded_pieces[i];
  }
}

// The sums of bytes' products start as the bits of this, and so need no conversion, which is slow.
const float kAnchor = 12582912;
float less_anchor(int sum) {
  precise float value = intBitsToFloat(sum) - kAnchor;
  return value;
}

// `note` has the line's scale, and that times the sum of all its codes, of their first half and of their second.
float add_unit(uvec4 row[3], uvec4 low, uvec4 high, vec4 note, float sum) {
  const vec4 scales = uintBitsToFloat(row[2]);
  const int first = add_byte_products(row[0], low, floatBitsToInt(kAnchor));
  const int second = add_byte_products(row[1], high, has_one_scale() ? first : floatBitsToInt(kAnchor));
  precise float products = less_anchor(second) * scales.y;
  if (!has_one_scale()) products = fma(less_anchor(first), scales.x, products);
  precise float total = fma(products, note.x, sum);
  if (has_offsets())
    total = has_one_scale() ? fma(scales.z, note.y, total) : fma(scales.z, note.z, fma(scales.w, note.w, total));
  return total;
}

void main() {
  load_byte_table(args.table);
  if (!begin_block()) return;
  const uint row_lane = THREAD % kRowLanes;
  const uint first_line = THREAD / kRowLanes * kOwnLines;
  vec4 sums[kOwnLines * kOwnRuns];
  [[unroll]] for (uint i = 0; i < kOwnLines * kOwnRuns; ++i) sums[i] = vec4(0);

  [[dont_unroll]] for (uint round = 0; round <= rounds(); ++round) {
    if (round > 0) {
      barrier();
      stage_round();
      barrier();
    }
    load_round(round);
    [[dont_unroll]] for (uint within = 0; within < kDepth && round > 0 && first_line < line_count; ++within) {
      [[unroll]] for (uint run = 0; run < kOwnRuns; ++run) {
        uvec4 own[4][3];
        [[unroll]] for (uint i = 0; i < 12; ++i)
          own[i / 3][i % 3] = weights[within][i % 3][i / 3 * (kBlockRows / 4) + run * kRowLanes + row_lane];
        [[unroll]] for (uint line = 0; line < kOwnLines; ++line) {
          const uint first = (first_line + line) * kLinePieces + within * kUnitPieces;
          const uvec4 low = inputs[first];
          const uvec4 high = inputs[first + 1];
          const vec4 note = uintBitsToFloat(inputs[first + 2]);
          [[unroll]] for (uint i = 0; i < 4; ++i)
            sums[line * kOwnRuns + run][i] = add_unit(own[i], low, high, note, sums[line * kOwnRuns + run][i]);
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
