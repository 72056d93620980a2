#include "backend/cuda/fusion.h"
#include "backend/cuda/ops/recurrent.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

// Completes the arguments with each step's sequences.
template <class Args>
Stage stateful(const Lowering& lowering, int slot, KernelChoice kernels, Args fixed, auto run) {
  const HeadCache& pages = lowering.cache[{.slot = slot}];
  fixed.states = {.data = reinterpret_cast<float*>(pages.data), .floats_per_page = pages.outer_stride / 4};
  const StatefulArgs<Args> args_of = [=, pool = lowering.plan.slots.at(slot).pool](const Batch& batch) {
    Args args = fixed;
    args.states.sequences = batch.of(ValueInfo::Rows::Tokens, pool);
    args.states.run_rows = batch.run_rows;
    args.states.journals = batch.journals;
    return args;
  };
  return {std::move(kernels), [=](const Batch& batch) { run(batch, args_of(batch)); }, args_of};
}

float* journal(Lowering& lowering, int width) {
  return lowering.workspace.take<float>(journal_rows(lowering.limits) * width);
}

}  // namespace

Stage lower(Lowering& lowering, const ShortConvolution& op) {
  std::vector<float> taps;
  for (const std::vector<float>& tap : op.taps) taps.insert(taps.end(), tap.begin(), tap.end());
  return stateful<ConvolutionArgs>(
      lowering, op.slot, {"convolution", "convolution"},
      {.in = lowering.floats(op.in),
       .taps = lowering.weights.floats(taps),
       .tap_count = static_cast<int>(op.taps.size()),
       .width = lowering.plan[op.in].width,
       .out = lowering.floats(op.out),
       .journal = journal(lowering, lowering.plan[op.in].width),
       .bias = lowering.weights.floats(op.bias),
       .activation = op.activation},
      [](const Batch& batch, const ConvolutionArgs& args) { short_convolution(batch.queue, args); });
}

Stage lower(Lowering& lowering, const GatedDelta& op) {
  require(op.heads.key_size <= kMaxDeltaKeySize,
          "a recurrent layer's keys have at most {} elements, not {}; use --device cpu", kMaxDeltaKeySize,
          op.heads.key_size);
  const Limits& limits = lowering.limits;
  std::byte* chunks = lowering.activations.scratch(Scratch::DeltaChunks,
                                                   chunked_delta_bytes(op.heads, limits.prompt_rows, limits.sequences));
  return stateful<DeltaArgs>(
      lowering, op.slot, {"chunked delta rule mma", "recurrent delta rule"},
      {.heads = op.heads,
       .qkv = lowering.floats(op.qkv),
       .gates = lowering.floats(op.gates),
       .decay_rates = lowering.weights.floats(op.decay_rates),
       .out = lowering.floats(op.out),
       .journal = journal(lowering, lowering.plan[op.qkv].width + lowering.plan[op.gates].width)},
      [chunks](const Batch& batch, const DeltaArgs& args) {
        if (batch.shape.role == Role::Prompt) return chunked_gated_delta(batch.queue, args, chunks);
        gated_delta(batch.queue, args);
      });
}

Stage lower(Lowering& lowering, const SelectiveScan& op) {
  require(op.heads.state_size <= kMaxScanStateSize, "a Mamba-2 state has at most {} rows, not {}; use --device cpu",
          kMaxScanStateSize, op.heads.state_size);
  return stateful<ScanArgs>(lowering, op.slot, {"selective scan", "selective scan"},
                            {.heads = op.heads,
                             .in = lowering.floats(op.in),
                             .steps = lowering.floats(op.steps),
                             .decay_rates = lowering.weights.floats(op.decay_rates),
                             .skips = lowering.weights.floats(op.skips),
                             .out = lowering.floats(op.out),
                             .journal = journal(lowering, lowering.plan[op.in].width + lowering.plan[op.steps].width)},
                            [](const Batch& batch, const ScanArgs& args) { selective_scan(batch.queue, args); });
}

}  // namespace sluice::cuda
