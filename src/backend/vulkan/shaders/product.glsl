// What the three products share. A token has `fan` lines: one, or one for each head or chosen expert.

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
  Address routes;  // a Route's output, or for a tiled product the blocks that group_experts made of it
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
}
args;

uint rows() { return kRows != 0 ? kRows : args.rows; }
uint columns() { return kColumns != 0 ? kColumns : args.columns; }
uint group_argument() { return args.group; }
uint units() { return ceil_div(columns(), kUnitColumns); }
uint tiles() { return ceil_div(rows(), kTileRows); }

// Beyond the matrix, the last tile stands in.
Address tile_address(uint matrix, uint tile) {
  return advanced(args.weights, (matrix * tiles() + min(tile, tiles() - 1)) * tile_bytes(units()));
}

// Finishes and stores four rows' sums.
void emit(uint matrix, uint line, uint row, vec4 sums, float scale) {
  if (row >= rows()) return;
  precise vec4 values = sums * scale;
  const uint four_rows = (matrix * tiles() * kTileRows + row) / 4;
  if (present(args.row_scales)) values *= Floats4(args.row_scales).at[four_rows];
  if (present(args.bias)) values += Floats4(args.bias).at[four_rows];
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
  [[dont_unroll]] for (uint i = 0; i < count; ++i, values = values.yzwx) {
    if (args.adds != 0) values.x += Floats(args.target).at[first + i];
    Floats(args.target).at[first + i] = values.x;
  }
}
