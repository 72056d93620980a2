#include "text/grammar/characters.h"

#include <algorithm>

#include "base/utf8.h"

namespace sluice::grammar {
namespace {

constexpr Interval kSurrogates{0xd800, 0xdfff};

}  // namespace

Characters::Characters(std::vector<Interval> intervals) {
  const auto add = [&](char32_t first, char32_t last) {
    if (first <= last) intervals_.push_back({first, last});
  };
  std::sort(intervals.begin(), intervals.end());
  for (size_t i = 0; i < intervals.size();) {
    Interval run = intervals[i++];
    while (i < intervals.size() && intervals[i].first <= run.last + 1)
      run.last = std::max(run.last, intervals[i++].last);
    add(run.first, std::min<char32_t>(run.last, kSurrogates.first - 1));
    add(std::max<char32_t>(run.first, kSurrogates.last + 1), std::min(run.last, kLastCharacter));
  }
}

Characters Characters::of(std::u32string_view characters) {
  std::vector<Interval> intervals;
  for (const char32_t character : characters) intervals.push_back({character, character});
  return Characters(std::move(intervals));
}

Characters Characters::complement() const {
  std::vector<Interval> gaps;
  char32_t next = 0;
  for (const Interval& interval : intervals_) {
    if (interval.first > next) gaps.push_back({next, interval.first - 1});
    next = interval.last + 1;
  }
  if (next <= kLastCharacter) gaps.push_back({next, kLastCharacter});
  return Characters(std::move(gaps));
}

Characters Characters::operator|(const Characters& other) const {
  std::vector<Interval> both = intervals_;
  both.insert(both.end(), other.intervals_.begin(), other.intervals_.end());
  return Characters(std::move(both));
}

bool Characters::contains(char32_t character) const {
  const auto found = std::partition_point(intervals_.begin(), intervals_.end(),
                                          [&](const Interval& interval) { return interval.last < character; });
  return found != intervals_.end() && found->first <= character;
}

const Characters& plain_characters() {
  static const Characters plain = (Characters{{0, ' ' - 1}} | Characters::of(U"\"'\\<")).complement();
  return plain;
}

std::u32string to_characters(std::string_view text) {
  std::u32string characters;
  while (!text.empty()) {
    const Utf8Unit unit = first_utf8_unit(text);
    if (unit.valid()) characters += decode_utf8(text.substr(0, unit.size));
    text.remove_prefix(unit.size);
  }
  return characters;
}

}  // namespace sluice::grammar
