#pragma once

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

// Whether the position `back` before a sequence's new token is in this step, and so `back` rows before it. Each token
// of a generated run counts as a sequence, with the same page table.
SLUICE_DEVICE bool is_in_step(const Sequences& sequences, int sequence, int token, int back) {
  const int earlier = sequence - (back - token);
  return back <= token || (earlier >= 0 && sequences.tables[earlier] == sequences.tables[sequence]);
}

}  // namespace sluice::cuda
