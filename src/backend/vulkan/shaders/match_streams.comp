#version 460
// The MatchStreams op, for one stream of one row.

#include "common.glsl"
#include "reduce.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats first;
  Floats second;
  Floats target;
  uint width;  // of a stream
}
args;

void main() {
  const uint stream = GROUP.y * gl_NumWorkGroups.x + GROUP.x;
  precise float sum = 0;
  for (uint at = stream * args.width + THREAD; at < (stream + 1) * args.width; at += kThreads)
    sum = fma(args.first.at[at], args.second.at[at], sum);
  const float dot = group_sum(sum) * inversesqrt(float(args.width));
  if (THREAD == 0) args.target.at[stream] = is_nan(dot) ? dot : sign(dot) * sqrt(max(abs(dot), 1e-6));
}
