#pragma once

// A value's encoding is chosen by the ops that read it. Every op can read floats, so any order of ops runs. A value is
// left in 16 bits only if its op computes it so and all of its readers take it so.

#include <vector>

#include "plan/plan.h"

namespace sluice::cuda {

enum class Encoding {
  Floats,
  ProductOperand,  // F16, scaled by a power of two and padded to whole slabs
  F16Queries,      // as they are, in the type of the keys that they meet
  BF16Queries,
};

// One for each of the plan's values.
std::vector<Encoding> choose_encodings(const Plan& plan);

}  // namespace sluice::cuda
