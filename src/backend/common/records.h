#pragma once

// What the host half and a device's kernels both read.

#include <cstdint>

#include "plan/retention.h"

namespace sluice {

struct PageEdit {
  int32_t index = 0;  // into all page tables
  PageId page = kNoPage;
};

// Where an op with a state keeps its inputs for the drafts of a run. Each such op has rows for twice
// Limits::draft_rows, of which a step reads one half and writes the other.
struct alignas(16) Journal {
  int32_t accepted = 0;
  int32_t accepted_from = 0;
  int32_t drafted = 0;
  int32_t drafted_to = 0;
};

}  // namespace sluice
