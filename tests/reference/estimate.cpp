#include "reference/estimate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace sluice::reference {
namespace {

void subtract_mean(std::span<Estimate> row) {
  Sum sum;
  for (const Estimate& x : row) sum.add(x, {-1.0 / static_cast<double>(row.size())});
  for (Estimate& x : row) x = x + sum.total();
}

void divide_by_rms(std::span<Estimate> row, double epsilon) {
  const auto count = static_cast<double>(row.size());
  double mean = epsilon;
  double mean_spread = 0;
  for (const Estimate& x : row) {
    mean += square(x.value) / count;
    mean_spread += square(2 * x.value / count) * x.spread;
  }
  const Estimate scale =
      rounded({1 / std::sqrt(mean), mean_spread / (4 * mean * mean * mean)}, kF32 * std::sqrt(count) / 4);
  for (Estimate& x : row) x = x * scale;
}

Estimate silu(Estimate x) {
  const double sigmoid = 1 / (1 + std::exp(-x.value));
  // The slope, and a margin for how it changes within the spread.
  const double slope = std::min(1.1, std::abs(sigmoid * (1 + x.value * (1 - sigmoid))) + std::sqrt(x.spread));
  return rounded({x.value * sigmoid, square(slope) * x.spread + square(kF32)}, 4 * kF32);
}

}  // namespace

double Estimate::tolerance() const { return 4 * std::sqrt(spread); }

int first_outlier(std::span<const float> got, const Row& expected) {
  for (size_t i = 0; i < expected.size(); ++i) {
    if (!(std::abs(got[i] - expected[i].value) <= expected[i].tolerance())) return static_cast<int>(i);
  }
  return -1;
}

Estimate rounded(Estimate x, double precision) { return {x.value, x.spread + square(precision * x.value)}; }
Estimate operator+(Estimate a, Estimate b) { return rounded({a.value + b.value, a.spread + b.spread}, kF32); }
Estimate operator*(Estimate a, Estimate b) {
  const double spread = square(a.value) * b.spread + square(b.value) * a.spread + a.spread * b.spread;
  return rounded({a.value * b.value, spread}, kF32);
}

double largest_magnitude(std::span<const Estimate> row) {
  double largest = 0;
  for (const Estimate& x : row) largest = std::max(largest, std::abs(x.value));
  return largest;
}

void round_to_int8(std::span<Estimate> row) {
  for (size_t first = 0; first < row.size(); first += kInt8Block) {
    const std::span block = row.subspan(first, kInt8Block);
    const double half_step = largest_magnitude(block) / 254;
    for (Estimate& x : block) x.spread += square(std::min(half_step, std::abs(x.value)));
  }
}

// The sum is rounded after every 16 columns. The inputs are scaled until their magnitudes add up to between a half and
// 1, so that they and the sum may become subnormal.
double spread_of_half_sums(std::span<const float> weights, std::span<const Estimate> row) {
  double spread = 0;
  for (size_t first = 0; first < row.size(); first += 64) {
    const size_t end = std::min(first + 64, row.size());
    double magnitudes = 0;
    for (size_t k = first; k < end; ++k) magnitudes += std::abs(row[k].value);
    const double underflow = 2 * magnitudes * kF16Subnormal;
    double sum = 0;
    for (size_t k = first; k < end; ++k) {
      sum += weights[k] * row[k].value;
      spread += square(weights[k] * underflow);
      if (k % 16 == 15 || k + 1 == end) spread += square(kF16 * sum) + square(underflow);
    }
  }
  return spread;
}

void normalise(std::span<Estimate> row, const Norm& norm) {
  for (size_t first = 0; first < row.size(); first += norm.group_size()) {
    const std::span group = row.subspan(first, norm.group_size());
    if (norm.kind == Norm::Kind::Layer) subtract_mean(group);
    divide_by_rms(group, norm.epsilon);
  }
  for (size_t i = 0; i < row.size(); ++i) {
    row[i] = row[i] * Estimate{norm.weight[i]};
    if (!norm.bias.empty()) row[i] = row[i] + Estimate{norm.bias[i]};
  }
}

Estimate mapped(double value, double slope, Estimate x) {
  return rounded({value, square(slope) * x.spread + square(kF32)}, 4 * kF32);
}

Estimate activated(Activation activation, Estimate x) {
  const double v = x.value;
  switch (activation) {
    case Activation::Identity: break;
    case Activation::Silu: return silu(x);
    case Activation::Gelu:
      return mapped(v / 2 * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (v + 0.044715 * v * v * v))), 1.13, x);
    case Activation::Sigmoid: return mapped(1 / (1 + std::exp(-v)), 0.25, x);
    case Activation::GeluErf: return mapped(v / 2 * std::erfc(-v / std::numbers::sqrt2), 1.13, x);
    case Activation::Tanh: return mapped(std::tanh(v), 1, x);
    case Activation::ReluSquared: return mapped(square(std::max(v, 0.0)), 2 * std::max(v + x.tolerance(), 0.0), x);
  }
  return x;
}

Estimate gated(const Gating& gating, Estimate gate, Estimate x) {
  if (!gating.clamped) return activated(gating.activation, gate) * x;
  const double g = std::min<double>(gate.value, gating.limit);
  x.value = std::clamp<double>(x.value, -gating.limit, gating.limit);
  return mapped(g / (1 + std::exp(-gating.slope * g)), 1.1, gate) * (x + Estimate{1});
}

Row columns(const Row& row, ptrdiff_t first, ptrdiff_t count) {
  return {row.begin() + first, row.begin() + first + count};
}

}  // namespace sluice::reference
