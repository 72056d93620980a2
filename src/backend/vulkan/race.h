#pragma once

#include "backend/backend.h"

namespace sluice::vulkan {

// Whether an integrated GPU multiplies a prompt faster than the CPU does. Both read the same memory, so they generate
// at about one speed. The answer is remembered for that pair, so that a machine keeps to one device and its bits.
bool outruns(Backend& gpu, Backend& cpu);

}  // namespace sluice::vulkan
