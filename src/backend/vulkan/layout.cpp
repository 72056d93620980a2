#include "backend/vulkan/layout.h"

#include <algorithm>

#include "backend/common/assessing.h"
#include "base/error.h"
#include "plan/buffers.h"
#include "plan/properties.h"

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
      mailbox(plan, limits, arenas.workspace, arenas.host, uploader),
      ngrams(arenas.host) {
  Lowering lowering{plan, limits, tuning, cache, mailbox, arenas.workspace, weights, ngrams, pipelines};
  require(lowering.most_rows(Extent::Tokens) <= kMaxGroups, "a step has at most {} tokens; lower -ub", kMaxGroups);
  require(most_patches(plan, limits) <= kMaxGroups, "an image has at most {} patches; lower --image-max-tokens",
          kMaxGroups);
  require(limits.offload.empty(), "weights cannot stay in the host's memory; use --device cuda or cpu");
  place_buffers(lowering);
  begin_step = lowering.pipeline({"begin_step", {tuning.row_threads()}});
  lower_plan(plan, "Vulkan", arenas.weights.counting(), stages, assessment, [&] {
    lowering.patches = plan.patches_of(static_cast<int>(stages.size()));
    stages.push_back(std::visit([&](const auto& op) { return lower(lowering, op); }, plan.ops[stages.size()]));
  });
  std::ranges::transform(lowering.scratch_bytes, scratch.begin(),
                         [&](int64_t bytes) { return arenas.workspace.take(bytes).address; });
}

void Layout::place_buffers(Lowering& lowering) {
  const Plan& plan = lowering.plan;
  std::vector<int64_t> sizes(plan.buffers);
  for (const ValueInfo& value : plan.values) {
    lowering.patches = value.patches;
    sizes[value.buffer] = round_up(4 * lowering.most_rows(value.rows) * value.width, Arena::kAlignment);
  }
  const int64_t piece = round_down(lowering.workspace.largest(), Arena::kAlignment);
  constexpr int kOpsSideBySide = 6;  // a router and a shared expert
  const PackedBuffers packed = pack_buffers(plan, sizes, piece, kOpsSideBySide);
  std::vector<int64_t> piece_sizes(ceil_div(packed.size, piece));
  for (size_t buffer = 0; buffer < sizes.size(); ++buffer) {
    int64_t& size = piece_sizes[packed.offsets[buffer] / piece];
    size = std::max(size, packed.offsets[buffer] % piece + sizes[buffer]);
  }
  std::vector<Address> pieces;
  for (const int64_t size : piece_sizes) pieces.push_back(lowering.workspace.take(size).address);
  for (const int64_t offset : packed.offsets) lowering.buffers.push_back(pieces[offset / piece] + offset % piece);

  for (const Op& op : plan.ops) {
    OpProperties used = properties(op);
    if (used.result.value) used.reads.push_back(*used.result.value);
    BufferSizes& of_op = buffer_sizes.emplace_back();
    for (const Value value : used.reads) of_op[lowering.buffers[plan[value].buffer]] = sizes[plan[value].buffer];
  }
}

Assessment assess_layout(Arenas& arenas, const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Assessment assessment;
  try {
    assessment = Layout(tuning, plan, limits, arenas).assessment;
  } catch (const Error& refusal) {
    assessment.refusals = {fmt::format("on Vulkan, {}", refusal.what())};
    assessment.kernels.assign(plan.ops.size(), {"refused", "refused"});
  }
  assessment.memory = {arenas.weight_bytes(), arenas.cache.used(), arenas.workspace.used()};
  return assessment;
}

}  // namespace sluice::vulkan
