#include "text/grammar/numbers.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>
#include <random>
#include <string>

namespace sluice::grammar {
namespace {

// Any byte that the scanner takes. Zeros are favoured, since runs of them reach its limits. Empty if there is none.
std::string next_byte(const NumberScanner& scanner, const std::string& text, std::mt19937& random) {
  if (random() % 8 != 0 && scanner.may_begin(text + '0') && text.size() > 2) return "0";
  std::string bytes = "0123456789.eE+-";
  std::ranges::shuffle(bytes, random);
  const auto found = std::ranges::find_if(bytes, [&](char byte) { return scanner.may_begin(text + byte); });
  return found == bytes.end() ? "" : std::string(1, *found);
}

TEST(NumberScanner, EveryBeginningEndsInAnAllowedNumber) {
  constexpr std::array kBounds{-1e300, -40.0, -0.25, 0.0,    1e-7, 0.1 + 0.2, 1.0,
                               5.0,    45.0,  100.0, 2500.5, 1e15, 6.02e23};
  std::mt19937 random(1);
  for (int round = 0; round < 6000; ++round) {
    const size_t first = random() % kBounds.size();
    const double low = kBounds[first];
    const double high = kBounds[first + random() % (kBounds.size() - first)];
    const uint64_t step = std::array{0, 1, 5}[round % 3];
    const NumberScanner scanner({{low, high}}, step);
    if (scanner.empty()) continue;

    std::string text;
    for (std::string byte; !(byte = next_byte(scanner, text, random)).empty();) text += byte;
    ASSERT_TRUE(scanner.allows(text)) << text << " from " << low << " to " << high << " by " << step;
    const double value = std::strtod(text.c_str(), nullptr);
    ASSERT_TRUE(low <= value && value <= high && (step == 0 || std::fmod(value, step) == 0)) << text;
  }
}

}  // namespace
}  // namespace sluice::grammar
