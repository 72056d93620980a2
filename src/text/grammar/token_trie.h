#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "text/grammar/automaton.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::grammar {

using Mask = std::vector<uint32_t>;

inline void allow(Mask& mask, Token token) { mask[token / 32] |= 1U << token % 32; }
inline bool allows(const Mask& mask, Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

// A vocabulary's text tokens in a prefix tree, so that one dead byte rules out all that start with it.
//
// Inside a string nearly every token is allowed, and the walk would be long. But nearly every token is also plain:
// whole characters that end no string and begin no tag. Where any n plain characters may follow, the plain tokens of up
// to n come from a table, and the walk skips the branches that hold no others.
class TokenTrie {
 public:
  explicit TokenTrie(const Tokenizer& tokenizer);

  // Overwrites the mask, and returns the number of branches that it had to visit.
  size_t find_allowed(Automaton& automaton, Automaton::State state, Mask& mask) const;
  // One bit of that mask.
  bool allows(Automaton& automaton, Automaton::State state, Token token) const;
  // Whether the token can stand for its bytes.
  bool is_text(Token token) const;

 private:
  static constexpr uint32_t kMaxPlainRun = 32;

  // In depth-first order.
  struct Branch {
    uint8_t byte;
    uint8_t plain_run;  // the most characters of any token here or below; above kMaxPlainRun if one is not plain
    uint16_t depth;     // bytes before this one
    uint32_t end;       // of its descendants
    Token token;        // -1: none ends here
  };

  static std::vector<Branch> tree_of(const Tokenizer& tokenizer, const std::vector<Token>& tokens);

  Tokenizer tokenizer_;
  std::vector<Branch> all_;
  std::vector<Branch> not_plain_;  // the tokens that no table has, close together
  std::vector<Mask> plain_up_to_;  // by number of characters
};

}  // namespace sluice::grammar
