#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/stamp.h"

namespace sluice::cuda {
namespace {

__global__ void stamp_kernel(uint64_t* time) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  *time = now;
}

}  // namespace

void stamp(const Queue& queue, uint64_t* time) { launch(queue, stamp_kernel, {.blocks = dim3(1), .threads = 1}, time); }

}  // namespace sluice::cuda
