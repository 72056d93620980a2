#include "text/grammar/numbers.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/strings.h"

namespace sluice::grammar {
namespace {

// A model cannot run on in digits for ever, but 2^256 can be written out.
constexpr size_t kMaxDigits = 80;
// What a bound may have. A number that only an exponent can bring into range gets no more, nor does a run of padding.
constexpr size_t kBoundDigits = 20;
constexpr size_t kMaxExponentDigits = 3;
constexpr int kAnyScale = 10'000;
constexpr long double kIntegerLimit = 0x1p64L;

std::string_view without_last_zeros(std::string_view digits) {
  return digits.substr(0, digits.find_last_not_of('0') + 1);
}

// The integer that has `count` digits and begins with these, filled up with `fill`.
uint64_t integer_of(std::string_view digits, int count, char fill) {
  uint64_t value = 0;
  for (int i = 0; i < count; ++i) value = value * 10 + ((i < std::ssize(digits) ? digits[i] : fill) - '0');
  return value;
}

}  // namespace

long double just_above(long double value) {
  if (std::fabs(value) > kMaxMultiple && std::fabs(value) < kIntegerLimit) return value + 1;
  return std::nextafter(static_cast<double>(value), std::numeric_limits<double>::infinity());
}

NumberRanges intersect(const NumberRanges& a, const NumberRanges& b) {
  NumberRanges both;
  for (auto x = a.begin(), y = b.begin(); x != a.end() && y != b.end();) {
    const NumberRange common{std::max(x->low, y->low), std::min(x->high, y->high)};
    if (common.low <= common.high) both.push_back(common);
    if (x->high < y->high) {
      ++x;
    } else {
      ++y;
    }
  }
  return both;
}

NumberRanges complement(const NumberRanges& ranges) {
  NumberRanges gaps;
  NumberRange rest;
  for (const NumberRange& range : ranges) {
    if (rest.low <= just_below(range.low)) gaps.push_back({rest.low, just_below(range.low)});
    rest.low = just_above(range.high);
  }
  if (rest.low <= rest.high) gaps.push_back(rest);
  return gaps;
}

NumberRanges multiples_in(const NumberRanges& ranges, uint64_t step) {
  constexpr auto kLimit = static_cast<long double>(kMaxMultiple);
  NumberRanges narrowed;
  for (const NumberRange& range : step > 1 ? intersect(ranges, {{-kLimit, kLimit}}) : ranges) {
    const NumberRange whole{std::ceil(range.low / step) * step, std::floor(range.high / step) * step};
    if (whole.low <= whole.high) narrowed.push_back(whole);
  }
  return narrowed;
}

// The start of a number, taken apart. Without its exponent it is 0.digits x 10^point.
struct NumberScanner::Spelling {
  enum class Part : uint8_t { Invalid, Sign, Whole, Point, Fraction, Mark, ExponentSign, Exponent };

