#pragma once

// What the cache knows a sequence by.

#include <memory>
#include <span>
#include <string_view>

#include "base/token.h"
#include "cache/digest.h"

namespace sluice {

struct Picture;

// Positions of a prompt that stand for something other than text, such as an image. Their tokens are placeholders.
struct Media {
  int first = 0;
  int count = 0;
  Digest digest{};                         // of all that their rows depend on
  std::shared_ptr<const Picture> picture;  // what the engine makes those rows of

  bool operator==(const Media& other) const {
    return first == other.first && count == other.count && digest == other.digest;
  }
};

// The start of a sequence.
struct Prefix {
  std::span<const Token> tokens;
  std::span<const Media> media;  // all of the sequence's, ascending, though they may lie past `tokens`
  std::string_view owner;        // owners share nothing
};

// Whether the cache would serve the one to the other.
bool operator==(const Prefix& left, const Prefix& right);

}  // namespace sluice
