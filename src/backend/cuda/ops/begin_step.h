#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/common/records.h"
#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

// What a step's description starts with.
struct alignas(16) StepHeader {
  const PageEdit* edits = nullptr;
  int edit_count = 0;
};

// A token that the device must look up: the last that the sequence drew.
constexpr Token last_drawn_by(int sequence) { return -1 - sequence; }

// Fetches the next step's description from pinned host memory. The device counts the steps itself, so this launch too
// is the same every time.
struct BeginStepArgs {
  std::array<const std::byte*, Program::kMaxStepsInFlight> descriptions{};
  int bytes = 0;  // a multiple of 16
  std::byte* copy = nullptr;
  Token* tokens = nullptr;  // within the copy
  int token_count = 0;
  unsigned* steps_begun = nullptr;
  PageId* pages = nullptr;
  const Token* last_drawn = nullptr;
};
void begin_step(const Queue& queue, const BeginStepArgs& args);

}  // namespace sluice::cuda
