#pragma once

#include <optional>
#include <vector>

#include "backend/sampling.h"

namespace sluice {

struct Candidate {
  Token token = 0;
  float logit = 0;
};

// A guess at what the draw will give at that position: the same draw, with the same noise, but among a few tokens, and
// without top-n-sigma, typical-p and XTC. None if the draw allows none of them.
std::optional<Token> draw_among(std::vector<Candidate> candidates, const Draw& draw, int position);

}  // namespace sluice
