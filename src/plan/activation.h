#pragma once

namespace sluice {

// A function of one number, x. shaders/common.glsl has the same order.
enum class Activation {
  Identity,
  Silu,         // x * sigmoid(x)
  Gelu,         // x * sigmoid(sqrt(8 / pi) * (x + 0.044715 * x^3)), which is GELU's tanh form
  Sigmoid,      // 1 / (1 + exp(-x))
  GeluErf,      // x * (1 + erf(x / sqrt(2))) / 2, which is the exact GELU
  Tanh,         // tanh(x)
  ReluSquared,  // max(x, 0)^2
};

// Whether it is a sigmoid, or x times one. A GPU's fastest kernels have only those.
constexpr bool is_sigmoidal(Activation activation) {
  return activation == Activation::Silu || activation == Activation::Gelu || activation == Activation::Sigmoid;
}

// How one number gates another: gated(gate, x) = activation(gate) * x.
struct Gating {
  Activation activation = Activation::Silu;
  // If so, gated(gate, x) = g * sigmoid(slope * g) * (clamp(x, -limit, limit) + 1), with g = min(gate, limit).
  bool clamped = false;
  float slope = 1;
  float limit = 0;

  static constexpr Gating clamped_silu(float slope, float limit) { return {Activation::Silu, true, slope, limit}; }
};

}  // namespace sluice
