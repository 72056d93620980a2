#include "backend/cuda/layout.h"

#include <algorithm>
#include <numeric>

#include "backend/common/assessing.h"
#include "backend/cuda/fusion.h"
#include "backend/cuda/lower_streams.h"
#include "plan/properties.h"

namespace sluice::cuda {

Layout::Layout(const Gpu& gpu, const BackendOptions& options, const Plan& plan, const Limits& limits, Arenas arenas,
               const CpuExperts* cpu)
    : arenas_(arenas),
      cache(plan, limits, arenas_.cache),
      mailbox(plan, limits, arenas_.workspace),
      media(plan, limits, arenas_.workspace),
      offloaded(arenas_.weights, arenas_.offloaded),
      traffic(plan, limits.offload, offloaded, cpu, arenas_.workspace),
      ngrams(plan, limits, cache, arenas_.workspace) {
  Lowering lowering{plan,
                    limits,
                    options,
                    gpu,
                    cache,
                    mailbox,
                    media,
                    arenas_.workspace,
                    offloaded,
                    traffic,
                    ngrams,
                    {arenas_.weights, offloaded, gpu},
                    {plan, limits, arenas_.workspace}};
  lower_plan(plan, "CUDA", arenas_.weights.counting(), stages, assessment, [&] {
    lower_next(lowering);
    if (plan.patches_of(lowering.op) == 0) first_image_turn = offloaded.turns();
  });
  if (options.enabled(Feature::Fusion)) fuse_generated_steps(lowering, stages);
  std::ranges::transform(stages, assessment.kernels.begin(), &Stage::kernels);
  offloaded.reserve_staging(arenas_.workspace);
  assessment.memory = {arenas_.weights.used(), arenas_.cache.used(), arenas_.workspace.used(),
                       arenas_.offloaded.used()};
}

Residence* Layout::residence_of(const Plan& plan, const Offload& offload, int index) {
  const Op& op = plan.ops[index];
  const std::optional<Value> out = properties(op).result.value;
  const bool streams = out && plan[*out].rows == ValueInfo::Rows::Tokens && !std::holds_alternative<Embed>(op);
  if (std::ranges::binary_search(offload.ops, index))
    return &offloaded.add_residence({.in_host = {0}, .streams = streams});
  const auto missing = offload.experts.find(index);
  if (missing == offload.experts.end()) return nullptr;

  const auto& experts = std::get<Experts>(op);
  std::vector<int> all(experts.count());
  std::iota(all.begin(), all.end(), 0);
  Residence residence{
      .in_host = offload.adapts ? all : missing->second, .experts = experts.count(), .streams = streams};
  std::ranges::set_difference(all, missing->second, std::back_inserter(residence.on_device));
  rows_that_stream = std::max(rows_that_stream, experts.count() / (plan[experts.routes].width / 2));
  return &offloaded.add_residence(std::move(residence));
}

void Layout::lower_next(Lowering& lowering) {
  const int index = lowering.op = static_cast<int>(stages.size());
  const Offload& offload = lowering.limits.offload;
  const std::span<const Op> rest = std::span(lowering.plan.ops).subspan(index);
  const int patches = lowering.plan.patches_of(index);
  lowering.activations.set_patches(patches);
  lowering.weights.place_in(residence_of(lowering.plan, offload, index));

  if (lowering.options.enabled(Feature::Fusion)) {
    const auto place = [&](int op) { lowering.weights.place_in(residence_of(lowering.plan, offload, op)); };
    for (Stage& stage : lower_connection(lowering, place)) stages.push_back(std::move(stage));
    if (std::ssize(stages) > index) return;
  }

  std::vector<const Linear*> together;
  for (const Op& op : rest.first(lowering.options.enabled(Feature::Fusion) ? linears_in_one_product(rest) : 0)) {
    const bool in_host = std::ranges::binary_search(offload.ops, index + std::ssize(together));
    if (in_host != (lowering.weights.residence() != nullptr)) break;
    together.push_back(&std::get<Linear>(op));
  }
  if (together.size() < 2)
    return stages.push_back(std::visit([&](const auto& op) { return lower(lowering, op); }, rest.front()));
  stages.push_back(lower(lowering, together));
  const std::string name = fmt::format("in the product of op {}", index);
  stages.resize(index + together.size(), {{name, name}, [](const Batch&) {}});
}

}  // namespace sluice::cuda
