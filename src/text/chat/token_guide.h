#pragma once

#include <cstdint>
#include <memory>
#include <span>

#include "base/token.h"

namespace sluice {

// Restricts what one sequence may draw: constrained output, a tool call's arguments, a reasoning budget.
// For each generated token the engine calls fill_mask, draws, then calls accept. One thread uses it at a time.
class TokenGuide {
 public:
  virtual ~TokenGuide() = default;

  // Whether the next token is restricted. Cheap. Most of a reply with tools is not.
  virtual bool constrains() const = 0;

  // Returns constrains(). If that is false it leaves `mask` alone, and otherwise overwrites all of it, so that bit
  // t % 32 of word t / 32 allows token t. The mask may cover more ids than the tokenizer has; those are not allowed.
  virtual bool fill_mask(std::span<uint32_t> mask) = 0;

  // One bit of that mask, without the cost of the others.
  virtual bool allows(Token token) const = 0;

  virtual void accept(Token token) = 0;

  // A guide in the same state, with which to look ahead along a draft. Cheap.
  virtual std::unique_ptr<TokenGuide> clone() const = 0;
};

}  // namespace sluice
