// Embed, Combine and SelectRows.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct EmbedArguments {
  Address weights, table, rows, last_drawn, target;
  int first_token, tokens, columns, group;
  float scale;
};

}  // namespace

Stage lower(Lowering& lowering, const Embed& op) {
  const Activation out = lowering[op.out];
  const Source source{{&op.table, 1}};
  const Matrix table = lowering.weights.stacked({&source, 1});
  const int threads = lowering.tuning.row_threads();
  const Pipeline* embed = lowering.pipeline(table.parts.front().kernel("embed", threads, lowering.tuning.fixes_groups));
  const std::string name = lowering.tuning.label("embed");
  return {{name, name}, [=, scale = op.scale](const Batch& batch) {
            for (const Part& part : table.parts) {
              const EmbedArguments arguments{.weights = part.weights.address,
                                             .table = part.table,
                                             .rows = batch.token_rows,
                                             .last_drawn = batch.last_drawn,
                                             .target = out.address,
                                             .first_token = part.first_row,
                                             .tokens = part.rows,
                                             .columns = out.width,
                                             .group = part.packing.group,
                                             .scale = scale};
              batch.recorder.dispatch(embed, arguments, {ceil_div(out.width, 4 * threads), batch.shape.tokens},
                                      {{}, {out.address}, part.first_row > 0, part.weights.texture});
            }
          }};
}

Stage lower(Lowering& lowering, const Combine& op) {
  const Activation in = lowering[op.in];
  const Activation out = lowering[op.out];
  const Activation gate = op.gate ? lowering[*op.gate] : Activation{};
  const CombineArguments arguments{
      .source = in.address,
      .norm = op.norm ? lowering.weights.put(op.norm->weight) : 0,
      .gate = gate.address,
      .target = out.address,
      .source_pitch = in.width,
      .first_column = op.first_column,
      .columns = out.width,
      .run = op.norm ? static_cast<int>(op.norm->weight.size()) : CombineArguments::kPlainRun,
      .gate_columns = gate.width,
      .adds = op.residual.has_value(),
      .epsilon = op.norm ? op.norm->epsilon : 0,
      .scale = op.scale,
      .softcap = op.softcap,
      .gating = op.gate ? DeviceGating::of(op.gating) : DeviceGating{}};
  const int threads = lowering.tuning.row_threads();
  const Pipeline* combine = lowering.pipeline({"combine", {threads}});
  // A few rows would leave most of a GPU idle, so several workgroups share each.
  const int sharers = lowering.tuning.frugal ? 1 : std::min(ceil_div(arguments.run, threads), 16);
  return {{"combine", "combine"}, [=](const Batch& batch) {
            const int rows = batch.count(out.extent);
            batch.recorder.dispatch(combine, arguments,
                                    {ceil_div(out.width, arguments.run), rows, rows <= 16 ? sharers : 1},
                                    {{in.address, gate.address}, {out.address}});
          }};
}

Stage lower(Lowering& lowering, const SelectRows& op) {
  const Activation in = lowering[op.in];
  const Activation out = lowering[op.out];
  const int threads = lowering.tuning.row_threads();
  const Pipeline* copy = lowering.pipeline({"copy_rows", {threads}});
  return {{"copy rows", "copy rows"}, [=](const Batch& batch) {
            batch.recorder.dispatch(
                copy, CopyArguments{in.address, out.address, batch.output_rows, in.width, in.width, in.width},
                {ceil_div(in.width, threads), batch.shape.outputs}, {{in.address}, {out.address}});
          }};
}

}  // namespace sluice::vulkan
