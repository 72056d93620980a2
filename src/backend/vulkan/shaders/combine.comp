#version 460
// The Combine op. A workgroup has one stretch of a row: a group of the norm, if there is one.

#include "common.glsl"
#include "reduce.glsl"

// Without it, the last four arguments are ignored, and a gate is one that a product's epilogue could have.
layout(constant_id = 1) const bool kAnyForm = false;

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Address norm;
  Floats gate;
  Floats target;
  uint source_pitch;
  uint first_column;
  uint columns;
  uint stretch;
  uint gate_columns;
  uint adds;
  float epsilon;
  float scale;
  float softcap;
  Gating gating;
  uint activation;
  uint subtracts_mean;
  uint norm_groups;
  uint has_bias;  // which then follows the weights
}
args;

void main() {
  const uint first = GROUP.x * args.stretch;
  const uint count = min(args.stretch, args.columns - first);
  const uint source = GROUP.y * args.source_pitch + args.first_column + first;
  const uint first_weight = kAnyForm ? GROUP.x % args.norm_groups * args.stretch : 0;
  float mean = 0;
  if (kAnyForm && args.subtracts_mean != 0) {
    for (uint i = THREAD; i < count; i += kThreads) mean += args.source.at[source + i];
    mean = group_sum(mean) / float(count);
  }
  float factor = 1;
  if (present(args.norm)) {
    float squares = 0;
    for (uint i = THREAD; i < count; i += kThreads) {
      const float x = args.source.at[source + i] - mean;
      squares = fma(x, x, squares);
    }
    factor = inversesqrt(group_sum(squares) / float(count) + args.epsilon);
  }
  // Every workgroup along z measures the whole stretch, and finishes a share of it.
  for (uint i = GROUP.z * kThreads + THREAD; i < count; i += gl_NumWorkGroups.z * kThreads) {
    const uint target = GROUP.y * args.columns + first + i;
    float x = args.source.at[source + i];
    if (present(args.norm)) x = (x - mean) * factor * Floats(args.norm).at[first_weight + i];
    if (kAnyForm && args.has_bias != 0) x += Floats(args.norm).at[args.norm_groups * args.stretch + first_weight + i];
    if (kAnyForm) x = activated(args.activation, x);
    if (args.gating.kind != kUngated) {
      const float gate = args.gate.at[args.gate_columns == 1 ? GROUP.y : target];
      x = kAnyForm ? gated_in_any_way(args.gating, gate, x) : gated(args.gating, gate, x);
    }
    if (args.adds != 0) x += args.target.at[target];
    x *= args.scale;
    args.target.at[target] = args.softcap != 0 ? capped(x, args.softcap) : x;
  }
}
