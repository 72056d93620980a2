#include "backend/cpu/support.h"

#include <fmt/core.h>

#include <algorithm>
#include <iterator>

#include "backend/common/assessing.h"
#include "backend/cpu/cache.h"
#include "base/overloaded.h"

namespace sluice::cpu {

void add_refusals(const Plan& plan, Assessment& assessment) {
  for (const CacheSlot& slot : plan.slots) {
    if (plan.pools[slot.pool].rule == Retention::Rule::State) continue;
    if (!Cache::supports(slot.format)) {
      refuse(assessment, fmt::format("the CPU has no {} cache; use f16, bf16, q8_0 or q4_0", traits(slot.format).name));
    }
    if (slot.width > kMaxHeadSize) {
      refuse(assessment,
             fmt::format("the CPU takes heads of up to {}, and this model's are {}", kMaxHeadSize, slot.width));
    }
  }
  for (const Op& op : plan.ops) {
    const auto* delta = std::get_if<GatedDelta>(&op);
    if (delta != nullptr && (delta->heads.key_size > kMaxHeadSize || delta->heads.value_size % kPanelRows != 0)) {
      refuse(assessment, fmt::format("the CPU's delta rule takes keys of up to {}, and values of a multiple of {}",
                                     kMaxHeadSize, kPanelRows));
    }
    if (const auto* scan = std::get_if<SelectiveScan>(&op); scan != nullptr && scan->heads.size % kPanelRows != 0)
      refuse(assessment,
             fmt::format("the CPU's Mamba-2 takes heads of a multiple of {}, not {}", kPanelRows, scan->heads.size));
  }
}

std::string kernel_name(const Kernels& kernels, const Op& op) {
  const auto product = [&](const std::vector<Format>& formats) {
    const auto quantized = std::ranges::count_if(formats, [](Format f) { return traits(f).block_weights > 1; });
    const char* kind = quantized == 0 ? "F32" : quantized == std::ssize(formats) ? "int8" : "int8 and F32";
    return fmt::format("{} product ({})", kind, kernels.name);
  };
  return std::visit(Overloaded{
                        [](const Embed&) -> std::string { return "row lookup"; },
                        [&](const Linear& linear) {
                          std::vector<Format> formats(linear.parts.size());
                          std::ranges::transform(linear.parts, formats.begin(),
                                                 [](const Projection& part) { return part.weight.format; });
                          return product(formats);
                        },
                        [&](const GatedLinear& gated) {
                          return "gated " + product({gated.gate.format, gated.up.format});
                        },
                        [](const Route&) -> std::string { return "selection"; },
                        [&](const Experts& experts) {
                          std::vector<Format> formats;
                          std::ranges::transform(experts.one_expert(), std::back_inserter(formats), &Weight::format);
                          return "grouped " + product(formats);
                        },
                        [](const RopeAndStore&) -> std::string { return "rope and store"; },
                        [&](const Attention&) { return fmt::format("flash attention ({})", kernels.name); },
                        [&](const HeadLinear& linear) { return product({linear.matrices.front().format}); },
                        [](const RopeAndStoreLatent&) -> std::string { return "rope and store"; },
                        [](const Combine&) -> std::string { return "row pass"; },
                        [](const ShortConvolution&) -> std::string { return "row pass"; },
                        [&](const GatedDelta&) { return fmt::format("recurrence ({})", kernels.name); },
                        [&](const SelectiveScan&) { return fmt::format("recurrence ({})", kernels.name); },
                        [](const NgramEmbed&) -> std::string { return "rows from the file"; },
                        [](const StoreBlockKeys&) -> std::string { return "rope and store"; },
                        [&](const SelectBlocks&) { return fmt::format("scores ({}), selection", kernels.name); },
                        [](const MixStreams&) -> std::string { return "row pass"; },
                        [](const SpreadStreams&) -> std::string { return "row pass"; },
                        [](const MatchStreams&) -> std::string { return "row pass"; },
                        [](const Hadamard&) -> std::string { return "row pass"; },
                        [](const BlockConvolution&) -> std::string { return "row pass"; },
                        [](const Candidates&) -> std::string { return "selection"; },
                        [](const Pool&) -> std::string { return "row pass"; },
                        [](const SelectRows&) -> std::string { return "row copy"; },
                        [](const Feed&) -> std::string { return "row copy"; },
                        [](const Emit&) -> std::string { return "row copy"; },
                        [](const Splice&) -> std::string { return "row copy"; },
                        [](const Copy&) -> std::string { return "row copy"; },
                        [](const Deliver&) -> std::string { return "row copy"; },
                        [](const Sample&) -> std::string { return "host sampler"; },
                    },
                    op);
}

}  // namespace sluice::cpu
