#include "backend/cuda/stopwatch.h"

#include <utility>
#include <vector>

#include "backend/cuda/ops/stamp.h"

namespace sluice::cuda {

Stopwatch::Stopwatch(const Plan& plan, OnTimeline report)
    : report_(std::move(report)),
      bytes_((kSpareStamps + plan.ops.size() + 1) * sizeof(uint64_t)),
      stamps_(allocate_device(bytes_)) {
  for (Flight& flight : flights_) flight.stamps = allocate_pinned(bytes_);
}

void Stopwatch::start(const Queue& queue, OpRange ops) const {
  for (int index = -kSpareStamps; index <= 0; ++index) stamp(queue, stamp_before(ops.begin + index));
}

void Stopwatch::lap(const Queue& queue, int op) const { stamp(queue, stamp_before(op + 1)); }

void Stopwatch::fetch(cudaStream_t stream, int place, Role role, OpRange ops) {
  Flight& flight = flights_[place];
  flight.role = role;
  flight.ops = ops;
  check(cudaMemcpyAsync(flight.stamps.get(), stamps_.get(), bytes_, cudaMemcpyDeviceToHost, stream), "timing a step");
}

void Stopwatch::report(int place) const {
  const auto& [role, ops, memory] = flights_[place];
  const uint64_t* stamps = reinterpret_cast<const uint64_t*>(memory.get()) + kSpareStamps;
  const double own_cost = static_cast<double>(stamps[ops.begin] - stamps[ops.begin - kSpareStamps]) / kSpareStamps;
  std::vector<double> seconds;
  for (int op = ops.begin; op < ops.end; ++op)
    seconds.push_back((static_cast<double>(stamps[op + 1] - stamps[op]) - own_cost) * 1e-9);
  report_(role, ops.begin, seconds);
}

}  // namespace sluice::cuda
