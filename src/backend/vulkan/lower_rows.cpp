// Embed, Combine, Hadamard, SelectRows and Pool.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct EmbedArguments {
  Address weights, table, rows, last_drawn, target;
  int first_token, tokens, columns, group;
  float scale;
  int index, adds;
};

struct HadamardArguments {
  Address source, target;
};
struct PoolArguments {
  Address source, target, outputs, runs;
  int columns, kind, generated;
};

// The weights, and then the bias.
std::vector<float> numbers_of(const Norm& norm) {
  std::vector<float> numbers = norm.weight;
  numbers.insert(numbers.end(), norm.bias.begin(), norm.bias.end());
  return numbers;
}

}  // namespace

Stage lower(Lowering& lowering, const Embed& op) {
  const DeviceValue out = lowering[op.out];
  const Source source{{&op.table, 1}};
  const Matrix table = lowering.weights.stacked({&source, 1});
  const int threads = lowering.tuning.row_threads();
  const Pipeline* embed = lowering.pipeline(table.parts.front().kernel("embed", threads, lowering.tuning.fixes_groups));
  const std::string name = lowering.tuning.label("embed");
  return {{name, name},
          [=, scale = op.scale * op.table.scale, index = static_cast<int>(op.index),
           adds = op.residual.has_value()](const Batch& batch) {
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
                                             .scale = scale,
                                             .index = index,
                                             .adds = adds};
              batch.recorder.dispatch(embed, arguments, {ceil_div(out.width, 4 * threads), batch.shape.tokens},
                                      {{}, {out.address}, part.first_row > 0, part.weights.texture});
            }
          }};
}

Stage lower(Lowering& lowering, const Combine& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const DeviceValue gate = op.gate ? lowering[*op.gate] : DeviceValue{};
  const CombineArguments arguments{.source = in.address,
                                   .norm = op.norm ? lowering.weights.put(numbers_of(*op.norm)) : 0,
                                   .gate = gate.address,
                                   .target = out.address,
                                   .source_pitch = in.width,
                                   .first_column = op.first_column,
                                   .columns = out.width,
                                   .stretch = op.norm ? op.norm->group_size() : CombineArguments::kPlainStretch,
                                   .gate_columns = gate.width,
                                   .adds = op.residual.has_value(),
                                   .epsilon = op.norm ? op.norm->epsilon : 0,
                                   .scale = op.scale,
                                   .softcap = op.softcap,
                                   .gating = op.gate ? DeviceGating::of(op.gating) : DeviceGating{},
                                   .activation = activation_code(op.activation),
                                   .subtracts_mean = op.norm && op.norm->kind == Norm::Kind::Layer,
                                   .norm_groups = op.norm ? op.norm->groups : 1,
                                   .has_bias = op.norm && !op.norm->bias.empty()};
  const bool usual =
      (!op.norm || op.norm->is_plain()) && op.activation == Activation::Identity && is_sigmoidal(op.gating.activation);
  const int threads = lowering.tuning.row_threads();
  const Pipeline* combine = lowering.pipeline({"combine", {threads, !usual}});
  // A few rows would leave most of a GPU idle, so several workgroups share each.
  const int sharers = lowering.tuning.frugal ? 1 : std::min(ceil_div(arguments.stretch, threads), 16);
  return {{"combine", "combine"}, [=](const Batch& batch) {
            const int rows = batch.count(out.extent);
            batch.recorder.dispatch(combine, arguments,
                                    {ceil_div(out.width, arguments.stretch), rows, rows <= 16 ? sharers : 1},
                                    {{in.address, gate.address}, {out.address}});
          }};
}

Stage lower(Lowering& lowering, const Hadamard& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const Pipeline* transform =
      lowering.pipeline({"hadamard", {std::min(op.order, lowering.tuning.row_threads()), op.order}});
  return {{"Hadamard", "Hadamard"}, [=, order = op.order](const Batch& batch) {
            batch.recorder.dispatch(transform, HadamardArguments{in.address, out.address},
                                    {in.width / order, batch.count(in.extent)}, {{in.address}, {out.address}});
          }};
}

Stage lower(Lowering& lowering, const Pool& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const int threads = lowering.tuning.row_threads();
  const Pipeline* pool = lowering.pipeline({"pool", {threads}});
  return {{"pool", "pool"}, [=, kind = static_cast<int>(op.kind)](const Batch& batch) {
            const PoolArguments arguments{
                in.address, out.address, batch.output_rows, batch.runs, in.width, kind, batch.role == Role::Generated};
            batch.recorder.dispatch(pool, arguments, {ceil_div(in.width, threads), batch.shape.outputs},
                                    {{in.address}, {out.address}});
          }};
}

Stage lower(Lowering& lowering, const SelectRows& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const int threads = lowering.tuning.row_threads();
  const Pipeline* copy = lowering.pipeline({"copy_rows", {threads}});
  return {{"copy rows", "copy rows"}, [=](const Batch& batch) {
            batch.recorder.dispatch(
                copy, CopyArguments{in.address, out.address, batch.output_rows, in.width, in.width, in.width},
                {ceil_div(in.width, threads), batch.shape.outputs}, {{in.address}, {out.address}});
          }};
}

}  // namespace sluice::vulkan
