#pragma once

#include <array>
#include <vector>

#include "engine/drafting/drafter.h"

namespace sluice {

// Finds the longest earlier occurrence of a sequence's last tokens, and drafts what followed it. Every new token shows
// whether that would have been right, so it learns its chances without drafting anything.
class LookupDrafter final : public Drafter {
 public:
  explicit LookupDrafter(int sequences) : indexes_(sequences) {}

  void start(const Sequence& sequence) override;
  void follow(const Sequence& sequence) override;
  double chance(const Sequence& sequence, int index) const override;
  int steps_for(int /*tokens*/) const override { return 0; }
  bool append(std::span<const Order> orders) override;
  void record(const Sequence& /*sequence*/, int /*drafted*/, int /*accepted*/) override {}

 private:
  static constexpr int kLengthClasses = 7;

  // An end is a position, taken as the end of the tokens before it. 0 stands for none.
  struct Index {
    std::vector<int> latest;   // by the hash of a pair of tokens: its latest end
    std::vector<int> earlier;  // by end: the end before it with the same hash
    int match_end = 0;
    int match_length = 0;
    std::array<Estimate, kLengthClasses> rates;  // by the match's length

    int& latest_of(std::span<const Token> tokens);
    void add_end(std::span<const Token> tokens);
    void find_match(std::span<const Token> tokens);
  };

  std::vector<Index> indexes_;
};

}  // namespace sluice
