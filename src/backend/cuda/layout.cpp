#include "backend/cuda/layout.h"

#include <algorithm>

#include "backend/common/assessing.h"
#include "backend/cuda/fusion.h"
#include "backend/cuda/lower_streams.h"
#include "plan/properties.h"

namespace sluice::cuda {

Layout::Layout(const Gpu& gpu, const BackendOptions& options, const Plan& plan, const Limits& limits, Arenas arenas,
               Hosting hosting)
    : arenas_(arenas),
      cache(plan, limits, arenas_.cache),
      mailbox(plan, limits, arenas_.workspace),
      media(plan, limits, arenas_.workspace),
      offloaded(arenas_.weights, hosting.pins),
      streamer(offloaded),
      sharing(plan, limits, offloaded),
      traffic(plan, limits.offload, sharing, arenas_.workspace),
      ngrams(plan, limits, cache, arenas_.workspace) {
  Lowering lowering{plan,
                    limits,
                    options,
                    gpu,
                    cache,
                    mailbox,
                    media,
                    arenas_.workspace,
                    sharing,
                    traffic,
                    ngrams,
                    {arenas_.weights, offloaded, gpu},
                    {plan, limits, arenas_.workspace}};
  lower_plan(plan, "CUDA", arenas_.weights.counting(), stages, assessment, [&] {
    lower_next(lowering);
    // What has been copied need not be resident twice.
    if (!hosting.pins) return;
    for (const MappedFile* file : plan.files) file->release(file->bytes());
  });
  if (options.enabled(Feature::Fusion)) fuse_generated_steps(lowering, stages);
  std::ranges::transform(stages, assessment.kernels.begin(), &Stage::kernels);
  offloaded.reserve_transit(arenas_.workspace);
  streamer.reserve(plan, gpu, arenas_.workspace);
  sharing.reserve(arenas_.workspace, hosting.make_products);
  assessment.memory = {arenas_.weights.used(), arenas_.cache.used(), arenas_.workspace.used(), offloaded.host_bytes()};
}

Residence* Layout::residence_of(const Plan& plan, const Offload& offload, int index) {
  const Op& op = plan.ops[index];
  const std::optional<Value> out = properties(op).result.value;
  const bool streams = out && plan[*out].rows == ValueInfo::Rows::Tokens;
  if (std::ranges::binary_search(offload.ops, index)) {
    // The output head is shared with tables and drafting heads, whose kernels take tiles.
    const bool is_product = std::holds_alternative<Linear>(op) || std::holds_alternative<GatedLinear>(op);
    return &offloaded.add_residence(
        {.op = index, .in_place = !is_product || (!streams && plan.layer_of(index) < 0), .streams = streams});
  }
  if (!offload.experts.contains(index)) return nullptr;
  const auto& experts = std::get<Experts>(op);
  return &offloaded.add_residence(
      {.op = index,
       .streams = streams,
       .homes = homes_of_experts(offload, index, experts.count(), plan[experts.routes].width / 2),
       .cache = {.experts = experts.count()}});
}

void Layout::lower_next(Lowering& lowering) {
  const int index = lowering.op = static_cast<int>(stages.size());
  const Offload& offload = lowering.limits.offload;
  const std::span<const Op> rest = std::span(lowering.plan.ops).subspan(index);
  const int patches = lowering.plan.patches_of(index);
  lowering.activations.set_patches(patches);
  lowering.weights.place_in(residence_of(lowering.plan, offload, index));

  if (lowering.options.enabled(Feature::Fusion)) {
    // Its fused kernel reads tiles.
    const auto place = [&](int op) {
      Residence* residence = residence_of(lowering.plan, offload, op);
      if (residence != nullptr) residence->in_place = true;
      lowering.weights.place_in(residence);
    };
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
