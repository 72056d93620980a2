#include "backend/vulkan/layout.h"

#include <algorithm>

#include "base/error.h"

namespace sluice::vulkan {

Arenas::Arenas(const Tuning& tuning)
    : weights(Storage::Device, tuning.largest_buffer),
      textures(Storage::Texture, tuning.largest_texture),
      cache(Storage::Device, tuning.largest_buffer),
      workspace(Storage::Device, tuning.largest_buffer),
      host(Storage::Host, tuning.largest_buffer) {}

Arenas::Arenas(Device& device, const Arenas& counted)
    : weights(device, counted.weights),
      textures(device, counted.textures),
      cache(device, counted.cache),
      workspace(device, counted.workspace),
      host(device, counted.host) {}

Layout::Layout(const Tuning& tuning, const Plan& plan, const Limits& limits, Arenas& arenas, Pipelines* pipelines,
               Uploader* uploader)
    : weights(tuning.textures ? arenas.textures : arenas.weights, arenas.weights, uploader),
      cache(plan, limits, arenas.cache, weights),
      mailbox(plan, limits, arenas.workspace, arenas.host, uploader) {
  Lowering lowering{plan, limits, tuning, cache, mailbox, weights, pipelines};
  require(lowering.most_rows(Extent::Tokens) <= kMaxGroups, "a step has at most {} tokens; lower -ub", kMaxGroups);
  require(limits.offload.empty(), "weights cannot stay in the host's memory; use --device cuda or cpu");
  std::vector<int64_t> sizes(plan.buffers);
  for (const ValueInfo& value : plan.values)
    sizes[value.buffer] = std::max(sizes[value.buffer], 4 * lowering.most_rows(value.rows) * value.width);
  for (const int64_t size : sizes) lowering.buffers.push_back(arenas.workspace.take(size).address);
  begin_step = lowering.pipeline({"begin_step", {tuning.row_threads()}});
  for (const Op& op : plan.ops) {
    try {
      stages.push_back(std::visit([&](const auto& known) { return lower(lowering, known); }, op));
    } catch (const Error& refusal) {
      if (!arenas.weights.counting()) throw;
      stages.push_back({{"refused", "refused"}, {}});
      const std::string reason = fmt::format("on Vulkan, {}", refusal.what());
      if (std::ranges::find(refusals, reason) == refusals.end()) refusals.push_back(reason);
    }
  }
  std::ranges::transform(lowering.scratch_bytes, scratch.begin(),
                         [&](int64_t bytes) { return arenas.workspace.take(bytes).address; });
}

Assessment assess_layout(Arenas& arenas, const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Assessment assessment;
  try {
    const Layout layout(tuning, plan, limits, arenas);
    assessment.refusals = layout.refusals;
    for (const Stage& stage : layout.stages) assessment.kernels.push_back(stage.kernels);
  } catch (const Error& refusal) {
    assessment.refusals = {fmt::format("on Vulkan, {}", refusal.what())};
    assessment.kernels.assign(plan.ops.size(), {"refused", "refused"});
  }
  assessment.memory = {arenas.weight_bytes(), arenas.cache.used(), arenas.workspace.used()};
  return assessment;
}

}  // namespace sluice::vulkan
