#pragma once

// F64 arithmetic that carries, beside each number, how far a device's rounding may move it.

#include <cstddef>
#include <span>
#include <vector>

#include "plan/ops.h"

namespace sluice::reference {

struct Estimate {
  double value = 0;
  // The sum of the squares of the most that each rounding on the way can add.
  double spread = 0;

  // Roundings are as good as independent, which puts this about seven standard deviations out.
  double tolerance() const;
};
using Row = std::vector<Estimate>;

// The index of the first number that is further from its estimate than the tolerance, or -1.
int first_outlier(std::span<const float> got, const Row& expected);

// The most that rounding to each type changes a number, relative to it. F32's allows for a few operations.
constexpr double kF32 = 0x1p-22;
constexpr double kF16 = 0x1p-11;
constexpr double kBF16 = 0x1p-8;
constexpr double kF16Subnormal = 0x1p-25;  // absolute
constexpr size_t kInt8Block = 32;

inline double square(double x) { return x * x; }

Estimate rounded(Estimate x, double precision);
Estimate operator+(Estimate a, Estimate b);
Estimate operator*(Estimate a, Estimate b);

// A sum of products that a device adds up in F32, in any order.
class Sum {
 public:
  void add(Estimate a, Estimate b) {
    total_.value += a.value * b.value;
    total_.spread += square(a.value) * b.spread + square(b.value) * a.spread;
    squares_ += square(a.value * b.value);
    ++terms_;
  }
  Estimate total() const {
    return {total_.value, total_.spread + square(kF32 / 4) * terms_ * (squares_ + square(total_.value))};
  }

 private:
  Estimate total_;
  double squares_ = 0;
  double terms_ = 0;
};

// f(x), for an f whose slope is at most `slope`.
Estimate mapped(double value, double slope, Estimate x);
Estimate activated(Activation activation, Estimate x);
Estimate gated(const Gating& gating, Estimate gate, Estimate x);

Row columns(const Row& row, ptrdiff_t first, ptrdiff_t count);
double largest_magnitude(std::span<const Estimate> row);
void round_to_int8(std::span<Estimate> row);
// What summing a product in F16 adds to its spread.
double spread_of_half_sums(std::span<const float> weights, std::span<const Estimate> row);
// The row is as long as the norm's weight.
void normalise(std::span<Estimate> row, const Norm& norm);

}  // namespace sluice::reference
