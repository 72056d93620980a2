#pragma once

#include <functional>
#include <vector>

#include "backend/cuda/lowering.h"

namespace sluice::cuda {

// A stage for each op of the hyper-connection that begins with the op at hand, or none if it begins none. place(op)
// decides where the matrices that follow go.
std::vector<Stage> lower_connection(Lowering& lowering, const std::function<void(int op)>& place);

}  // namespace sluice::cuda
