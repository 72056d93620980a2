#version 460
// Adds up a token's experts, in the order of its routes.

#include "common.glsl"

layout(constant_id = 1) const uint kUsed = 1;

layout(push_constant, std430) uniform Arguments {
  Floats results;
  Floats routes;
  Floats target;
  Floats cpu_results;
  Address is_cpus;  // unless 0, a word for each expert
  uint columns;
  uint adds;
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.columns) return;
  precise float sum = 0;
  for (uint rank = 0; rank < kUsed; ++rank) {
    Floats results = args.results;
    if (present(args.is_cpus) && Words(args.is_cpus).at[uint(args.routes.at[2 * GROUP.y * kUsed + rank])] != 0)
      results = args.cpu_results;
    sum = fma(results.at[(GROUP.y * kUsed + rank) * args.columns + column],
              args.routes.at[(2 * GROUP.y + 1) * kUsed + rank], sum);
  }
  const uint index = GROUP.y * args.columns + column;
  args.target.at[index] = args.adds != 0 ? args.target.at[index] + sum : sum;
}
