#version 460
// The BlockConvolution op, for one column of one token.

#include "common.glsl"
#include "step.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Floats offsets;
  Floats weights;
  Floats target;
  Rows rows;
  Runs runs;
  uint columns;
  uint offset_pitch;
  uint first_offset;
  uint group;
  uint taps;
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.columns) return;
  const uint row = GROUP.y;
  const uint before = row - args.runs.at[args.rows.at[row].run].first_row;
  const uint offset = row * args.offset_pitch + args.first_offset + column / args.group;
  float sum = 0;
  for (uint tap = 0; tap < args.taps && tap <= before; ++tap) {
    const float weight =
        args.weights.at[tap * args.columns + column] + args.offsets.at[offset + tap * (args.columns / args.group)];
    sum += weight * args.source.at[(row - tap) * args.columns + column];
  }
  args.target.at[row * args.columns + column] = sum;
}
