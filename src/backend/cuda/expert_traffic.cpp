#include "backend/cuda/expert_traffic.h"

#include <numeric>

#include "base/log.h"

namespace sluice::cuda {
namespace {

constexpr int kStepsPerCount = 32;
constexpr int kStepsPerReport = 4096;

}  // namespace

ExpertTraffic::ExpertTraffic(const Plan& plan, const Offload& offload, Offloaded& offloaded, const CpuExperts* cpu,
                             Arena& workspace)
    : offload_(offload), offloaded_(offloaded), cpu_(cpu) {
  if (!offload.adapts && !offload.on_usage) return;
  for (const Op& op : plan[plan.text().ops]) {
    if (const auto* experts = std::get_if<Experts>(&op)) counts_.resize(counts_.size() + experts->count());
  }
  device_counts_ = workspace.take<uint32_t>(std::ssize(counts_));
}

uint32_t* ExpertTraffic::add_layer(int experts, Residence* residence) {
  if (device_counts_ == nullptr) return nullptr;
  const int64_t first = layers_.empty() ? 0 : layers_.back().first_count + std::ssize(usage_.back());
  layers_.push_back({first, residence, ExpertDemand(experts)});
  usage_.emplace_back(experts);
  return device_counts_ + first;
}

void ExpertTraffic::before_step(cudaStream_t stream) {
  if (layers_.empty() || ++steps_ % kStepsPerCount != 0) return;
  take_counts(stream);
  if (steps_ % kStepsPerReport == 0) report();
}

void ExpertTraffic::finish(cudaStream_t stream) {
  if (steps_ == 0) return;
  take_counts(stream);
  report();
}

void ExpertTraffic::take_counts(cudaStream_t stream) {
  const size_t bytes = counts_.size() * sizeof(uint32_t);
  check(cudaMemcpyAsync(counts_.data(), device_counts_, bytes, cudaMemcpyDeviceToHost, stream), "counting experts");
  check(cudaMemsetAsync(device_counts_, 0, bytes, stream), "counting experts");
  check(cudaStreamSynchronize(stream), "counting experts");
  for (size_t index = 0; index < layers_.size(); ++index) {
    Layer& layer = layers_[index];
    std::vector<int64_t>& usage = usage_[index];
    const std::span<const uint32_t> counts = std::span(counts_).subspan(layer.first_count, usage.size());
    for (size_t expert = 0; expert < usage.size(); ++expert) usage[expert] += counts[expert];
    const int64_t visits = std::accumulate(counts.begin(), counts.end(), int64_t{0});
    visits_ += visits;
    if (layer.residence == nullptr) {
      hits_ += visits;
      continue;
    }
    for (const int expert : layer.residence->on_device) hits_ += counts[expert];
    if (!offload_.adapts) continue;
    const ExpertDemand::Exchange exchange = layer.demand.update(counts, layer.residence->on_device);
    if (!exchange.leaving.empty()) offloaded_.exchange(*layer.residence, exchange.leaving, exchange.arriving);
    moves_ += std::ssize(exchange.leaving);
  }
}

void ExpertTraffic::report() {
  if (visits_ == 0) return;
  log::info("experts: {:.1f}% of {} visits found theirs on the device; {} moved there",
            100.0 * static_cast<double>(hits_) / static_cast<double>(visits_), visits_, moves_);
  visits_ = hits_ = moves_ = 0;
  if (offload_.on_usage) offload_.on_usage(usage_);
}

}  // namespace sluice::cuda