  Part part = Part::Sign;  // the last that was read
  bool negative = false;
  std::string digits;  // from the first that is not zero
  int point = 0;
  int exponent_sign = 1;
  int exponent = 0;
  size_t exponent_digits = 0;
};

// After an integer's point come only zeros, unless it is in scientific notation, as in 2.5e3.
NumberScanner::Spelling NumberScanner::read(std::string_view text, bool integers) {
  using Part = Spelling::Part;
  Spelling number;
  number.negative = text.starts_with('-');
  for (const char c : text.substr(number.negative ? 1 : 0)) {
    const Part last = number.part;
    const bool is_padding = integers && number.point != 1;
    if (is_ascii_digit(c) && (last == Part::Sign || (last == Part::Whole && !number.digits.empty()))) {
      number.part = Part::Whole;
      if (c != '0' || last == Part::Whole) number.digits += c;
      number.point = static_cast<int>(number.digits.size());
    } else if (c == '.' && last == Part::Whole) {
      number.part = Part::Point;
    } else if (is_ascii_digit(c) && (last == Part::Point || last == Part::Fraction)) {
      if (is_padding && c != '0') return {Part::Invalid};
      number.part = Part::Fraction;
      if (c == '0' && number.digits.empty()) {
        --number.point;
      } else {
        number.digits += c;
      }
    } else if ((c == 'e' || c == 'E') && (last == Part::Whole || (last == Part::Fraction && !is_padding))) {
      number.part = Part::Mark;
    } else if ((c == '+' || (c == '-' && !integers)) && last == Part::Mark) {
      number.part = Part::ExponentSign;
      number.exponent_sign = c == '-' ? -1 : 1;
    } else if (is_ascii_digit(c) && last >= Part::Mark && ++number.exponent_digits <= kMaxExponentDigits) {
      number.part = Part::Exponent;
      number.exponent = number.exponent * 10 + (c - '0');
    } else {
      return {Part::Invalid};
    }
  }
  return number;
}

// A reader rounds a text to a double, so a bound is its shortest spelling: 0.1 meets the bound 0.1.
NumberScanner::Decimal NumberScanner::to_decimal(long double magnitude) {
  if (magnitude <= 0) return {"", -kAnyScale};
  if (magnitude < kIntegerLimit && magnitude == std::floor(magnitude)) {
    const std::string digits = std::to_string(static_cast<uint64_t>(magnitude));
    return {std::string(without_last_zeros(digits)), static_cast<int>(digits.size())};
  }
  std::array<char, 32> text{};
  std::to_chars(text.data(), text.data() + text.size(), static_cast<double>(magnitude), std::chars_format::scientific);
  const Spelling number = read(text.data(), false);
  return {number.digits, number.point + number.exponent_sign * number.exponent};
}

NumberScanner::NumberScanner(const NumberRanges& ranges, uint64_t step) : step_(step) {
  for (const NumberRange& range : step > 0 ? multiples_in(ranges, step) : ranges) {
    has_zero_ = has_zero_ || (range.low <= 0 && range.high >= 0);
    if (range.high > 0) magnitudes_[0].push_back({to_decimal(range.low), to_decimal(range.high)});
    if (range.low < 0) magnitudes_[1].push_back({to_decimal(-range.high), to_decimal(-range.low)});
  }
}

// Whether 0.digits x 10^scale is allowed for a scale from `least` to `most`, perhaps after more digits.
bool NumberScanner::reaches(const Spelling& number, int least, int most, bool more_digits) const {
  const std::string_view digits = without_last_zeros(number.digits);
  if (step_ > 0) least = std::max({least, number.point, static_cast<int>(digits.size())});
  for (const auto& [low, high] : magnitudes_[number.negative ? 1 : 0]) {
    const bool above_low = digits >= low.digits || (more_digits && low.digits.starts_with(number.digits));
    const int first = std::max(least, low.exponent + (above_low ? 0 : 1));
    const int last = std::min(most, high.exponent - (digits > high.digits ? 1 : 0));
    if (step_ <= 1 && first <= last) return true;
    for (int scale = first; scale <= last; ++scale) {
      const uint64_t bottom = std::max(integer_of(digits, scale, '0'), integer_of(low.digits, low.exponent, '0'));
      const uint64_t top = std::min(integer_of(number.digits, scale, more_digits ? '9' : '0'),
                                    integer_of(high.digits, high.exponent, '0'));
      if (top / step_ * step_ >= bottom) return true;
    }
  }
  return false;
}

bool NumberScanner::digits_may_begin(const Spelling& number) const {
  const bool is_whole = number.part == Spelling::Part::Whole;
  const size_t digits = number.digits.size() + (number.part == Spelling::Part::Point ? 1 : 0);
  if (digits > kMaxDigits) return false;
  if (step_ > 0 && !is_whole && number.point != 1) return reaches(number, number.point, number.point, false);
  if (digits <= kBoundDigits) return reaches(number, -kAnyScale, kAnyScale, true);
  return reaches(number, number.point, is_whole ? kAnyScale : number.point, true);
}

bool NumberScanner::exponent_may_begin(const Spelling& number, int sign) const {
  int first = number.exponent;
  int last = number.exponent;
  for (size_t count = number.exponent_digits; count <= kMaxExponentDigits; ++count) {
    if (reaches(number, number.point + std::min(sign * first, sign * last),
                number.point + std::max(sign * first, sign * last), false)) {
      return true;
    }
    first = first * 10;
    last = last * 10 + 9;
  }
  return false;
}

bool NumberScanner::may_begin(std::string_view text) const {
  using Part = Spelling::Part;
  const bool integers = step_ > 0;
  const Spelling number = read(text, integers);
  if (number.part == Part::Invalid || number.point < -static_cast<int>(kMaxDigits)) return false;
  if (number.digits.empty()) {
    const bool has_others = !magnitudes_[number.negative ? 1 : 0].empty();
    if (integers) return number.part == Part::Sign ? has_others : number.part == Part::Whole && has_zero_;
    return has_zero_ || (has_others && number.part < Part::Mark);
  }
  // Typed clients refuse 4.0 for an integer, so it must end as 4 if it cannot grow. If it can, the point must stay
  // open: a model that is denied it writes 10.00 as 1000.
  const bool leaves_digits = text.find_first_of(".eE") == text.size() - 1;
  if (integers && leaves_digits && !reaches(number, number.point + 1, kAnyScale, true)) return false;
  if (number.part >= Part::Mark) {
    return exponent_may_begin(number, number.exponent_sign) ||
           (number.part == Part::Mark && !integers && exponent_may_begin(number, -1));
  }
  const size_t last_zeros = text.size() - without_last_zeros(text).size();
  return (number.part == Part::Whole || last_zeros <= kBoundDigits) && digits_may_begin(number);
}

bool NumberScanner::allows(std::string_view text) const {
  using Part = Spelling::Part;
  const Spelling number = read(text, step_ > 0);
  if (number.part != Part::Whole && number.part != Part::Fraction && number.part != Part::Exponent) return false;
  const int scale = number.point + number.exponent_sign * number.exponent;
  return number.digits.empty() ? has_zero_ : reaches(number, scale, scale, false);
}

}  // namespace sluice::grammar
