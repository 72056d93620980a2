#version 460
// The Hadamard op. A workgroup has the columns of one transform.

#include "common.glsl"

layout(constant_id = 1) const uint kSize = 32;

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Floats target;
}
args;

shared float head[kSize];

#include "hadamard.glsl"

void main() {
  const uint first = (GROUP.y * gl_NumWorkGroups.x + GROUP.x) * kSize;
  for (uint i = THREAD; i < kSize; i += kThreads) head[i] = args.source.at[first + i];
  barrier();
  transform_head(kSize);
  for (uint i = THREAD; i < kSize; i += kThreads) args.target.at[first + i] = head[i];
}
