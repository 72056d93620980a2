#version 460
// The cooperative matrix-vector product. A workgroup has eight lanes, one for each row of a tile, in each of kSlices
// slices, and a slice takes every kSlices-th unit. Only kSlices shapes a sum, so a token's bits are the same for any
// kTokens and kTiles.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 13) const uint kTokens = 1;
layout(constant_id = 14) const uint kTiles = 1;  // at most 4
layout(constant_id = 15) const bool kNormalises = false;
layout(constant_id = 16) const bool kAligned = true;  // whether the input's lines are whole vec4s

const uint kSlices = kThreads / kTileRows;
const uint kSlicePitch = 9;  // one more than a unit, to spread the slices over the banks
const uint kStagePitch = kSlices * kSlicePitch;

shared vec4 stage[kTokens * kStagePitch];  // the input, and in the end each thread's sums
shared float thread_squares[kNormalises ? kTokens * kThreads : 1];
shared float totals[kTokens][5][kTileRows];  // of each tile, and of the squares

// What lies beyond the input's columns is never read.
vec4 load_floats(Address from, uint first, uint column) {
  if (kAligned) return Floats4(from).at[(first + column) / 4];
  vec4 values = vec4(0);
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (column + i < columns()) values[i] = Floats(from).at[first + column + i];
  }
  return values;
}

vec4 load_input(uint line, uint column) {
  const uint first = line * args.source_pitch;
  if (kHalfInput) return from_halves(Words2(args.source).at[(first + column) / 4]);
  return load_floats(args.source, first, column);
}

uint input_line(uint token) { return args.shares_input != 0 ? token : token * args.fan + GROUP.z; }

void main() {
  const uint lane = THREAD % kTileRows;
  const uint slice = THREAD / kTileRows;
  const uint first_token = GROUP.y * kTokens;
  const uint matrix = present(args.routes) ? uint(Floats(args.routes).at[GROUP.y * 2 * args.fan + GROUP.z]) : GROUP.z;
  load_table(args.table);

  precise vec4 sums[kTokens];
  float squares[kTokens];
  [[unroll]] for (uint t = 0; t < kTokens; ++t) {
    sums[t] = vec4(0);
    squares[t] = 0;
  }

  // Each round loads for the next, so that the wait for memory overlaps the arithmetic.
  Unit loaded[kTiles];
  vec4 inputs[kTokens];
  vec4 norm;
  uint loaded_group = ~0u;
  const uint rounds = ceil_div(units(), kSlices);
  [[dont_unroll]] for (uint round = 0; round <= rounds; ++round) {
    Unit current[kTiles];
    if (round > 0) {
      barrier();
      [[unroll]] for (uint t = 0; t < kTokens; ++t) {
        precise vec4 x = inputs[t];
        if (kNormalises) {
          squares[t] = add_products(x, x, squares[t]);
          x *= norm;
        }
        stage[t * kStagePitch + slice * kSlicePitch + lane] = x;
      }
      [[unroll]] for (uint r = 0; r < kTiles; ++r) current[r] = loaded[r];
      barrier();
    }

    const uint unit = round * kSlices + slice;
    if (unit < units()) {
      // A lane that moves on by a whole group each round has nothing to remember, and with a constant group this
      // folds to `true`.
      const bool new_group = kSlices >= group_units() || unit / group_units() != loaded_group;
      loaded_group = unit / group_units();
      [[unroll]] for (uint r = 0; r < kTiles; ++r)
        load_unit(loaded[r], tile_address(matrix, GROUP.x * kTiles + r), units(), lane, unit, new_group);
    }
    const uint column = unit * kUnitColumns + 4 * lane;
    norm = vec4(0);
    [[unroll]] for (uint t = 0; t < kTokens; ++t) inputs[t] = vec4(0);
    if (column < columns()) {
      if (kNormalises) norm = load_floats(args.factors, 0, column);
      [[unroll]] for (uint t = 0; t < kTokens; ++t)
        inputs[t] = load_input(input_line(min(first_token + t, args.tokens - 1)), column);
    }

    if (round > 0 && unit - kSlices < units()) {
      vec4 scales[kTiles];
      [[unroll]] for (uint r = 0; r < kTiles; ++r) scales[r] = scales_of(current[r], lane);
      [[unroll]] for (uint four = 0; four < 8; ++four) {
        vec4 weights[kTiles];
        [[unroll]] for (uint r = 0; r < kTiles; ++r) weights[r] = weights_of(current[r], scales[r], lane, four);
        [[unroll]] for (uint t = 0; t < kTokens; ++t) {
          const vec4 x = stage[t * kStagePitch + slice * kSlicePitch + four];
          [[unroll]] for (uint r = 0; r < kTiles; ++r) sums[t][r] = add_products(weights[r], x, sums[t][r]);
        }
      }
    }
  }

  barrier();
  [[unroll]] for (uint t = 0; t < kTokens; ++t) {
    stage[t * kStagePitch + THREAD] = sums[t];
    if (kNormalises) thread_squares[t * kThreads + THREAD] = squares[t];
  }
  barrier();
  for (uint t = slice; t < kTokens; t += kSlices) {
    precise vec4 total = vec4(0);
    precise float square = 0;
    for (uint other = lane; other < kThreads; other += kTileRows) {
      total += stage[t * kStagePitch + other];
      if (kNormalises) square += thread_squares[t * kThreads + other];
    }
    [[unroll]] for (uint r = 0; r < kTiles; ++r) totals[t][r][lane] = total[r];
    if (kNormalises) totals[t][4][lane] = square;
  }
  barrier();
  for (uint t = slice; t < kTokens && first_token + t < args.tokens && lane < 2 * kTiles; t += kSlices) {
    precise float scale = 1;
    if (!kNormalises && present(args.factors)) scale = Floats(args.factors).at[input_line(first_token + t)];
    if (kNormalises) {
      precise float square = 0;
      for (uint i = 0; i < kTileRows; ++i) square += totals[t][4][i];
      scale = inversesqrt(square / float(args.columns) + args.epsilon);
    }
    vec4 four;
    [[unroll]] for (uint i = 0; i < 4; ++i) four[i] = totals[t][lane / 2][lane % 2 * 4 + i];
    emit(matrix, (first_token + t) * args.fan + GROUP.z, GROUP.x * kTiles * kTileRows + 4 * lane, four, scale);
  }
}
