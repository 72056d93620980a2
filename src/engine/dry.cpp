#include "engine/dry.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "base/error.h"

namespace sluice {
namespace {

constexpr size_t kMaxBreakers = 64;
constexpr size_t kMaxBreakerBytes = 256;
constexpr double kMaxDeduction = 1e30;  // as good as a ban, but a logit stays finite

// Element `back` is the length of the longest stretch that ends both at the end of `tokens` and `back` tokens before
// it. This is the Z algorithm from the right, so the time is linear.
std::vector<int> repeated_lengths(std::span<const Token> tokens) {
  const int count = static_cast<int>(tokens.size());
  const auto from_end = tokens.rbegin();
  std::vector<int> lengths(count);
  int furthest = 0;  // the `back` whose stretch reaches furthest
  for (int back = 1; back < count; ++back) {
    const int known_to_match = furthest + lengths[furthest] - back;
    int length = known_to_match > 0 ? std::min(known_to_match, lengths[back - furthest]) : 0;
    while (back + length < count && from_end[length] == from_end[back + length]) ++length;
    lengths[back] = length;
    if (length > known_to_match) furthest = back;
  }
  return lengths;
}

}  // namespace

void DrySettings::check() const {
  require(std::isfinite(multiplier) && std::isfinite(base), "dry_multiplier and dry_base must be finite");
  require(allowed_length >= 0, "dry_allowed_length must be 0 or more, not {}", allowed_length);
  require(window >= -1, "dry_penalty_last_n must be 0 or more, or -1 for all, not {}", window);
  require(breakers.size() <= kMaxBreakers, "{} DRY sequence breakers are too many; the limit is {}", breakers.size(),
          kMaxBreakers);
  for (const std::string& breaker : breakers) {
    require(!breaker.empty() && breaker.size() <= kMaxBreakerBytes,
            "a DRY sequence breaker must have from 1 to {} bytes, not {}", kMaxBreakerBytes, breaker.size());
  }
  require(!enabled() || breakers.empty() || spell, "DRY's sequence breakers need the model's tokenizer");
}

Dry::Dry(DrySettings settings) : settings_(std::move(settings)) {
  for (const std::string& breaker : settings_.breakers) longest_breaker_ = std::max(longest_breaker_, breaker.size());
}

bool Dry::has_breaker(std::string_view text, size_t ending_after) const {
  return std::ranges::any_of(settings_.breakers, [&](const std::string& breaker) {
    const size_t earliest = ending_after - std::min(ending_after, breaker.size() - 1);
    return text.find(breaker, earliest) != std::string_view::npos;
  });
}

// Whether one ends within the last token. It may begin in earlier ones.
bool Dry::ends_a_breaker(std::span<const Token> tokens) const {
  if (settings_.breakers.empty()) return false;
  std::string text;
  for (const Token token : tokens.last(std::min(tokens.size(), longest_breaker_))) text += settings_.spell(token);
  return has_breaker(text, text.size() - settings_.spell(tokens.back()).size());
}

std::vector<Tally> Dry::deductions(std::span<const Token> tokens) {
  const int end = static_cast<int>(tokens.size());
  const int window = settings_.window < 0 ? end : std::min(settings_.window, end);
  for (int position = end; position > std::max(searched_, end - window); --position) {
    if (!ends_a_breaker(tokens.first(position))) continue;
    unbroken_from_ = position;
    break;
  }
  searched_ = end;
  const int unbroken = end - unbroken_from_;
  if (unbroken < settings_.allowed_length) return {};

  const std::vector<int> lengths = repeated_lengths(tokens.last(window));
  std::map<Token, int> longest;  // of the stretches that each token has followed
  for (int back = 1; back < window; ++back) {
    if (lengths[back] < settings_.allowed_length) continue;
    int& length = longest[tokens[end - back]];
    length = std::max(length, std::min(lengths[back], unbroken));
  }

  std::vector<Tally> tallies;
  for (const auto& [token, length] : longest) {
    if (!settings_.breakers.empty() && has_breaker(settings_.spell(token), 0)) continue;
    const double deduction = settings_.multiplier * std::pow(double{settings_.base}, length - settings_.allowed_length);
    tallies.push_back(
        {.token = token, .deduction = static_cast<float>(std::clamp(deduction, -kMaxDeduction, kMaxDeduction))});
  }
  return tallies;
}

}  // namespace sluice
