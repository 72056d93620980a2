#pragma once

#include <memory>
#include <vector>

#include "backend/split/part.h"

namespace sluice::split {

// Runs the parts' programs as one. `limits` are those of the whole plan.
std::unique_ptr<Program> make_program(std::vector<Part> parts, const Limits& limits);

}  // namespace sluice::split
