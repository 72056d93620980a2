#pragma once

#include "backend/cuda/device/ptx.cuh"

namespace sluice::cuda {

// A ring of stages in shared memory that some warps fill and others read. Each warp walks it with its own Ring.
class Ring {
 public:
  static constexpr int kMaxStages = 16;

  struct Gates {
    Barrier filled;
    Barrier emptied;
  };

  SLUICE_DEVICE Ring(Gates* gates, std::byte* memory, int stages, int stage_bytes)
      : first_gates_(kept_uniform(shared_address(gates))),
        end_of_gates_(kept_uniform(shared_address(gates + stages))),
        first_stage_(kept_uniform(shared_address(memory))),
        stage_bytes_(kept_uniform(stage_bytes)) {}

  // By the whole block, before any other use. A warp sets up one stage, since its lanes would take turns.
  SLUICE_DEVICE void init(int arrivals_to_fill, int reading_warps) {
    if (const uint32_t own = first_gates_ + warp_index() * sizeof(Gates); own < end_of_gates_ && lane_index() == 0) {
      shared_pointer<Gates>(own)->filled.init(arrivals_to_fill);
      shared_pointer<Gates>(own)->emptied.init(32 * reading_warps);
      publish_shared_writes();
    }
    __syncthreads();
  }

  // Calls copy(stage, barrier) for the next stage, once its readers have left it. The copies must arrive at the
  // barrier.
  SLUICE_DEVICE void fill(auto copy) {
    shared_pointer<Gates>(gates_)->emptied.wait(parity_ ^ 1);
    copy(shared_pointer(stage_), shared_pointer<Gates>(gates_)->filled);
    advance();
  }

  // Of the stage that is being filled.
  SLUICE_DEVICE int index() const { return (gates_ - first_gates_) / sizeof(Gates); }
  SLUICE_DEVICE int parity() const { return parity_; }

  // Readers take stages in order, and may hold several.
  struct Lease {
    uint32_t address;
    uint32_t gates;

    SLUICE_DEVICE const std::byte* data() const { return shared_pointer(address); }
    // By the whole warp. One lane could arrive for all, but that is no faster, and the race checker cannot follow it.
    SLUICE_DEVICE void release() const { shared_pointer<Gates>(gates)->emptied.arrive(); }
  };

  SLUICE_DEVICE Lease acquire() {
    shared_pointer<Gates>(gates_)->filled.wait(parity_);
    const Lease lease{stage_, gates_};
    advance();
    return lease;
  }

 private:
  SLUICE_DEVICE void advance() {
    gates_ += sizeof(Gates);
    stage_ += stage_bytes_;
    if (gates_ != end_of_gates_) return;
    gates_ = first_gates_;
    stage_ = first_stage_;
    parity_ ^= 1;
  }

  // Addresses in shared memory.
  uint32_t first_gates_;
  uint32_t end_of_gates_;
  uint32_t first_stage_;
  uint32_t stage_bytes_;
  uint32_t gates_ = first_gates_;
  uint32_t stage_ = first_stage_;
  int parity_ = 0;
};

}  // namespace sluice::cuda
