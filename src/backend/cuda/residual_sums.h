#pragma once

// Gemma normalises what a block computes before it adds that to the residual stream. In a generated step such a Combine
// becomes the start of the next product's norm, which saves its kernel.

#include <vector>

#include "backend/cuda/lowering.h"

namespace sluice::cuda {

// It leaves the products open to other fusions.
void fuse_residual_sums(Lowering& lowering, std::vector<Stage>& stages);

}  // namespace sluice::cuda
