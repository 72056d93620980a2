#pragma once

#include <array>

#include "backend/backend.h"
#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

// Times each op of a step, for Limits::on_timeline, by a stamp after each.
class Stopwatch {
 public:
  Stopwatch(const Plan& plan, OnTimeline report);

  // These two are among a step's launches, and so in its graph.
  void start(const Queue& queue, OpRange ops) const;
  void lap(const Queue& queue, int op) const;

  // After the step's launches, and then once it has finished.
  void fetch(cudaStream_t stream, int place, Role role, OpRange ops);
  void report(int place) const;

 private:
  struct Flight {
    Role role = Role::Prompt;
    OpRange ops;
    PinnedMemory stamps;
  };

  uint64_t* stamp_before(int op) const { return reinterpret_cast<uint64_t*>(stamps_.get()) + kSpareStamps + op; }

  // Before the first op, some stamps follow each other directly. That shows what one costs.
  static constexpr int kSpareStamps = 8;

  OnTimeline report_;
  size_t bytes_;
  DeviceMemory stamps_;
  std::array<Flight, Program::kMaxStepsInFlight> flights_;
};

}  // namespace sluice::cuda
