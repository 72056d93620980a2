#pragma once

// How a Q4_0 cache rounds each 32 elements to codes from -8 to 7, times a scale. A trial scales the block so that its
// element of the largest magnitude becomes -reach, and takes the nearest codes. The first trial whose codes fit best by
// least squares is kept, with that fit's scale. This has a tenth less squared error than a fixed reach of 8.
// shaders/rope_and_store.comp has the same numbers.

namespace sluice {

constexpr int kNibbleTrials = 3;
constexpr float nibble_reach(int trial) { return 7.6F + 0.5F * static_cast<float>(trial); }

// A block that is all below this becomes zeros, as its F16 scale would make it.
constexpr float kLeastNibbleExtreme = 0x1p-23F;

}  // namespace sluice
