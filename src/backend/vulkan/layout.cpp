#include "backend/vulkan/layout.h"

#include <algorithm>

#include "backend/common/assessing.h"
#include "base/error.h"
#include "plan/buffers.h"
#include "plan/properties.h"

namespace sluice::vulkan {

namespace {

// The CPU's arithmetic is not the device's, so its experts stay where they are.
bool moves_experts(const Tuning& tuning, const Plan& plan, const Offload& offload) {
  return offload.adapts && !cpu_computes_experts(tuning, plan, offload);
}

Residence residence_of(const Offload& offload, int op, bool moves) {
  const auto missing = offload.experts.find(op);
  if (missing != offload.experts.end()) return {.missing = missing->second, .host_has_all = moves};
  return {.in_host = std::ranges::binary_search(offload.ops, op)};
}

}  // namespace

Arenas::Arenas(const Tuning& tuning)
    : weights(Storage::Device, tuning.largest_buffer),
      textures(Storage::Texture, tuning.largest_texture),
      cache(Storage::Device, tuning.largest_buffer),
      workspace(Storage::Device, tuning.largest_buffer),
      host(Storage::Host, tuning.largest_buffer),
      offloaded(Storage::Host, tuning.largest_buffer) {}

Arenas::Arenas(Device& device, const Arenas& counted)
    : weights(device, counted.weights),
      textures(device, counted.textures),
      cache(device, counted.cache),
      workspace(device, counted.workspace),
      host(device, counted.host),
      offloaded(device, counted.offloaded) {}

Layout::Layout(const Tuning& tuning, const Plan& plan, const Limits& limits, Arenas& arenas, Pipelines* pipelines,
               Uploader* uploader)
    : weights(tuning.textures ? arenas.textures : arenas.weights, arenas.weights, arenas.offloaded, uploader),
      cache(plan, limits, arenas.cache, weights),
      mailbox(plan, limits, arenas.workspace, arenas.host, uploader),
      ngrams(arenas.host),
      traffic(limits.offload, moves_experts(tuning, plan, limits.offload), arenas.host) {
  Lowering lowering{plan, limits, tuning, cache, mailbox, arenas.workspace, weights, ngrams, pipelines, traffic};
  require(lowering.most_rows(Extent::Tokens) <= kMaxGroups, "a step has at most {} tokens; lower -ub", kMaxGroups);
  require(most_patches(plan, limits) <= kMaxGroups, "an image has at most {} patches; lower --image-max-tokens",
          kMaxGroups);
  require(limits.offload.empty() || !tuning.textures, "weights in textures cannot stay in the host's memory");
  if (cpu_computes_experts(tuning, plan, limits.offload))
    lowering.cpu_experts = &cpu_experts.emplace(plan, limits, arenas.host);
  // Where the device's memory is the host's, a file's pages would be a second copy.
  if (tuning.shares_memory) weights.release_pages_of(plan.files);
  place_buffers(lowering);
  begin_step = lowering.pipeline({"begin_step", {tuning.row_threads()}});
  lower_plan(plan, "Vulkan", arenas.weights.counting(), stages, assessment, [&] {
    lowering.op = static_cast<int>(stages.size());
    lowering.patches = plan.patches_of(lowering.op);
    weights.reside(residence_of(limits.offload, lowering.op, traffic.moves()));
    if (lower_delta_layer(lowering, stages)) return;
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
  const PackedBuffers packed = pack_buffers(plan, sizes, piece, kRestingOps);
  std::vector<int64_t> piece_sizes(ceil_div(packed.size, piece));
  for (size_t buffer = 0; buffer < sizes.size(); ++buffer) {
    int64_t& size = piece_sizes[packed.offsets[buffer] / piece];
    size = std::max(size, packed.offsets[buffer] % piece + sizes[buffer]);
  }
  std::vector<Address> pieces;
  for (const int64_t size : piece_sizes) pieces.push_back(lowering.workspace.take(size).address);
  for (const int64_t offset : packed.offsets) lowering.buffers.push_back(pieces[offset / piece] + offset % piece);

  buffer_sizes.resize(plan.ops.size());
  lowering.readers.resize(plan.values.size());
  for (size_t op = 0; op < plan.ops.size(); ++op) {
    OpProperties used = properties(plan.ops[op]);
    for (const Value read : used.reads) lowering.readers[read.id].push_back(static_cast<int>(op));
    if (used.result.value) used.reads.push_back(*used.result.value);
    // A stage may also do the work of the next op, or of one whose buffers are resting.
    for (size_t near = std::max<size_t>(op, 1) - 1; near < std::min(op + kRestingOps + 1, plan.ops.size()); ++near) {
      for (const Value value : used.reads) {
        int64_t& size = buffer_sizes[near][lowering.buffers[plan[value].buffer]];
        size = std::max(size, sizes[plan[value].buffer]);
      }
    }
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
  assessment.memory = {arenas.weight_bytes(), arenas.cache.used(), arenas.workspace.used(), arenas.offloaded.used()};
  return assessment;
}

}  // namespace sluice::vulkan
