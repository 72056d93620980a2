#version 460
// The Splice, Copy and Deliver ops, for one column of one row.

#include "common.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Floats target;
  uint source_pitch;
  uint target_pitch;
  uint columns;
  float lowest;
  float highest;
  uint adds;
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.columns) return;
  float x = args.source.at[GROUP.y * args.source_pitch + column];
  if (x < args.lowest) x = args.lowest;
  if (x > args.highest) x = args.highest;
  const uint target = GROUP.y * args.target_pitch + column;
  args.target.at[target] = args.adds != 0 ? args.target.at[target] + x : x;
}
