// The ops that take each row on its own: picking, combining and sampling.

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/combine.h"
#include "backend/cuda/ops/embed.h"
#include "backend/cuda/ops/hadamard.h"
#include "backend/cuda/ops/pool.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

const int32_t* indices_of(const Batch& batch, const MediaPort& media, Embed::Index index) {
  switch (index) {
    case Embed::Index::Token: break;
    case Embed::Index::Position: return batch.positions;
    case Embed::Index::Segment: return batch.segments;
    // A patch turns by its cell alone.
    case Embed::Index::Row: return media.turns() + batch.shape.rows;
    case Embed::Index::Column: return media.turns() + ptrdiff_t{2} * batch.shape.rows;
  }
  return batch.tokens;
}

}  // namespace

Stage lower(Lowering& lowering, const Embed& op) {
  const DeviceValue out = lowering.activations[op.out];
  const auto stage = [&](auto table, float scale) -> Stage {
    const std::string name = fmt::format("gather {}", traits(op.table.format).name);
    return {{name, name},
            [=, media = &lowering.media, index = op.index, adds = op.residual.has_value()](const Batch& batch) {
              gather_rows(batch.queue, table,
                          {indices_of(batch, *media, index), batch.shape.rows, out.width, out.floats(), scale, adds});
            }};
  };
  if (op.table.format == Format::F32)
    return stage(View{.floats = lowering.weights.untiled(op.table), .width = out.width}, op.scale * op.table.scale);
  return stage(lowering.weights.stacked({&op.table, 1}), op.scale);
}

Stage lower(Lowering& lowering, const SelectRows& op) {
  const DeviceValue in = lowering.activations[op.in];
  const DeviceValue out = lowering.activations[op.out];
  return {{"gather", "gather"}, [=](const Batch& batch) {
            gather_rows(batch.queue, in.view(batch), {batch.output_rows, batch.shape.outputs, out.width, out.floats()});
          }};
}

Stage lower(Lowering& lowering, const Pool& op) {
  const PoolArgs fixed{.kind = op.kind,
                       .width = lowering.plan[op.in].width,
                       .in = lowering.floats(op.in),
                       .out = lowering.floats(op.out)};
  return {{"pool", "pool"}, [=](const Batch& batch) {
            PoolArgs args = fixed;
            args.sequences = batch.sequences;
            args.output_rows = batch.output_rows;
            args.outputs = batch.shape.outputs;
            pool_rows(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const Hadamard& op) {
  const DeviceValue in = lowering.activations[op.in];
  float* out = lowering.floats(op.out);
  return {{"Hadamard", "Hadamard"}, [=, order = op.order](const Batch& batch) {
            hadamard(batch.queue, {in.view(batch), order, out, in.rows(batch)});
          }};
}

Stage lower(Lowering& lowering, const Combine& op) {
  const DeviceValue in = lowering.activations[op.in];
  const DeviceValue gate = op.gate ? lowering.activations[*op.gate] : DeviceValue{};
  const CombineArgs fixed{.first_column = op.first_column,
                          .norm = op.norm ? lowering.weights.floats(op.norm->weight) : nullptr,
                          .norm_size = op.norm ? op.norm->group_size() : 0,
                          .epsilon = op.norm ? op.norm->epsilon : 0,
                          .gating = op.gating,
                          .accumulate = op.residual.has_value(),
                          .scale = op.scale,
                          .softcap = op.softcap,
                          .out = lowering.floats(op.out),
                          .width = lowering.plan[op.out].width,
                          .subtracts_mean = op.norm && op.norm->kind == Norm::Kind::Layer,
                          .norm_groups = op.norm ? op.norm->groups : 1,
                          .norm_bias = op.norm ? lowering.weights.floats(op.norm->bias) : nullptr,
                          .activation = op.activation};
  return {{"combine", "combine"}, [=](const Batch& batch) {
            CombineArgs args = fixed;
            args.in = in.view(batch);
            args.gate = gate.view(batch);
            args.tokens = in.rows(batch);
            combine(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const Sample& op) {
  const DeviceValue logits = lowering.activations[op.logits];
  Arena buffer(logits.data);  // in which Activations has left room
  buffer.take<float>(int64_t{lowering.activations.capacity(logits.extent)} * logits.width);
  std::byte* workspace = buffer.take(0);
  return {{"summarize, choose", "summarize, choose"}, [=](const Batch& batch) {
            sample(batch.queue, {batch.outputs, batch.shape.outputs, logits.floats(), logits.width, batch.last_drawn,
                                 workspace, batch.shape.gap});
          }};
}

}  // namespace sluice::cuda
