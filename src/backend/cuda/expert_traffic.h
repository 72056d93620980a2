#pragma once

#include <vector>

#include "backend/cuda/work_sharing.h"

namespace sluice::cuda {

// Reports how the cache of experts fares, and counts the experts that generated tokens choose if a profile is wanted.
class ExpertTraffic {
 public:
  ExpertTraffic(const Plan& plan, const Offload& offload, const WorkSharing& sharing, Arena& workspace);

  // For each Experts op in turn. Returns its counters on the device, or null if nothing is counted.
  uint32_t* add_layer(int experts);

  // Before each generated step. Now and then it waits for the stream, and reports.
  void before_step(cudaStream_t stream);
  // After the last step.
  void finish(cudaStream_t stream);

 private:
  void take_counts(cudaStream_t stream);
  void take_tally(cudaStream_t stream) const;

  const Offload& offload_;
  const WorkSharing& sharing_;
  std::vector<uint32_t> counts_;  // empty if nothing is counted
  uint32_t* device_counts_ = nullptr;
  int64_t counts_in_use_ = 0;
  ExpertUsage usage_;
  int64_t steps_ = 0;
};

}  // namespace sluice::cuda
