#version 460
// The matrix-vector product. A workgroup has eight lanes, one for each row of a tile, in each of kSlices slices, and at
// each step a slice takes one unit. Only kSlices shapes a sum, so a line's bits are the same in every variant.

#include "common.glsl"
#include "product.glsl"

layout(constant_id = 13) const uint kTokens = 1;  // lines that share each load of the weights
layout(constant_id = 14) const uint kTiles = 1;   // at most 4
layout(constant_id = 15) const bool kNormalises = false;
layout(constant_id = 16) const bool kAligned = true;  // whether the input's lines are whole vec4s
layout(constant_id = 17) const uint kAhead = 1;       // steps whose weights are on their way
layout(constant_id = 18) const uint kDepth = 1;       // steps whose inputs are staged at once; a multiple of kAhead
layout(constant_id = 19) const uint kPicking = 0;
layout(constant_id = 20) const uint kUsed = 1;
layout(constant_id = 21) const uint kExperts = 1;

// Picking in product_kernels.h.
const uint kByPlace = 0, kByRoutes = 1, kByLogits = 2, kByBlocks = 3, kMixing = 4;

#include "choice.glsl"
#ifdef INTEGERS
#include "matvec_integers.glsl"
#else
#include "matvec_floats.glsl"
#endif

// When mixing, a band of slices multiplies each of the token's lines by that line's matrix.
const uint kBands = kPicking == kMixing ? kUsed : 1;
const uint kSlices = kThreads / kTileRows / kBands;
const uint kLines = kTokens * kBands;
const uint kLineRecords = 2 * kDepth * kSlices;
const uint kStagedPieces = kLines * kLineRecords * kRecord;

// The input, a record for each half of a unit; and in the end each thread's sums.
shared uvec4 stage[kStagedPieces > kTokens * kThreads ? kStagedPieces : kTokens * kThreads];
shared float slice_squares[kLines][kSlices];
shared float totals[kLines][5][kTileRows];  // of each tile, and of the squares

uint matrix;
uint first_line;  // in a block, the index of its word
uint line_count;

uint routed_matrix(uint rank) { return uint(Floats(args.routes).at[GROUP.y * 2 * args.fan + rank]); }

void pick_matrix() {
  matrix = GROUP.z;
  first_line = GROUP.y * kTokens;
  line_count = kPicking == kByPlace ? min(kTokens, args.tokens - first_line) : kLines;
  if (kPicking == kByRoutes) matrix = routed_matrix(GROUP.z);
  if (kPicking == kMixing) matrix = routed_matrix(THREAD / (kSlices * kTileRows));
  if (kPicking == kByLogits) {
    for (uint i = THREAD; i < kExperts; i += kThreads) offer(i, key_of(Floats(args.routes).at[GROUP.y * kExperts + i]));
    choose();
    matrix = chosen[GROUP.z];
  }
  if (kPicking == kByBlocks) {
    const uvec4 block = Words4(args.routes).at[GROUP.y];
    matrix = block.x;
    first_line = block.y;
    line_count = block.z;
  }
}

uint line_at(uint index) {
  if (kPicking == kByBlocks) return Words(args.routes).at[first_line + index];
  return kPicking == kMixing ? GROUP.y * kUsed + index : (first_line + index) * args.fan + GROUP.z;
}

uint input_line(uint index) {
  if (args.shares_input == 0) return line_at(index);
  return kPicking == kByBlocks ? line_at(index) / kUsed : first_line + index;
}

// What lies beyond the input's columns is never read.
vec4 load_floats(Address from, uint first, uint column) {
  vec4 values = vec4(0);
  if (kAligned) {
    if (columns() % kUnitColumns == 0 || column < columns()) values = Floats4(from).at[(first + column) / 4];
    return values;
  }
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    if (column + i < columns()) values[i] = Floats(from).at[first + column + i];
  }
  return values;
}

void stage_inputs(uint first_step) {
  [[dont_unroll]] for (uint record = THREAD; record < line_count * kLineRecords; record += kThreads) {
    const uint column = first_step * kSlices * kUnitColumns + record % kLineRecords * 16;
    if (column >= units() * kUnitColumns) continue;
    const uint first = input_line(record / kLineRecords) * args.source_pitch;
    precise vec4 x[4];
    vec4 norm[4];
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      if (kHalfInput) x[i] = from_halves(Words2(args.source).at[(first + column) / 4 + i]);
      if (!kHalfInput) x[i] = load_floats(args.source, first, column + 4 * i);
      if (kNormalises) norm[i] = load_floats(args.factors, 0, column + 4 * i);
    }
    float squares = 0;
    [[unroll]] for (uint i = 0; kNormalises && i < 4; ++i) {
      squares = add_products(x[i], x[i], squares);
      x[i] *= norm[i];
    }
    uvec4 pieces[kRecord];
    write_record(pieces, x, squares);
    [[unroll]] for (uint i = 0; i < kRecord; ++i) stage[record * kRecord + i] = pieces[i];
  }
}

vec4 sums[kTokens];
float squares[kTokens];
Unit loaded[kAhead * kTiles];

