#include "engine/drafting/lookup_drafter.h"

#include <algorithm>
#include <utility>

namespace sluice {
namespace {

constexpr int kShortestMatch = 2;
constexpr int kLongMatch = 32;  // a match this long is followed without looking for a better one
constexpr int kMaxCandidates = 48;
constexpr int kHashBits = 14;
constexpr double kGuessWeight = 4;
constexpr double kLookupMemory = 0.98;

struct LengthClass {
  int shortest;
  double guess;  // of how often the next token matches too
};
constexpr std::array<LengthClass, 7> kClasses{
    {{kShortestMatch, 0.2}, {3, 0.3}, {4, 0.4}, {5, 0.55}, {8, 0.7}, {16, 0.85}, {kLongMatch, 0.95}}};

size_t class_of(int length) {
  return std::ranges::upper_bound(kClasses, length, {}, &LengthClass::shortest) - kClasses.begin() - 1;
}

}  // namespace

int& LookupDrafter::Index::latest_of(std::span<const Token> tokens) {
  const uint64_t pair = static_cast<uint64_t>(tokens[tokens.size() - 2]) << 32 | static_cast<uint32_t>(tokens.back());
  return latest[pair * 0x9e3779b97f4a7c15 >> (64 - kHashBits)];
}

void LookupDrafter::Index::add_end(std::span<const Token> tokens) {
  const int end = static_cast<int>(tokens.size());
  earlier.push_back(end < kShortestMatch ? 0 : std::exchange(latest_of(tokens), end));
}

// Among equally long matches, the one that it has been following wins, and then the latest.
void LookupDrafter::Index::find_match(std::span<const Token> tokens) {
  int end = earlier[tokens.size()];
  for (int tried = 0; end != 0 && tried < kMaxCandidates && match_length < kLongMatch; ++tried, end = earlier[end]) {
    int length = 0;
    while (length < std::min(end, kLongMatch) && tokens[end - 1 - length] == tokens[tokens.size() - 1 - length])
      ++length;
    if (length >= kShortestMatch && length > match_length) {
      match_end = end;
      match_length = length;
    }
  }
}

void LookupDrafter::start(const Sequence& sequence) {
  static_assert(kClasses.size() == kLengthClasses);
  Index& index = indexes_[sequence.seat];
  index.latest.assign(size_t{1} << kHashBits, 0);
  index.earlier.clear();
  index.match_end = index.match_length = 0;
  std::ranges::transform(kClasses, index.rates.begin(),
                         [](const LengthClass& each) { return Estimate(each.guess, kGuessWeight); });
  for (int end = 0; end <= sequence.known; ++end) index.add_end(sequence.known_tokens().first(end));
  index.find_match(sequence.known_tokens());
}

void LookupDrafter::follow(const Sequence& sequence) {
  Index& index = indexes_[sequence.seat];
  while (std::ssize(index.earlier) <= sequence.known) {
    const auto tokens = sequence.known_tokens().first(index.earlier.size());
    if (index.match_length > 0) {
      const bool right = tokens[index.match_end++] == tokens.back();
      Estimate& rate = index.rates[class_of(index.match_length)];
      rate.fade(kLookupMemory);
      rate.observe(right ? 1 : 0);
      index.match_length = right ? index.match_length + 1 : 0;
    }
    index.add_end(tokens);
    index.find_match(tokens);
  }
}

double LookupDrafter::chance(const Sequence& sequence, int index) const {
  const Index& own = indexes_[sequence.seat];
  return own.match_length == 0 ? 0 : own.rates[class_of(own.match_length + index)].value();
}

bool LookupDrafter::append(std::span<const Order> orders) {
  for (const Order& order : orders) {
    const int from = indexes_[order.sequence->seat].match_end;
    // A match near the end runs on into the draft itself, which continues a repeating pattern.
    for (int index = 0; index < order.tokens; ++index) {
      if (!order.sequence->add_draft(order.sequence->tokens[from + index])) break;
    }
  }
  return true;
}

}  // namespace sluice
