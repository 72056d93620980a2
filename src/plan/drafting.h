#pragma once

// What a plan says of its Draft pass, beyond the ops.

#include <optional>
#include <vector>

#include "base/token.h"
#include "plan/ops.h"

namespace sluice {

// Tokens that a step does not score: no draw gives one, and their logits are not defined. Both ends are multiples of
// kAlignment.
struct VocabularyGap {
  static constexpr int kAlignment = 256;
  Token begin = 0;
  Token end = 0;

  constexpr bool contains(Token token) const { return begin <= token && token < end; }
  constexpr int size() const { return end - begin; }
  auto operator<=>(const VocabularyGap&) const = default;
};

// Most of a head's step is the output matrix, and most of its rows are of tokens that a given text never has.
struct Shortlists {
  Value logits;                     // the result of a Linear with one part, whose rows in a gap need not be read
  std::vector<VocabularyGap> gaps;  // that a Draft step may name, the widest first
};

// A Draft pass that guesses a block of tokens in one step. A run is the last known token and then masks, and the pass
// gives the host a Candidates row for each mask.
struct BlockDrafting {
  // DFlash2's. It adds to a candidate's logit the sum of successors[candidate] * predecessors[token before] * the end
  // of the row. The host reads these tables, a few rows for each guess.
  struct Selector {
    Weight predecessors;
    Weight successors;
  };

  int size = 0;  // the most rows of a run
  Token mask = 0;
  int candidates = 0;
  float logit_scale = 1;
  float softcap = 0;          // after the scale; 0: none
  std::vector<Token> tokens;  // of each logit; empty if there is one for every token
  std::optional<Selector> selector;
};

}  // namespace sluice
