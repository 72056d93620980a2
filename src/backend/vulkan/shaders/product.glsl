// What the products share. A token has `fan` lines: one, or one for each head or chosen expert.

#include "weights.glsl"

// 0 leaves these to the arguments.
layout(constant_id = 10) const uint kRows = 0;
layout(constant_id = 11) const uint kColumns = 0;
layout(constant_id = 12) const bool kHalfInput = false;

layout(push_constant, std430) uniform Arguments {
  Address weights;
  Words table;
  Address source;
  Address factors;  // a norm's weights, or the scale of each of an operand's lines
  Address bias;     // padded as the rows are
  Address row_scales;  // of each row's matrix, padded in the same way
  Address target;
  Address routes;  // a Route's input or output, or the blocks that group_experts made of that
  uint rows;
  uint columns;  // of the input; the weights are padded beyond them
  uint group;
  uint tokens;
  uint fan;
  uint shares_input;  // whether a token's lines all have the same
  uint source_pitch;
  uint target_pitch;
  uint first_column;
  uint adds;
  float epsilon;
  Gating gating;  // even rows gate the odd ones
  uint placing;
}
args;

uint rows() { return kRows != 0 ? kRows : args.rows; }
uint columns() { return kColumns != 0 ? kColumns : args.columns; }
uint group_argument() { return args.group; }
uint units() { return ceil_div(columns(), kUnitColumns); }
uint tiles() { return ceil_div(rows(), kTileRows); }

// Matrices follow one another, or `weights` has their addresses. Those with an odd one are in the host's memory, and
// may be left to the CPU.
const uint kInOrder = 0, kScattered = 1, kOnDeviceOnly = 2;

Address matrix_start;

// Whether it is for this shader to multiply.
bool find_matrix(uint matrix) {
  matrix_start = advanced(args.weights, matrix * tiles() * tile_bytes(units()));
  if (args.placing == kInOrder) return true;
  const Address marked = Words2(args.weights).at[matrix];
  matrix_start = Address(marked.x & ~1u, marked.y);
  return args.placing == kScattered || marked.x % 2 == 0;
}

// Beyond the matrix, the last tile stands in.
Address tile_address(uint tile) { return advanced(matrix_start, min(tile, tiles() - 1) * tile_bytes(units())); }

// Four rows' sums, with their factors and biases. `row` must be within the matrix.
vec4 finished(uint matrix, uint row, vec4 sums, float scale) {
  precise vec4 values = sums * scale;
  const uint four_rows = (matrix * tiles() * kTileRows + row) / 4;
  if (present(args.row_scales)) values *= Floats4(args.row_scales).at[four_rows];
  if (present(args.bias)) values += Floats4(args.bias).at[four_rows];
  return values;
}

void store_rows(uint line, uint row, vec4 finished_rows) {
  precise vec4 values = finished_rows;
  uint count = min(4, rows() - row);
  if (args.gating.kind != kUngated) {
    values.xy = vec2(gated(args.gating, values.x, values.y), gated(args.gating, values.z, values.w));
    row /= 2;
    count /= 2;
  }
  const uint first = line * args.target_pitch + args.first_column + row;
  if (count == 4 && first % 4 == 0) {
    if (args.adds != 0) values += Floats4(args.target).at[first / 4];
    Floats4(args.target).at[first / 4] = values;
    return;
  }
  if (count == 2 && first % 2 == 0 && args.adds == 0) {
    Words2(args.target).at[first / 2] = floatBitsToUint(values.xy);
    return;
  }
  [[dont_unroll]] for (uint i = 0; i < count; ++i, values = values.yzwx) {
    if (args.adds != 0) values.x += Floats(args.target).at[first + i];
    Floats(args.target).at[first + i] = values.x;
  }
}

void emit(uint matrix, uint line, uint row, vec4 sums, float scale) {
  if (row < rows()) store_rows(line, row, finished(matrix, row, sums, scale));
}
