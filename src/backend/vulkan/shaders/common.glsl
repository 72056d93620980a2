// What every shader has. Buffers are reached by address, so they need no descriptors, and no binding's range limits them.

#extension GL_EXT_buffer_reference : require
#extension GL_EXT_buffer_reference_uvec2 : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_samplerless_texture_functions : require
#extension GL_EXT_spirv_intrinsics : require

layout(local_size_x_id = 0) in;
const uint kThreads = gl_WorkGroupSize.x;
#define THREAD gl_LocalInvocationIndex
#define GROUP gl_WorkGroupID

// Many mobile GPUs have no 64-bit integers.
#define Address uvec2
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Floats { float at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Floats4 { vec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) buffer Words { uint at[]; };
layout(buffer_reference, std430, buffer_reference_align = 8) buffer Words2 { uvec2 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 16) buffer Words4 { uvec4 at[]; };
layout(buffer_reference, std430, buffer_reference_align = 4) coherent buffer CoherentFloats { float at[]; };

bool present(Address address) { return (address.x | address.y) != 0; }

Address advanced(Address address, uint bytes) {
  const uint low = address.x + bytes;
  return Address(low, address.y + (low < bytes ? 1 : 0));
}

uint ceil_div(uint count, uint step) { return (count + step - 1) / step; }

// A driver may assume that floats are finite, so these look at the bits.
bool is_nan(float x) { return (floatBitsToUint(x) & 0x7fffffffu) > 0x7f800000u; }
bool is_finite(float x) { return (floatBitsToUint(x) & 0x7f800000u) != 0x7f800000u; }
const float kLowest = -3.4028234e38;

vec4 from_halves(uvec2 bits) { return vec4(unpackHalf2x16(bits.x), unpackHalf2x16(bits.y)); }

vec4 from_brain_floats(uvec2 bits) {
  return uintBitsToFloat(uvec4(bits.x << 16, bits.x & 0xffff0000u, bits.y << 16, bits.y & 0xffff0000u));
}

// packHalf2x16 may truncate, and then it saturates too. So the rounding and the overflow come first.
float nearest_half(float x) {
  const uint bits = floatBitsToUint(x);
  const uint rounded = (bits & 0x7fffffffu) + 0xfff + (bits >> 13 & 1) & ~0x1fffu;
  return is_nan(x) ? x : uintBitsToFloat(bits & 0x80000000u | (rounded >= 0x47800000u ? 0x7f800000u : rounded));
}
uint to_halves(vec2 x) { return packHalf2x16(vec2(nearest_half(x.x), nearest_half(x.y))); }

uint to_brain_float(float x) {
  const uint bits = floatBitsToUint(x);
  return is_nan(x) ? 0x7fc0 : bits + 0x7fff + (bits >> 16 & 1) >> 16;
}

// The four bytes, less `zero`. Each goes into the mantissa of a power of two, as converting an integer is slow.
vec4 from_bytes(uint bytes, float zero) {
  const uvec4 placed = uvec2(bytes, bytes >> 16).xxyy & uvec2(0xff, 0xff00).xyxy | uvec2(0x4b000000, 0x47000000).xyxy;
  precise vec4 values = uintBitsToFloat(placed) - (vec2(8388608, 32768).xyxy + zero);
  return values;
}

// In one order, whatever the shader around it.
float add_products(vec4 a, vec4 b, float sum) {
  precise float total = fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
  return total;
}

float sigmoid(float x) {
  precise float result = 1 / (1 + exp(-x));
  return result;
}

// limit * tanh(x / limit). The built-in tanh overflows on some devices, and is coarse near zero.
float capped(float x, float limit) {
  const float y = x / limit;
  const float square = y * y;
  if (square < 0.01) return x * (1 + square * (-1.0 / 3 + square * (2.0 / 15 - square * (17.0 / 315))));
  return limit * (2 * sigmoid(2 * y) - 1);
}

// As plan/activation.h, with the activations counted from 1, and the clamped gate as one more.
struct Gating {
  uint kind;
  float slope;
  float limit;
};
const uint kUngated = 0, kIdentity = 1, kSilu = 2, kGelu = 3, kSigmoid = 4, kGeluErf = 5, kTanh = 6, kReluSquared = 7;
const uint kClampedSilu = 8;

// For the sigmoidal kinds and the clamped one, which are all that a product's epilogue has.
float gated(Gating gating, float gate, float x) {
  precise float argument = gate;
  if (gating.kind == kGelu) argument = 1.5957691216 * (gate + 0.044715 * gate * gate * gate);
  if (gating.kind == kClampedSilu) {
    gate = gate > gating.limit ? gating.limit : gate;
    argument = gating.slope * gate;
    x = (is_nan(x) ? x : clamp(x, -gating.limit, gating.limit)) + 1;
  }
  precise float result = (gating.kind == kSigmoid ? 1 : gate) * sigmoid(argument) * x;
  return result;
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. It is good to 1e-7.
float normal_cdf(float x) {
  const float t = 1 / (1 + 0.2316419 * abs(x));
  const float series = 0.1274148 + t * (-0.1422484 + t * (0.7107069 + t * (-0.7265760 + t * 0.5307027)));
  const float tail = series * t * exp(-0.5 * x * x);
  return x < 0 ? tail : 1 - tail;
}

float gated_in_any_way(Gating gating, float gate, float x) {
  if (gating.kind == kIdentity) return gate * x;
  if (gating.kind == kGeluErf) return gate * normal_cdf(gate) * x;
  if (gating.kind == kTanh) return capped(gate, 1) * x;
  if (gating.kind == kReluSquared) return (gate < 0 ? 0 : gate * gate) * x;
  return gated(gating, gate, x);
}

float activated(uint kind, float x) { return gated_in_any_way(Gating(kind, 1, 0), x, 1); }

float softplus(float x) {
  const float small = exp(-abs(x));
  return max(x, 0) + (small < 0.01 ? small * (1 - small * (0.5 - small / 3)) : log(1 + small));
}
