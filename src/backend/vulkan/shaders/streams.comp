#version 460
// The MixStreams and SpreadStreams ops, for one column of one row in all streams.

#include "common.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Address gates;
  Floats target;
  uint streams;
  uint width;  // of one
  uint mixes;
  uint adds;
  float gain;
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.width) return;
  const uint in_one = GROUP.y * args.width + column;
  precise float sum = 0;
  for (uint stream = GROUP.y * args.streams; stream < (GROUP.y + 1) * args.streams; ++stream) {
    const uint in_all = stream * args.width + column;
    if (args.mixes != 0) {
      sum = fma(args.source.at[in_all], sigmoid(Floats(args.gates).at[in_all]), sum);
      continue;
    }
    const float share = present(args.gates) ? args.gain * sigmoid(Floats(args.gates).at[stream]) : 1;
    precise float spread = fma(args.source.at[in_one], share, args.adds != 0 ? args.target.at[in_all] : 0);
    args.target.at[in_all] = spread;
  }
  if (args.mixes != 0) args.target.at[in_one] = sum / float(args.streams);
}
