#include "backend/vulkan/cpu_experts.h"

#include <algorithm>
#include <cmath>
#include <optional>

namespace sluice::vulkan {
namespace {

// Fewer threads do not read memory faster than the bus does.
constexpr int kLeastThreads = 4;

StoredMatrix stored(const ExpertWeights& weights, int expert) {
  if (weights.matrices.empty()) return {};
  const Weight& weight = weights.matrices[expert];
  return {.data = weight.data,
          .format = weight.format,
          .rows = static_cast<int>(weight.rows),
          .columns = static_cast<int>(weight.columns),
          .scale = weight.scale,
          .bias = weights.bias.empty() ? nullptr : &weights.bias[expert * weight.rows]};
}

void normalise(std::span<float> row, const Norm& norm) {
  double squares = 0;
  for (const float x : row) squares += double{x} * x;
  const auto factor = static_cast<float>(1 / std::sqrt(squares / static_cast<double>(row.size()) + norm.epsilon));
  for (size_t i = 0; i < row.size(); ++i) row[i] *= factor * norm.weight[i];
}

}  // namespace

bool cpu_computes_experts(const Tuning& tuning, const Plan& plan, const Offload& offload) {
  if (offload.experts.empty() || offload.worker == Offload::Worker::Gpu) return false;
  if (offload.worker == Offload::Worker::Cpu) return true;
  // The CPU reads the file's pages, which must stay in memory beside the copy that prompts read.
  int64_t bytes = 0;
  for (const auto& [op, missing] : offload.experts) {
    for (const Weight& matrix : std::get<Experts>(plan.ops[op]).one_expert())
      bytes += matrix.bytes() * std::ssize(missing);
  }
  return tuning.host_threads >= kLeastThreads && 2 * bytes <= tuning.host_bytes / 4 * 3;
}

CpuExperts::CpuExperts(const Plan& plan, const Limits& limits, Arena& host) {
  int width = 0;
  int routes = 0;
  for (const auto& [index, missing] : limits.offload.experts) {
    const auto& op = std::get<Experts>(plan.ops[index]);
    width = std::max({width, plan[op.in.value].width, plan[op.out].width});
    routes = std::max(routes, plan[op.routes].width);
  }
  const int64_t row_bytes = int64_t{4} * limits.generated_rows;
  inputs_ = host.take(row_bytes * width);
  routes_ = host.take(row_bytes * routes);
  results_ = host.take(row_bytes * routes / 2 * width);
  visits_.reserve(int64_t{limits.generated_rows} * routes / 2);
}

std::function<void(int)> CpuExperts::work_for(const Experts& op, int used, std::span<const int> missing) {
  const auto experts = std::make_shared<std::vector<std::optional<HostProducts::Expert>>>(op.count());
  for (const int expert : missing)
    (*experts)[expert] = {stored(op.gate, expert), stored(op.up, expert), stored(op.down, expert)};
  return [this, &op, used, experts](int tokens) {
    const int64_t in_width = op.up.matrices.front().columns;
    const int64_t out_width = op.down.matrices.front().rows;
    visits_.clear();
    for (int line = 0; line < tokens * used; ++line) {
      const auto& expert =
          experts->at(static_cast<size_t>(routes_.host<float>()[line / used * 2 * used + line % used]));
      if (expert) visits_.push_back({&*expert, line / used, results_.host<float>() + line * out_width});
    }
    if (visits_.empty()) return;
    std::ranges::sort(visits_, std::less{}, &HostProducts::Visit::expert);
    for (int token = 0; token < tokens && op.in.norm; ++token)
      normalise({inputs_.host<float>() + token * in_width, static_cast<size_t>(in_width)}, *op.in.norm);
    products_->run_experts(inputs_.host<float>(), tokens, op.gating, visits_);
  };
}

}  // namespace sluice::vulkan
