#pragma once

// Constrained decoding: which tokens may come next, so that a reply keeps to a Form.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "base/token.h"
#include "text/grammar/form.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::grammar {

// A form compiled for one vocabulary, with the masks found so far. Matchers on any threads may share one.
class Grammar;

// One for a model. Thread-safe.
class Compiler {
 public:
  // Cheap: the vocabulary is indexed when the first form is compiled.
  explicit Compiler(Tokenizer tokenizer);
  ~Compiler();

  // Recently used forms are kept, so a repeated request costs nothing.
  std::shared_ptr<const Grammar> compile(const Form& form) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

constexpr size_t mask_words(int logits_width) { return (static_cast<size_t>(logits_width) + 31) / 32; }

// Follows one reply through a grammar.
class Matcher {
 public:
  explicit Matcher(std::shared_ptr<const Grammar> grammar);
  Matcher(Matcher&& other) noexcept;
  Matcher& operator=(Matcher&& other) noexcept;
  ~Matcher();

  // Writes all of `mask`, which has mask_words(logits width) words: bit t % 32 of word t / 32 allows token t.
  // Tokens that end generation are allowed exactly when the reply is complete. Some token is always allowed.
  void fill_mask(std::span<uint32_t> mask);
  // Moves past the token if the mask allows it; otherwise returns false and changes nothing.
  bool accept(Token token);
  // Whether the reply may end here.
  bool complete() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace sluice::grammar
