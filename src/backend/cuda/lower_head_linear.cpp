#include <algorithm>

#include "backend/cuda/fusion.h"

namespace sluice::cuda {

Stage lower(Lowering& lowering, const HeadLinear& op) {
  Activations& activations = lowering.activations;
  const DeviceValue in = activations[op.in];
  const DeviceValue out = activations[op.out];
  const Matrix matrix = lowering.weights.of_experts({op.matrices});
  HeadLines fixed{.heads = static_cast<int>(op.matrices.size()),
                  .columns = static_cast<int>(op.matrices.front().columns),
                  .rows = static_cast<int>(op.matrices.front().rows),
                  .out = out.floats()};

  std::vector<float> scales;
  for (const Weight& weight : op.matrices) scales.push_back(weight.scale);
  if (std::ranges::count(scales, 1) != fixed.heads) fixed.head_scales = lowering.weights.floats(scales);

  const int64_t lines = int64_t{fixed.heads} * round_up(activations.capacity(in.extent), kGemmBlockRows);
  fixed.inputs.pitch = round_up(fixed.columns, kSlabColumns);
  fixed.inputs.data = activations.scratch(Scratch::ExpertInputs, lines * fixed.inputs.pitch * 2);
  auto* products = reinterpret_cast<float*>(activations.scratch(Scratch::ExpertOutputs, lines * fixed.rows * 4));
  fixed.products = products;
  activations.lay_out_scratch(Scratch::ExpertTables, [&](Arena& arena) {
    fixed.scales = arena.take<float>(lines);
    fixed.block_heads = arena.take<float>(lines);
    fixed.block_tokens = arena.take<int32_t>(lines);
  });

  const ProductKernel kernel = choose_product(lowering, {in.extent, {&op.matrices.front(), 1}, false, lines});
  const bool in_one_kernel =
      lowering.options.enabled(Feature::Fusion) && matrix.offloaded < 0 && fixed.columns <= kMostHeadGemvColumns;
  const ProductByHead by_head{matrix, fixed, in};
  const auto launch = [=](const Batch& batch) {
    HeadLines args = by_head.lines(batch);
    if (in_one_kernel && !in.is_prefill(batch)) return head_gemv(batch.queue, matrix, args);
    args.inputs.block_shift = out.operand(batch).block_shift;
    if (!in.is_prefill(batch)) args.inputs.block_shift = std::min(args.inputs.block_shift, kMostExpertBlockShift);
    args.lines_per_head = round_up(args.tokens, args.inputs.block_rows());
    split_heads(batch.queue, args);
    const ProductArgs product{matrix,
                              args.inputs,
                              args.heads * args.lines_per_head,
                              {.token_scales = args.scales, .out = products, .width = args.rows},
                              {args.block_heads, args.block_tokens}};
    kernel.launch(batch, product);
    join_heads(batch.queue, args);
  };
  return {kernel.names(" by head"), launch, in_one_kernel ? std::any(by_head) : std::any()};
}

}  // namespace sluice::cuda
