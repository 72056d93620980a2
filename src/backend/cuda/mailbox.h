#pragma once

#include <array>
#include <vector>

#include "backend/common/host_half.h"
#include "backend/common/page_tables.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/batch.h"
#include "backend/cuda/ops/begin_step.h"

namespace sluice::cuda {

// Carries steps to the device and their results back, through pinned host memory that kernels read and write
// themselves. So a step needs no copy call, and the host can write the next while this one runs.
class Mailbox {
 public:
  Mailbox(const Plan& plan, const Limits& limits, Arena& workspace);

  float* port(int index) const { return ports_.at(index); }

  // Writes the step's description.
  BatchShape post(const FlatStep& step);
  // Launches the kernel that takes the next description.
  Batch begin(const Queue& queue, const BatchShape& shape) const;
  // Once that step has finished.
  Delivery delivery(int place) const { return {places_[place].draws, places_[place].logits, host_port_}; }

 private:
  // Host memory for one step in flight.
  struct Place {
    std::byte* description = nullptr;
    PageEdit* edits = nullptr;
    Token* recent = nullptr;
    LogitBias* biases = nullptr;
    Tally* tallies = nullptr;
    uint32_t* masks = nullptr;
    float* logits = nullptr;
    DrawResult* draws = nullptr;
  };

  void lay_out_host_memory(const Plan& plan, Arena& host);
  DeviceOutput describe(const FlatStep& step, int index) const;

  Limits limits_;
  int positions_;
  int vocabulary_;
  PageTableMirror tables_;
  int64_t description_bytes_;
  PinnedMemory pinned_;
  std::array<Place, Program::kMaxStepsInFlight> places_;
  float* host_port_ = nullptr;

  std::byte* description_;
  unsigned* steps_begun_;
  PageId* pages_;
  Token* last_drawn_;
  std::vector<float*> ports_;
};

}  // namespace sluice::cuda
