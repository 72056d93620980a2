// Linear, GatedLinear and HeadLinear.

#include "backend/vulkan/product.h"

namespace sluice::vulkan {

Stage lower(Lowering& lowering, const Linear& op) {
  const DeviceValue in = lowering[op.in.value];
  const DeviceValue out = lowering[op.out];
  std::vector<Source> sources;
  for (const Projection& part : op.parts) sources.push_back({{&part.weight, 1}, part.bias});
  ProductForm form = ProductForm::of(lowering, op.in, out.width);
  form.adds = op.residual.has_value();
  const Product product(lowering, lowering.weights.stacked(sources), form);
  return {product.kernels(), [=](const Batch& batch) { product.record(batch, in.address, out.address); }};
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
