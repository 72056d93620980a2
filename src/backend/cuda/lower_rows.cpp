// The ops that take each row on its own: picking, combining and sampling.

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/combine.h"
#include "backend/cuda/ops/embed.h"
#include "base/error.h"

namespace sluice::cuda {

Stage lower(Lowering& lowering, const Embed& op) {
  const Activation out = lowering.activations[op.out];
  const auto stage = [&](auto table) -> Stage {
    const std::string name = fmt::format("gather {}", traits(op.table.format).name);
    return {{name, name}, [=, scale = op.scale](const Batch& batch) {
              gather_rows(batch.queue, table, {batch.tokens, batch.shape.rows, out.width, out.floats(), scale});
            }};
  };
  if (op.table.format == Format::F32)
    return stage(View{.floats = lowering.weights.untiled(op.table), .width = out.width});
  return stage(lowering.weights.stacked({&op.table, 1}));
}

Stage lower(Lowering& lowering, const SelectRows& op) {
  const Activation in = lowering.viewed(op.in);
  const Activation out = lowering.activations[op.out];
  return {{"gather", "gather"}, [=](const Batch& batch) {
            gather_rows(batch.queue, in.view(batch), {batch.output_rows, batch.shape.outputs, out.width, out.floats()});
          }};
}

Stage lower(Lowering& lowering, const Combine& op) {
  const Activation in = lowering.viewed(op.in);
  const Activation gate = op.gate ? lowering.viewed(*op.gate) : Activation{};
  const CombineArgs fixed{.first_column = op.first_column,
                          .norm = op.norm ? lowering.weights.floats(op.norm->weight) : nullptr,
                          .norm_size = op.norm ? static_cast<int>(op.norm->weight.size()) : 0,
                          .epsilon = op.norm ? op.norm->epsilon : 0,
                          .gating = op.gating,
                          .accumulate = op.residual.has_value(),
                          .scale = op.scale,
                          .softcap = op.softcap,
                          .out = lowering.floats(op.residual.value_or(op.out)),
                          .width = lowering.plan[op.out].width};
  return {{"combine", "combine"}, [=](const Batch& batch) {
            CombineArgs args = fixed;
            args.in = in.view(batch);
            args.gate = gate.view(batch);
            args.tokens = in.rows(batch);
            combine(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const Sample& op) {
  const Activation logits = lowering.activations[op.logits];
  require(!logits.is_operand, "only a product can follow a gate");
  std::byte* workspace =
      lowering.workspace.take(SampleArgs::workspace_bytes(lowering.activations.capacity(logits.extent), logits.width));
  return {{"summarize, choose", "summarize, choose"}, [=](const Batch& batch) {
            sample(batch.queue,
                   {batch.outputs, batch.shape.outputs, logits.floats(), logits.width, batch.last_drawn, workspace});
          }};
}

}  // namespace sluice::cuda
