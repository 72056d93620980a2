#version 460
// Copies pieces of 16 bytes, in an order that suits the bus.

#include "common.glsl"

layout(push_constant, std430) uniform Arguments {
  Words4 source;
  Words4 target;
  uint pieces;
}
args;

void main() {
  for (uint i = gl_GlobalInvocationID.x; i < args.pieces; i += gl_NumWorkGroups.x * kThreads)
    args.target.at[i] = args.source.at[i];
}
