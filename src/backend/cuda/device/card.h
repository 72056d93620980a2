#pragma once

#include "backend/backend.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/settings.h"

namespace sluice::cuda {

struct Card {
  int index = 0;
  Gpu gpu;

  // The current card of the calling thread. Throws if this build has no kernels for it.
  static Card current(const BackendOptions& options);

  // Makes it the current one.
  void select() const { check(cudaSetDevice(index), "selecting the device"); }

  // In bytes a second.
  double measure_bandwidth() const;
};

}  // namespace sluice::cuda
