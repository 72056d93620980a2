#include "backend/cuda/fusion.h"
#include "backend/cuda/gate_range.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

std::vector<Weight> weights_of(const Linear& op) {
  std::vector<Weight> weights;
  for (const Projection& part : op.parts) weights.push_back(part.weight);
  return weights;
}

// The tiles before the gap, and those after it.
Matrix without_rows(Matrix matrix, VocabularyGap gap) {
  Part& before = matrix.parts[0];
  if (gap.size() == 0) return matrix;
  Part& after = matrix.parts[matrix.part_count++] = before;
  after.tiles = matrix.tile(before, gap.end / kTileRows);
  after.tile_count -= gap.end / kTileRows;
  after.first_row = gap.end;
  after.rows -= gap.end;
  before.tile_count = gap.begin / kTileRows;
  before.rows = gap.begin;
  return matrix;
}

}  // namespace

size_t linears_in_one_product(std::span<const Op> ops) {
  int parts = 0;
  size_t count = 0;
  for (; count < ops.size(); ++count) {
    const auto* linear = std::get_if<Linear>(&ops[count]);
    if (linear == nullptr || linear->residual || !same_input(linear->in, std::get<Linear>(ops.front()).in)) break;
    parts += WeightStore::part_count(weights_of(*linear));
    if (parts > Matrix::kMaxParts) break;
  }
  return count;
}

Stage lower(Lowering& lowering, std::span<const Linear* const> ops) {
  const Linear& first = *ops.front();
  std::vector<std::vector<Weight>> lists;
  std::vector<Weight> weights;
  std::vector<float> bias;
  size_t rows = 0;
  for (const Linear* op : ops) {
    lists.push_back(weights_of(*op));
    for (const Projection& part : op->parts) {
      weights.push_back(part.weight);
      if (!part.bias.empty()) bias.resize(rows);
      bias.insert(bias.end(), part.bias.begin(), part.bias.end());
      rows += part.weight.rows;
    }
  }
  if (!bias.empty()) bias.resize(rows);
  require(WeightStore::part_count(weights) <= Matrix::kMaxParts, "one product joins at most {} formats or scales",
          Matrix::kMaxParts);

  const ProductInput in(lowering, first.in);
  const Matrix matrix = lowering.weights.stacked(lists);
  Epilogue epilogue{.out = lowering.activations[first.out].floats(),
                    .width = lowering.plan[first.out].width,
                    .bias = lowering.weights.floats(bias),
                    .accumulate = first.residual.has_value()};
  const bool has_gaps = ops.size() == 1 && first.out == lowering.plan.shortlists.logits;
  for (int op = 0, part = 0; op < std::ssize(ops) && epilogue.out != nullptr && !has_gaps; ++op) {
    const DeviceValue& out = lowering.activations[ops[op]->out];
    for (int column = 0; column < out.width; column += matrix.parts.at(part++).rows) {
      epilogue.places.at(part) = {out.floats() + column, out.width};
    }
  }
  const ProductKernel kernel = choose_product(lowering, {in.operand().extent, weights, first.in.norm.has_value()});
  const auto launch = [=](const Batch& batch) {
    in.multiply(batch, kernel, has_gaps ? without_rows(matrix, batch.shape.gap) : matrix, epilogue);
  };
  return {kernel.names(first.residual ? " + residual" : ""), launch,
          has_gaps ? std::any() : DenseProduct{in, kernel, matrix, epilogue}};
}

Stage lower(Lowering& lowering, const Linear& op) { return lower(lowering, std::array{&op}); }

Stage lower(Lowering& lowering, const GatedLinear& op) {
  const std::array weights{op.gate, op.up};
  const Gating gating = op.gating;
  const ProductInput in(lowering, op.in);
  const ProductKernel kernel = choose_product(lowering, {in.operand().extent, weights, op.in.norm.has_value()});
  OperandResult result(lowering.activations, op.out);
  DeviceValue& out = result.operand();
  if (can_fuse_gate(lowering, op.in, op.gate, op.up, op.gating)) {
    const Matrix matrix = lowering.weights.interleaved({&op.gate, 1}, {&op.up, 1});
    const int64_t rows = lowering.activations.capacity(out.extent);
    const GateRange range(lowering, in, op.in, matrix, 1, lowering.workspace.take<float>(2 * rows), rows);
    out.scale = range.scale();
    out.token_scales = range.inverses();
    const Epilogue gate{
        .gated_scale = out.scale, .gated_scales = range.token_scales(), .gate_activation = gating.activation};
    const DenseProduct product{in, kernel, matrix, gate, out};
    const auto launch = [=](const Batch& batch) {
      range.prepare(batch.queue, product.gated.rows(batch));
      product.launch(batch);
    };
    // A fused product would leave out the kernel that finds the tokens' scales.
    return result.deliver({kernel.names(" + gate"), launch, gate.gated_scales != nullptr ? std::any() : product});
  }
  const Matrix matrix = lowering.weights.stacked(weights);
  const int64_t rows = lowering.activations.capacity(out.extent);
  auto* both = reinterpret_cast<float*>(lowering.activations.scratch(Scratch::GateAndUp, rows * 2 * out.width * 4));
  out.token_scales = lowering.workspace.take<float>(rows);
  const auto launch = [=](const Batch& batch) {
    in.multiply(batch, kernel, matrix, {.out = both, .width = 2 * out.width});
    gate_to_f16(batch.queue, {both, out.width, out.operand(batch), out.token_scales, out.rows(batch), gating});
  };
  return result.deliver({kernel.names(", gate"), launch});
}

}  // namespace sluice::cuda
