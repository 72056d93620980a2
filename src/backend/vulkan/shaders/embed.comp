#version 460
// Looks up the rows that lie in one part of a table. A thread has four columns.

#include "common.glsl"
#include "step.glsl"
#include "weights.glsl"

layout(push_constant, std430) uniform Arguments {
  Address weights;
  Words table;
  Rows rows;
  Words last_drawn;
  Floats target;
  uint first_token;
  uint tokens;
  uint columns;
  uint group;
  float scale;
  uint index;
  uint adds;
}
args;

const uint kByToken = 0, kByPosition = 1, kBySegment = 2, kByRow = 3, kByColumn = 4;

uint group_argument() { return args.group; }

uint index_of(Row row) {
  if (args.index == kByPosition) return row.position;
  if (args.index == kBySegment) return row.segment;
  if (args.index == kByRow) return row.cell >> 16;
  if (args.index == kByColumn) return row.cell & 0xffffu;
  return row.source < 0 ? args.last_drawn.at[row.sequence] : uint(row.source);
}

void main() {
  load_table(args.table);
  if (kTableWords != 0) barrier();
  const uint token = index_of(args.rows.at[GROUP.y]) - args.first_token;
  const uint column = 4 * gl_GlobalInvocationID.x;
  if (token >= args.tokens || column >= args.columns) return;

  const uint units = ceil_div(args.columns, kUnitColumns);
  const Address tile = advanced(args.weights, token / kTileRows * tile_bytes(units));
  const uint four = column / 4 % 8;
  vec4 values;
  if (kScales == kUnscaled) {
    values = widened(load_quad(tile, token % kTileRows, column / kUnitColumns, four * kQuads / 8), four);
  } else {
    Unit unit;
    load_unit(unit, tile, units, token % kTileRows, column / kUnitColumns);
    values = weights_of(unit, scales_of(unit, token), token, four);
  }
  for (uint i = 0; i < 4 && column + i < args.columns; ++i) {
    const uint at = GROUP.y * args.columns + column + i;
    float x = values[i] * args.scale;
    if (args.adds != 0) x += args.target.at[at];
    args.target.at[at] = x;
  }
}
