#version 460
// Makes a product's operand: each line normalised, padded with zeros to pairs of units of 32, and scaled by a power of
// two to suit F16.

#include "common.glsl"
#include "reduce.glsl"

layout(constant_id = 1) const uint kEncoding = 0;
layout(constant_id = 2) const bool kAligned = false;  // whether the source's lines are whole vec4s
layout(constant_id = 3) const bool kNormalises = false;

const uint kFloats = 0, kHalves = 1, kBytes = 2, kCrossedHalves = 3;  // Encoding in lowering.h

layout(push_constant, std430) uniform Arguments {
  Address source;
  Address norm;
  Address operand;
  Floats scales;  // what a line's products must be multiplied by
  uint columns;
  uint source_pitch;
  float epsilon;
}
args;

// Loads have no conditions around them, so that several can be under way at once.
vec4 load(Address from, uint first, uint column) {
  if (kAligned) {
    const vec4 values = Floats4(from).at[(first + min(column, args.columns - 4)) / 4];
    return column < args.columns ? values : vec4(0);
  }
  vec4 values;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    const float x = Floats(from).at[first + min(column + i, args.columns - 1)];
    values[i] = column + i < args.columns ? x : 0;
  }
  return values;
}

vec4 weighted(vec4 x, uint column) { return kNormalises ? x * load(args.norm, 0, column) : x; }

// A unit is 32 signed bytes, and then their scale, and that times the sum of all of them, of the first half and of the
// second.
void store_bytes(uint first, uint unit, uint place, float up) {
  vec4 x[8];
  uint largest = 0;  // as bits, among which a NaN is the largest
  [[unroll]] for (uint i = 0; i < 8; ++i) {
    x[i] = weighted(load(args.source, first, 32 * unit + 4 * i), 32 * unit + 4 * i) * up;
    const uvec4 sizes = floatBitsToUint(x[i]) & 0x7fffffffu;
    largest = max(largest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
  }
  const float scale = uintBitsToFloat(max(largest, floatBitsToUint(1e-30))) / 127;
  vec2 sums = vec2(0);
  [[unroll]] for (uint half_index = 0; half_index < 2; ++half_index) {
    uvec4 words;
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      const vec4 codes = roundEven(x[4 * half_index + i] * (1 / scale));
      const uvec4 placed = (uvec4(ivec4(codes)) & 255) << uvec4(0, 8, 16, 24);
      words[i] = placed.x | placed.y | placed.z | placed.w;
      sums[half_index] += codes.x + codes.y + codes.z + codes.w;
    }
    Words4(args.operand).at[3 * place + half_index] = words;
  }
  Floats4(args.operand).at[3 * place + 2] = scale * vec4(1, sums.x + sums.y, sums);
}

void main() {
  const uint kAtOnce = kThreads < 256 ? 1 : 4;
  const uint line = GROUP.y * gl_NumWorkGroups.x + GROUP.x;
  const uint first = line * args.source_pitch;
  float squares = 0;
  float largest = 0;
  [[dont_unroll]] for (uint column = 4 * THREAD; column < args.columns; column += 4 * kAtOnce * kThreads) {
    [[unroll]] for (uint i = 0; i < kAtOnce; ++i) {
      const vec4 plain = load(args.source, first, column + 4 * i * kThreads);
      const vec4 sizes = abs(weighted(plain, column + 4 * i * kThreads));
      squares = add_products(plain, plain, squares);
      largest = max(largest, max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)));
    }
  }
  // The largest comes to lie in [2^14, 2^15).
  const uint exponent = clamp(floatBitsToUint(group_max(largest)) >> 23, 40, 230);
  const float up = uintBitsToFloat(268 - exponent << 23);
  float scale = uintBitsToFloat(exponent - 14 << 23);
  if (kNormalises) scale *= inversesqrt(group_sum(squares) / float(args.columns) + args.epsilon);
  if (THREAD == 0) args.scales.at[line] = scale;

  const uint units = 2 * ceil_div(args.columns, 64);
  if (kEncoding == kBytes) {
    [[dont_unroll]] for (uint unit = THREAD; unit < units; unit += kThreads)
      store_bytes(first, unit, line * units + unit, up);
    return;
  }
  [[dont_unroll]] for (uint four = THREAD; four < 8 * units; four += kAtOnce * kThreads) {
    vec4 values[kAtOnce];
    [[unroll]] for (uint i = 0; i < kAtOnce; ++i) {
      const uint column = 4 * (four + i * kThreads);
      values[i] = weighted(load(args.source, first, column), column) * up;
    }
    [[unroll]] for (uint i = 0; i < kAtOnce; ++i) {
      if (four + i * kThreads >= 8 * units) continue;
      const uint index = line * 8 * units + four + i * kThreads;
      const vec4 x = kEncoding == kCrossedHalves ? values[i].xzyw : values[i];
      if (kEncoding == kFloats) {
        Floats4(args.operand).at[index] = x;
      } else {
        Words2(args.operand).at[index] = uvec2(to_halves(x.xy), to_halves(x.zw));
      }
    }
  }
}
