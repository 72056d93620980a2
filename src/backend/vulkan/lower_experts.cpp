// Route and Experts.

#include "backend/vulkan/product.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

struct RouteArguments {
  Address logits, selection_bias, expert_scales, target;
  int used, softmax, groups, groups_used, group_best, renormalizes;
  float scale;
};
struct GroupArguments {
  Address routes, blocks;
  int tokens, used, block_count, block_lines;
};
struct MixArguments {
  Address results, routes, target;
  int columns, adds;
};

}  // namespace

Stage lower(Lowering& lowering, const Route& op) {
  const DeviceValue logits = lowering[op.logits];
  const int most = (lowering.tuning.shared_bytes - 2048) / 16;
  require(logits.width <= most, "a router has {} experts, and shared memory has room for {}", logits.width, most);
  const RouteArguments arguments{.logits = logits.address,
                                 .selection_bias = lowering.weights.put(op.selection_bias),
                                 .expert_scales = lowering.weights.put(op.expert_scales),
                                 .target = lowering[op.out].address,
                                 .used = op.used,
                                 .softmax = op.scoring == Routing::Scoring::Softmax,
                                 .groups = op.groups,
                                 .groups_used = op.groups_used,
                                 .group_best = op.group_best,
                                 .renormalizes = op.renormalize,
                                 .scale = op.scale};
  const int threads = std::min(round_up(logits.width, 32), lowering.tuning.row_threads());
  const Pipeline* route = lowering.pipeline({"route", {threads, logits.width}});
  return {{"route", "route"}, [=](const Batch& batch) {
            batch.recorder.dispatch(route, arguments, {1, batch.count(logits.extent)},
                                    {{arguments.logits}, {arguments.target}});
          }};
}

Stage lower(Lowering& lowering, const Experts& op) {
  const Tuning& tuning = lowering.tuning;
  const DeviceValue in = lowering[op.in.value];
  const DeviceValue routes = lowering[op.routes];
  const DeviceValue out = lowering[op.out];
  const int experts = op.count();
  const int used = routes.width / 2;
  const auto hidden = static_cast<int>(op.up.matrices.front().rows);
  const auto lines = static_cast<int>(lowering.most_rows(in.extent)) * used;
  const int most_blocks = most_expert_blocks(expert_block_lines(tuning, 0, experts), lines, experts);
  require(most_blocks <= kMaxGroups, "a step has too many tokens for {} experts each; lower -ub", used);
  lowering.reserve(Scratch::Hidden, int64_t{4} * lines * hidden);
  lowering.reserve(Scratch::Results, int64_t{4} * lines * out.width);
  lowering.reserve(Scratch::Blocks, int64_t{4} * (4 * most_blocks + lines));

  ProductForm form = ProductForm::of(lowering, op.in, hidden);
  form.fan = used;
  form.experts = experts;
  form.shares_input = true;
  const GatedProduct first(lowering, {op.gate.matrices, op.gate.bias}, {op.up.matrices, op.up.bias}, op.gating, form);
  const Source down{op.down.matrices, op.down.bias};
  const Product second(
      lowering, lowering.weights.stacked({&down, 1}),
      {.extent = in.extent, .fan = used, .experts = experts, .source_pitch = hidden, .target_pitch = out.width});
  const int threads = tuning.row_threads();
  const Pipeline* group = lowering.pipeline({"group_experts", {threads, experts}});
  const Pipeline* mix = lowering.pipeline({"mix_experts", {threads, used}});

  const KernelChoice names = second.kernels();
  return {{names.prompt + ", by expert", names.generated + ", by expert"},
          [=, &tuning, adds = op.residual.has_value()](const Batch& batch) {
            const int tokens = batch.count(in.extent);
            Address choices = routes.address;
            if (batch.is_prefill(in.extent)) {
              choices = batch.scratch[Scratch::Blocks];
              const int block_lines = expert_block_lines(tuning, tokens * used, experts);
              const int blocks = most_expert_blocks(block_lines, tokens * used, experts);
              batch.recorder.dispatch(group, GroupArguments{routes.address, choices, tokens, used, blocks, block_lines},
                                      {}, {{routes.address}, {choices}});
            }
            const Address results = batch.scratch[Scratch::Results];
            first.record(batch, in.address, batch.scratch[Scratch::Hidden], choices);
            second.record(batch, batch.scratch[Scratch::Hidden], results, choices);
            batch.recorder.dispatch(mix, MixArguments{results, routes.address, out.address, out.width, adds},
                                    {ceil_div(out.width, threads), tokens}, {{results, routes.address}, {out.address}});
          }};
}

}  // namespace sluice::vulkan
