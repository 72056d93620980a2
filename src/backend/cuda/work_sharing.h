#pragma once

// Products with offloaded matrices for generated tokens. The CPU computes some of what the device lacks while the rest
// crosses the bus, all within the step's graph.

#include <memory>
#include <optional>

#include "backend/backend.h"
#include "backend/common/host_worker.h"
#include "backend/cuda/ops/int8_gemv.h"
#include "backend/cuda/weights/offloaded.h"

namespace sluice::cuda {

class WorkSharing {
 public:
  WorkSharing(const Plan& plan, const Limits& limits, Offloaded& offloaded);

  // After the last matrix. `make_products` is null if the arena only counts.
  void reserve(Arena& workspace, const HostProductsMaker* make_products);

  // Null unless the CPU takes part.
  HostWorker* worker() const { return worker_.get(); }
  const HostExchange& exchange() const { return exchange_; }
  // Null if no experts are offloaded.
  ExpertTally* tally() const { return tally_; }

  // An op's experts, of which `first` is the first matrix. The CPU gets its rows from exchange().inputs.
  void bring_experts(const Queue& queue, const Matrix& first, const Assignments& routes, const Sequences& rows) const;
  // Waits for the CPU's rows, and returns the queue for the kernel that reads them.
  Queue wait_for_cpu(const Queue& queue) const;
  // After the op's last kernel.
  void finish_experts(const Queue& queue, const Matrix& first) const;

  // The whole of a dense product, whose operand is filled and has rows of that width.
  void multiply(const Queue& queue, ProductArgs product, int width) const;

 private:
  // Whether both the CPU and the bus take part.
  bool shares() const;
  Split split_of(int matrix) const;
  std::vector<HostSubject> subjects() const;
  void start_worker(std::unique_ptr<HostProducts> products, int64_t inputs, int64_t visits, int64_t results);

  const Plan& plan_;
  const Offload& offload_;
  Offloaded& offloaded_;
  int64_t most_tokens_;
  ExpertTally* tally_ = nullptr;
  BusClock* clocks_ = nullptr;  // by subject
  // For a dense product.
  float* share_ = nullptr;
  Strip* strips_ = nullptr;
  float* sums_ = nullptr;

  PinnedMemory pinned_;
  HostExchange exchange_;
  std::unique_ptr<HostWorker> worker_;
};

}  // namespace sluice::cuda
