#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "plan/builder.h"

namespace sluice::checkup {

// Random weights of any format, which are the same on every machine.
class Noise {
 public:
  // From -1 to 1, times `scale`, plus `middle`.
  std::vector<float> values(int64_t count, float scale = 1, float middle = 0);
  Norm norm(int width) { return {values(width, 0.25F, 1), 1e-6F}; }

  // These belong to the builder's plan. A product by a matrix keeps about the size of its input.
  Weight table(PlanBuilder& plan, int rows, int columns, float scale = 1);
  Weight matrix(PlanBuilder& plan, Format format, int64_t rows, int64_t columns);

 private:
  uint32_t next();
  const std::vector<std::byte>& blocks_of(Format format);

  uint64_t state_ = 1;
  std::map<Format, std::vector<std::byte>> blocks_;
};

}  // namespace sluice::checkup
