#pragma once

#include <cstdint>

#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

// Writes the device's clock, in nanoseconds, once the kernels before it have ended. The next kernel may still start
// early.
void stamp(const Queue& queue, uint64_t* time);

}  // namespace sluice::cuda
