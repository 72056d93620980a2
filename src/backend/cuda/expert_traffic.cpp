#include "backend/cuda/expert_traffic.h"

#include <utility>

#include "base/log.h"

namespace sluice::cuda {
namespace {

constexpr int kStepsPerReport = 4096;

// Moves them to the host, and leaves zeros.
void take(cudaStream_t stream, void* to, void* counters, size_t bytes) {
  check(cudaMemcpyAsync(to, counters, bytes, cudaMemcpyDeviceToHost, stream), "counting experts");
  check(cudaMemsetAsync(counters, 0, bytes, stream), "counting experts");
  check(cudaStreamSynchronize(stream), "counting experts");
}

}  // namespace

ExpertTraffic::ExpertTraffic(const Plan& plan, const Offload& offload, const WorkSharing& sharing, Arena& workspace)
    : offload_(offload), sharing_(sharing) {
  if (!offload.on_usage) return;
  for (const Op& op : plan[plan.text().ops]) {
    if (const auto* experts = std::get_if<Experts>(&op)) counts_.resize(counts_.size() + experts->count());
  }
  device_counts_ = workspace.take<uint32_t>(std::ssize(counts_));
}

uint32_t* ExpertTraffic::add_layer(int experts) {
  if (device_counts_ == nullptr) return nullptr;
  usage_.emplace_back(experts);
  return device_counts_ + std::exchange(counts_in_use_, counts_in_use_ + experts);
}

void ExpertTraffic::before_step(cudaStream_t stream) {
  if (steps_ > 0 && steps_ % kStepsPerReport == 0) finish(stream);
  ++steps_;
}

void ExpertTraffic::finish(cudaStream_t stream) {
  if (steps_ == 0) return;
  if (sharing_.tally() != nullptr) take_tally(stream);
  if (!usage_.empty()) take_counts(stream);
}

void ExpertTraffic::take_counts(cudaStream_t stream) {
  take(stream, counts_.data(), device_counts_, counts_.size() * sizeof(uint32_t));
  auto count = counts_.begin();
  for (std::vector<int64_t>& layer : usage_) {
    for (int64_t& total : layer) total += *count++;
  }
  offload_.on_usage(usage_);
}

void ExpertTraffic::take_tally(cudaStream_t stream) const {
  ExpertTally tally{};
  take(stream, &tally, sharing_.tally(), sizeof tally);
  if (tally.visits == 0) return;
  const auto percent = [&](uint64_t count) {
    return 100 * static_cast<double>(count) / static_cast<double>(tally.visits);
  };
  log::info(
      "experts: {:.1f}% of {} visits found theirs on the device, and {:.1f}% went to the CPU; {} moved to the device",
      percent(tally.hits), tally.visits, percent(tally.by_cpu), tally.moves);
}

}  // namespace sluice::cuda
