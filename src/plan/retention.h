#pragma once

#include <cstdint>

#include "base/arithmetic.h"

namespace sluice {

// A page holds this many consecutive positions of one sequence, from a multiple of it.
constexpr int kPageTokens = 64;
constexpr int kMaxContext = 1 << 24;

constexpr int pages_for(int positions) { return ceil_div(positions, kPageTokens); }

using PageId = int32_t;
constexpr PageId kNoPage = -1;

// What a cache slot must keep of a sequence's past.
struct Retention {
  enum class Rule {
    All,     // a row for every position
    Window,  // rows for the last `window` positions
    State,   // one row, replaced by each step
    Step,    // a row for every patch of an Image step, and nothing after it
  };
  enum class Writing { Apart, InPlace };  // in place, the state that a step writes may be the one that it reads

  Rule rule = Rule::All;
  int window = 0;
  Writing writing = Writing::Apart;

  bool operator==(const Retention&) const = default;
};

}  // namespace sluice
