#pragma once

#include <map>
#include <optional>
#include <span>
#include <vector>

#include "engine/request.h"

namespace sluice {

// Puts a sequence's past into its draws. The latest tokens go as they are, so that some may still be in flight, and the
// older ones as tallies.
class Penalties {
 public:
  Penalties(const Request& request, std::span<const Token> prompt);

  // If so, only the draw that follows the last known token is right: no step may go ahead, and no draft is of use.
  bool needs_last_token() const { return dry_ || counts_reply_apart_ || slides_in_tallies(); }

  // Called each time the known tokens grow.
  void update(std::span<const Token> known);

  // `tokens` are the known ones and any in flight, up to the one whose logits are drawn from.
  void add_to(Draw& draw, std::span<const Token> tokens) const;

 private:
  // How often each token occurs in a range that only moves forwards.
  struct Counter {
    void move_to(std::span<const Token> tokens, int new_begin, int new_end);

    std::map<Token, int> counts;
    int begin = 0;
    int end = 0;
  };

  bool slides_in_tallies() const { return window_ > kMaxPenaltyWindow && window_ != kUnlimited; }
  int first_counted(int length) const { return std::max(first_, length - window_); }

  SamplerSettings settings_;
  int prompt_length_;
  // The back end's penalties count the last `window_` tokens, but none before `first_`.
  int first_ = 0;
  int window_ = 0;
  // The repeat penalty has that count, so the frequency and presence penalties become deductions.
  bool counts_reply_apart_ = false;

  Counter older_;
  Counter reply_;
  std::optional<Dry> dry_;
  std::vector<Tally> tallies_;
};

}  // namespace sluice
