// Linear, GatedLinear and HeadLinear.

#include <algorithm>
#include <map>

#include "backend/vulkan/product.h"

namespace sluice::vulkan {
namespace {

Matrix without_rows(const Matrix& whole, VocabularyGap gap) {
  Matrix rest = whole;
  rest.parts.clear();
  for (const Part& part : whole.parts) {
    if (part.first_row < gap.begin)
      rest.parts.emplace_back(part).rows = std::min(part.rows, gap.begin - part.first_row);
    const int skipped = std::max(0, gap.end - part.first_row);
    if (skipped >= part.rows) continue;
    Part& after = rest.parts.emplace_back(part);
    after.weights = part.weights + skipped / kTileRows * part.packing.tile_bytes(whole.columns);
    after.first_row += skipped;
    after.rows -= skipped;
    if (part.bias != 0) after.bias += skipped * sizeof(float);
    if (part.row_scales != 0) after.row_scales += skipped * sizeof(float);
  }
  return rest;
}

}  // namespace

Stage lower(Lowering& lowering, const Linear& op) {
  const DeviceValue in = lowering[op.in.value];
  const DeviceValue out = lowering[op.out];
  std::vector<Source> sources;
  for (const Projection& part : op.parts) sources.push_back({{&part.weight, 1}, part.bias});
  ProductForm form = ProductForm::of(lowering, op.in, out.width);
  form.adds = op.residual.has_value();
  const Matrix matrix = lowering.weights.stacked(sources);
  const Product product(lowering, matrix, form);
  std::map<VocabularyGap, Product> shortened;
  for (const VocabularyGap gap : lowering.plan.shortlists.gaps) {
    if (op.out == lowering.plan.shortlists.logits)
      shortened.try_emplace(gap, lowering, without_rows(matrix, gap), form);
  }
  return {product.kernels(), [=](const Batch& batch) {
            const auto found = shortened.find(batch.shape.gap);
            (found != shortened.end() ? found->second : product).record(batch, in.address, out.address);
          }};
}

Stage lower(Lowering& lowering, const GatedLinear& op) {
  const DeviceValue in = lowering[op.in.value];
  const DeviceValue out = lowering[op.out];
  const GatedProduct product(lowering, {{&op.gate, 1}}, {{&op.up, 1}}, op.gating,
                             ProductForm::of(lowering, op.in, out.width));
  return {product.kernels(), [=](const Batch& batch) { product.record(batch, in.address, out.address); }};
}

Stage lower(Lowering& lowering, const HeadLinear& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const auto heads = static_cast<int>(op.matrices.size());
  const Source source{op.matrices};
  const Product product(
      lowering, lowering.weights.stacked({&source, 1}),
      {.extent = in.extent, .fan = heads, .source_pitch = in.width / heads, .target_pitch = out.width / heads});
  const CopyArguments rest{.source = in.address,
                           .target = out.address,
                           .columns = in.width / heads - static_cast<int>(op.matrices.front().columns),
                           .source_pitch = in.width / heads,
                           .target_pitch = out.width / heads};
  const int threads = lowering.tuning.row_threads();
  const Pipeline* copy = lowering.pipeline({"copy_rows", {threads}});
  return {product.kernels(), [=](const Batch& batch) {
            product.record(batch, in.address, out.address);
            batch.recorder.dispatch(copy, rest, {ceil_div(rest.columns, threads), batch.count(in.extent), heads},
                                    {{in.address}, {out.address}, true});
          }};
}

}  // namespace sluice::vulkan
