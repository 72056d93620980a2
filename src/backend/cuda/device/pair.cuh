#pragma once

// Two blocks of a cluster that stream the same data into their rings. Each asks for half of it, for both, which halves
// the traffic from L2.

#include "backend/cuda/device/ring.cuh"

namespace sluice::cuda {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#define SLUICE_PAIR_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SLUICE_PAIR_ASM(...)
#endif

// It lies in shared memory.
class Pair {
 public:
  SLUICE_DEVICE static int rank() { return static_cast<int>(blockIdx.x % 2); }

  // By both whole blocks, after they have set up their rings.
  SLUICE_DEVICE void meet() {
    if (threadIdx.x < Ring::kMaxStages) other_is_ready_[threadIdx.x].init(1);
    __syncwarp();
    SLUICE_PAIR_ASM("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory");
  }

  // By one thread of each block, once that stage is free and expects its bytes. `parity` is that of the ring's turn.
  SLUICE_DEVICE void agree(int stage, int parity) {
    Barrier& ready = other_is_ready_[stage];
    SLUICE_PAIR_ASM(
        "{.reg .b32 other; mapa.shared::cluster.u32 other, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [other];}" ::
            "r"(shared_address(&ready)),
        "r"(rank() ^ 1)
        : "memory");
    ready.wait(parity);
  }

  // As Barrier::copy_bulk, to the same place in both blocks.
  SLUICE_DEVICE static void copy(Barrier& filled, std::byte* to, const std::byte* from, int bytes) {
    SLUICE_PAIR_ASM(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%0], [%1], %2, [%3], "
        "%4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(shared_address(&filled)), "h"(uint16_t{3})
        : "memory");
  }

 private:
  Barrier other_is_ready_[Ring::kMaxStages];
};

#undef SLUICE_PAIR_ASM

}  // namespace sluice::cuda
