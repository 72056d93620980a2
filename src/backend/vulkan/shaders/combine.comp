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

// What an element needs besides its stretch's mean and size.
struct Element {
  float x, weight, gate, residual;
};

Element load(uint source, uint first, uint first_weight, uint i) {
  const uint target = GROUP.y * args.columns + first + i;
  Element element = Element(args.source.at[source + i], 1, 0, 0);
  if (present(args.norm)) element.weight = Floats(args.norm).at[first_weight + i];
  if (args.gating.kind != kUngated) element.gate = args.gate.at[args.gate_columns == 1 ? GROUP.y : target];
  if (args.adds != 0) element.residual = args.target.at[target];
  return element;
}

float squares_of(uint source, uint count, float mean) {
  const uint kAtOnce = kThreads < 256 ? 1 : 16;  // so that a usual row takes one trip to memory
  float squares = 0;
  [[dont_unroll]] for (uint i = THREAD; i < count; i += kAtOnce * kThreads) {
    float x[kAtOnce];
    [[unroll]] for (uint j = 0; j < kAtOnce; ++j) {
      x[j] = mean;
      if (i + j * kThreads < count) x[j] = args.source.at[source + i + j * kThreads];
    }
    [[unroll]] for (uint j = 0; j < kAtOnce; ++j) squares = fma(x[j] - mean, x[j] - mean, squares);
  }
  return group_sum(squares);
}

void main() {
  const uint first = GROUP.x * args.stretch;
  const uint count = min(args.stretch, args.columns - first);
  const uint source = GROUP.y * args.source_pitch + args.first_column + first;
  const uint first_weight = kAnyForm ? GROUP.x % args.norm_groups * args.stretch : 0;
  // Every workgroup along z measures the whole stretch, and finishes a share of it. An element is asked for early.
  const uint own = GROUP.z * kThreads + THREAD;
  const uint stride = gl_NumWorkGroups.z * kThreads;
  Element next;
  if (own < count) next = load(source, first, first_weight, own);
  float mean = 0;
  if (kAnyForm && args.subtracts_mean != 0) {
    for (uint i = THREAD; i < count; i += kThreads) mean += args.source.at[source + i];
    mean = group_sum(mean) / float(count);
  }
  float factor = 1;
  if (present(args.norm)) factor = inversesqrt(squares_of(source, count, mean) / float(count) + args.epsilon);
  [[dont_unroll]] for (uint i = own; i < count; i += stride) {
    const Element element = next;
    if (i + stride < count) next = load(source, first, first_weight, i + stride);
    float x = element.x;
    if (present(args.norm)) x = (x - mean) * factor * element.weight;
    if (kAnyForm && args.has_bias != 0) x += Floats(args.norm).at[args.norm_groups * args.stretch + first_weight + i];
    if (kAnyForm) x = activated(args.activation, x);
    if (args.gating.kind != kUngated)
      x = kAnyForm ? gated_in_any_way(args.gating, element.gate, x) : gated(args.gating, element.gate, x);
    if (args.adds != 0) x += element.residual;
    x *= args.scale;
    args.target.at[GROUP.y * args.columns + first + i] = args.softcap != 0 ? capped(x, args.softcap) : x;
  }
}
