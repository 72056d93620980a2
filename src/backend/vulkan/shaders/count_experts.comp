#version 460
// Adds a step's routes to the count of each expert. The counts are in the host's memory, which may have no atomics.

#include "common.glsl"

layout(push_constant, std430) uniform Arguments {
  Floats routes;
  Words counts;
  uint tokens;
  uint used;
}
args;

void main() {
  const uint expert = gl_GlobalInvocationID.x;
  uint count = 0;
  for (uint line = 0; line < args.tokens * args.used; ++line)
    count += uint(args.routes.at[line / args.used * 2 * args.used + line % args.used]) == expert ? 1 : 0;
  if (count != 0) args.counts.at[expert] += count;
}
