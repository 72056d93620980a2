#pragma once

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/sparse.h"

namespace sluice::cuda {

// What the kernels need of an op that has chosen blocks.
BlockChoice block_choice(Lowering& lowering, const Attention& op);

}  // namespace sluice::cuda
