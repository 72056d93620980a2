#pragma once

// DRY ("don't repeat yourself"): a token that would carry on an earlier stretch of text loses
// multiplier * base ^ (length of the stretch so far - allowed_length).

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backend/sampling.h"

namespace sluice {

struct DrySettings {
  float multiplier = 0;  // 0: off
  float base = 1.75F;    // below 1: off
  int allowed_length = 2;
  int window = 64;  // how many of the latest tokens are searched; -1: all
  // A stretch does not reach back past one of these texts, and a token that contains one is never penalised.
  std::vector<std::string> breakers{"\n", ":", "\"", "*"};
  std::function<std::string_view(Token)> spell;  // a token's bytes; Model::new_request sets it

  bool enabled() const { return multiplier != 0 && base >= 1 && window != 0; }
  // Fails, naming the setting, if one is outside its range.
  void check() const;
};

// Follows one sequence as it grows.
class Dry {
 public:
  explicit Dry(DrySettings settings);

  // What each candidate for the token after `tokens` loses, by ascending token.
  std::vector<Tally> deductions(std::span<const Token> tokens);

 private:
  bool has_breaker(std::string_view text, size_t ending_after) const;
  bool ends_a_breaker(std::span<const Token> tokens) const;

  DrySettings settings_;
  size_t longest_breaker_ = 0;
  int searched_ = 0;       // tokens that have been searched for breakers
  int unbroken_from_ = 0;  // the position after the last of those that ends one
};

}  // namespace sluice