void load_step(uint place, uint unit) {
  if (unit >= units()) return;
  [[unroll]] for (uint r = 0; r < kTiles; ++r)
    load_unit(loaded[place * kTiles + r], tile_address(GROUP.x * kTiles + r), units(), THREAD % kTileRows, unit);
}

void multiply_step(uint place, uint first_record) {
  [[unroll]] for (uint half_index = 0; half_index < 2; ++half_index) {
    Decoded decoded[kTiles];
    [[unroll]] for (uint r = 0; r < kTiles; ++r) decoded[r] = decode(loaded[place * kTiles + r], THREAD, half_index);
    [[unroll]] for (uint t = 0; t < kTokens; ++t) {
      if (kPicking == kByBlocks && t > 0 && t >= line_count) continue;
      uvec4 record[kRecord];
      [[unroll]] for (uint i = 0; i < kRecord; ++i)
        record[i] = stage[(t * kLineRecords + first_record + half_index) * kRecord + i];
      precise float more_squares = squares[t] + uintBitsToFloat(record[kRecord - 1].x);
      if (kNormalises) squares[t] = more_squares;
      [[unroll]] for (uint r = 0; r < kTiles; ++r) sums[t][r] = add_half_unit(decoded[r], record, sums[t][r]);
    }
  }
}

void add_up_slices() {
  const uint lane = THREAD % kTileRows;
  const uint slice = THREAD / kTileRows;
  barrier();
  [[unroll]] for (uint t = 0; t < kTokens; ++t) {
    stage[t * kThreads + THREAD] = floatBitsToUint(sums[t]);
    if (kNormalises && lane == 0) slice_squares[t + slice / kSlices][slice % kSlices] = squares[t];
  }
  barrier();
  [[dont_unroll]] for (uint line = slice; line < line_count; line += kThreads / kTileRows) {
    precise vec4 total = vec4(0);
    precise float square = 0;
    [[unroll]] for (uint other = 0; other < kSlices; ++other) {
      total += uintBitsToFloat(stage[(line * kSlices + other) * kTileRows + lane]);
      if (kNormalises) square += slice_squares[line][other];
    }
    [[unroll]] for (uint r = 0; r < kTiles; ++r) totals[line][r][lane] = total[r];
    if (kNormalises) totals[line][4][lane] = square;
  }
  barrier();
}

// The workgroup's rows [4 * four, 4 * four + 4).
vec4 finished_line(uint line_matrix, uint line, uint four) {
  precise float scale = 1;
  if (!kNormalises && present(args.factors)) scale = Floats(args.factors).at[input_line(line)];
  if (kNormalises) scale = inversesqrt(totals[line][4][0] / float(args.columns) + args.epsilon);
  vec4 values;
  [[unroll]] for (uint i = 0; i < 4; ++i) values[i] = totals[line][four / 2][four % 2 * 4 + i];
  return finished(line_matrix, GROUP.x * kTiles * kTileRows + 4 * four, values, scale);
}

void main() {
  load_own_table();
  pick_matrix();
  if (kPicking == kByBlocks && line_count == 0) return;
  const bool is_own = find_matrix(matrix);
  if (kPicking != kByPlace && kPicking != kMixing && !is_own) return;
  const uint slice = THREAD / kTileRows % kSlices;
  const uint band = THREAD / kTileRows / kSlices;
  [[unroll]] for (uint place = 0; place < kAhead; ++place) load_step(place, place * kSlices + slice);
  [[unroll]] for (uint t = 0; t < kTokens; ++t) {
    sums[t] = vec4(0);
    squares[t] = 0;
  }

  const uint steps = ceil_div(units(), kSlices);
  [[dont_unroll]] for (uint first = 0; first < steps; first += kAhead) {
    if (first % kDepth == 0) {
      if (first > 0) barrier();
      stage_inputs(first);
      barrier();
    }
    [[unroll]] for (uint place = 0; place < kAhead; ++place) {
      const uint unit = (first + place) * kSlices + slice;
      if (unit < units()) multiply_step(place, band * kLineRecords + 2 * ((first % kDepth + place) * kSlices + slice));
      if (steps > kAhead) load_step(place, unit + kAhead * kSlices);
    }
  }
  add_up_slices();

  const uint four = THREAD % kTileRows;
  const uint row = GROUP.x * kTiles * kTileRows + 4 * four;
  if (four >= 2 * kTiles || row >= rows()) return;
  if (kPicking != kMixing) {
    [[dont_unroll]] for (uint line = slice; line < line_count; line += kSlices)
      store_rows(line_at(line), row, finished_line(matrix, line, four));
  } else if (THREAD < kTileRows) {
    // As mix_experts.comp.
    precise vec4 mixed = vec4(0);
    [[unroll]] for (uint rank = 0; rank < kUsed; ++rank) {
      const float weight = Floats(args.routes).at[(2 * GROUP.y + 1) * kUsed + rank];
      mixed = fma(finished_line(routed_matrix(rank), rank, four), vec4(weight), mixed);
    }
    store_rows(GROUP.y, row, mixed);
  }
}
