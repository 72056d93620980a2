#pragma once

// Constrained decoding: which tokens may come next, so that a reply keeps to a Form.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/grammar/form.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::grammar {

// A form compiled for one vocabulary, with the masks found so far. Matchers on any threads may share one.
class Grammar;
struct Explored;

// One for a model. Thread-safe.
class Compiler {
 public:
  // Cheap: the vocabulary is indexed when the first form is compiled.
  explicit Compiler(Tokenizer tokenizer);
  ~Compiler();

  // Recently used forms are kept, so a repeated request costs nothing. A schema fails as its Rigor says.
  std::shared_ptr<const Grammar> compile(const Form& form) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// A sentence for each keyword that is not enforced, with its schema's name and its place.
const std::vector<std::string>& relaxed_keywords(const Grammar& grammar);

constexpr size_t mask_words(int logits_width) { return (static_cast<size_t>(logits_width) + 31) / 32; }

// Follows one reply through a grammar. It is two pointers and a number, so to rewind, keep a copy.
class Matcher {
 public:
  explicit Matcher(std::shared_ptr<const Grammar> grammar);

  // Writes all of `mask`, which has mask_words(logits width) words: bit t % 32 of word t / 32 allows token t.
  // Tokens that end generation are allowed exactly when the reply is complete. Some token is always allowed.
  void fill_mask(std::span<uint32_t> mask) const;
  // The token's bit of that mask, at a small part of its cost.
  bool allows(Token token) const;
  // Moves past the token if it is allowed; otherwise returns false and changes nothing.
  bool accept(Token token);
  // The same for bytes, in which tags are marked as in a Form.
  bool accept(std::string_view bytes);
  // Whether the reply may end here.
  bool complete() const;

 private:
  std::shared_ptr<const Grammar> grammar_;
  std::shared_ptr<Explored> explored_;
  int32_t state_;  // of the automaton in `explored_`
};

}  // namespace sluice::grammar
