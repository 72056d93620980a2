#pragma once

#include <array>
#include <cstdint>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::grammar {

// Both ends belong to it. A long double holds every double and every 64-bit integer exactly.
struct NumberRange {
  long double low = std::numeric_limits<double>::lowest();
  long double high = std::numeric_limits<double>::max();

  bool operator==(const NumberRange&) const = default;
};

// Sorted, and apart.
using NumberRanges = std::vector<NumberRange>;

// The nearest number that a reader of JSON can tell from this one.
long double just_above(long double value);
inline long double just_below(long double value) { return -just_above(-value); }

NumberRanges intersect(const NumberRanges& a, const NumberRanges& b);
NumberRanges complement(const NumberRanges& ranges);

// Multiples are kept below this, where a reader that divides doubles is exact.
constexpr uint64_t kMaxMultiple = uint64_t{1} << 53;

// The ranges, each narrowed to its first and last multiple of `step`.
NumberRanges multiples_in(const NumberRanges& ranges, uint64_t step);

// Says which texts begin an allowed number, in whatever way it is spelled: 0.0025, 2.5e-3 or 25E-04.
class NumberScanner {
 public:
  // A `step` of 0 allows fractions. With another the numbers are its multiples, and have no negative exponent.
  NumberScanner(const NumberRanges& ranges, uint64_t step);

  bool empty() const { return !has_zero_ && magnitudes_[0].empty() && magnitudes_[1].empty(); }
  bool may_begin(std::string_view text) const;
  bool allows(std::string_view text) const;

 private:
  // 0.digits x 10^exponent, with no zero at either end of the digits.
  struct Decimal {
    std::string digits;
    int exponent = 0;
  };
  struct Magnitudes {
    Decimal low;
    Decimal high;
  };
  struct Spelling;

  static Decimal to_decimal(long double magnitude);
  static Spelling read(std::string_view text, bool integers);
  bool reaches(const Spelling& number, int least, int most, bool more_digits) const;
  bool digits_may_begin(const Spelling& number) const;
  bool exponent_may_begin(const Spelling& number, int sign) const;

  std::array<std::vector<Magnitudes>, 2> magnitudes_;  // of the numbers above zero, and below
  bool has_zero_ = false;
  uint64_t step_;
};

}  // namespace sluice::grammar
