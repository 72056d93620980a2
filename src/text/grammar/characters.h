#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

namespace sluice::grammar {

constexpr char32_t kLastCharacter = 0x10ffff;

struct Count {
  static constexpr uint32_t kUnlimited = std::numeric_limits<uint32_t>::max();
  uint32_t min = 0;
  uint32_t max = kUnlimited;

  bool empty() const { return min > max; }
  Count operator&(const Count& other) const { return {std::max(min, other.min), std::min(max, other.max)}; }
  bool operator==(const Count&) const = default;
};

struct Interval {
  char32_t first;
  char32_t last;

  auto operator<=>(const Interval&) const = default;
};

// A set of Unicode characters. Surrogates are never in it.
class Characters {
 public:
  Characters() = default;
  Characters(std::initializer_list<Interval> intervals) : Characters(std::vector(intervals)) {}
  explicit Characters(std::vector<Interval> intervals);
  static Characters all() { return Characters().complement(); }
  static Characters of(std::u32string_view characters);

  Characters complement() const;
  Characters operator|(const Characters& other) const;
  Characters operator-(const Characters& other) const { return (complement() | other).complement(); }
  auto operator<=>(const Characters&) const = default;

  bool contains(char32_t character) const;
  const std::vector<Interval>& intervals() const { return intervals_; }

 private:
  std::vector<Interval> intervals_;  // sorted, and apart
};

// The characters of most tokens: those that end no string and begin no tag.
const Characters& plain_characters();

// Invalid bytes are left out.
std::u32string to_characters(std::string_view text);

}  // namespace sluice::grammar
