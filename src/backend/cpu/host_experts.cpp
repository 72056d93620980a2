// A GPU's missing experts run as a plan of their own, in which each visit is a token with one route of weight 1.

#include "backend/cpu/host_experts.h"

#include <algorithm>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

enum Buffer { kIn, kRoutes, kOut, kBuffers };

ExpertWeights subset(const ExpertWeights& all, const std::vector<int>& experts) {
  ExpertWeights some;
  if (all.matrices.empty()) return some;
  const int64_t rows = all.matrices.front().rows;
  for (const int expert : experts) {
    some.matrices.push_back(all.matrices[expert]);
    if (!all.bias.empty()) std::copy_n(all.bias.begin() + expert * rows, rows, std::back_inserter(some.bias));
  }
  return some;
}

Plan plan_of(const Plan& whole, const std::map<int, std::vector<int>>& experts) {
  Plan plan{.buffers = kBuffers, .files = whole.files};
  const auto value = [&](Buffer buffer, int width) {
    plan.values.push_back({.width = width, .buffer = buffer});
    return Value{static_cast<int>(plan.values.size()) - 1};
  };
  for (const auto& [index, listed] : experts) {
    const auto& op = std::get<Experts>(whole.ops.at(index));
    plan.ops.emplace_back(Experts{.in = {value(kIn, whole[op.in.value].width), op.in.norm},
                                  .routes = value(kRoutes, 2),
                                  .gate = subset(op.gate, listed),
                                  .up = subset(op.up, listed),
                                  .down = subset(op.down, listed),
                                  .out = value(kOut, whole[op.out].width),
                                  .gating = op.gating});
  }
  return plan;
}

class CpuHostExperts final : public HostExperts {
 public:
  CpuHostExperts(const Kernels& kernels, int threads, const Plan& whole, std::map<int, std::vector<int>> experts,
                 int visits)
      : kernels_(kernels),
        pool_(threads),
        experts_(std::move(experts)),
        plan_(plan_of(whole, experts_)),
        limits_{.generated_rows = visits},
        weights_(plan_, pool_),
        cache_(plan_, {}),
        rows_(visits),
        region_(workspace_bytes(), Region::Pages::Small),
        carver_(region_.data()),
        mixture_(lay_out(carver_)) {}

  void run(int index, std::span<const Visit> visits) override {
    const auto entry = experts_.find(index);
    const auto& op = std::get<Experts>(plan_.ops.at(std::distance(experts_.begin(), entry)));
    const Context context{plan_,  kernels_, pool_, weights_,
                          cache_, buffers_, step_, std::span(rows_).first(visits.size())};
    for (int row = 0; row < std::ssize(visits); ++row) {
      std::copy_n(visits[row].in, plan_[op.in.value].width, context[op.in.value][row]);
      context[op.routes][row][0] =
          static_cast<float>(std::ranges::lower_bound(entry->second, visits[row].expert) - entry->second.begin());
      context[op.routes][row][1] = 1;
    }
    mixture_.run(context, op);
    for (int row = 0; row < std::ssize(visits); ++row)
      std::copy_n(context[op.out][row], plan_[op.out].width, visits[row].out);
  }

 private:
  Mixture lay_out(Carver& carver) {
    const int64_t width = std::ranges::max(plan_.values, {}, &ValueInfo::width).width;
    for (float*& buffer : buffers_) buffer = carver.take<float>(limits_.generated_rows * width);
    return {{plan_, limits_, pool_.size()}, carver};
  }
  int64_t workspace_bytes() {
    Carver counter;
    lay_out(counter);
    return counter.used();
  }

  const Kernels& kernels_;
  ThreadPool pool_;
  std::map<int, std::vector<int>> experts_;
  Plan plan_;
  Limits limits_;
  Weights weights_;
  Cache cache_;
  Step step_;
  std::vector<FlatRow> rows_;
  std::array<float*, kBuffers> buffers_{};
  Region region_;
  Carver carver_;
  Mixture mixture_;
};

}  // namespace

HostExpertsLoader host_experts_loader(const Kernels& kernels, int threads) {
  return [&kernels, threads](const Plan& plan, const std::map<int, std::vector<int>>& experts, int visits) {
    return std::make_unique<CpuHostExperts>(kernels, threads, plan, experts, visits);
  };
}

}  // namespace sluice::cpu
