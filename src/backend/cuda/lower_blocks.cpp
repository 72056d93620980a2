// BlockConvolution and Candidates.

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/block_ops.h"

namespace sluice::cuda {

Stage lower(Lowering& lowering, const BlockConvolution& op) {
  const int width = lowering.plan[op.in].width;
  const BlockConvolutionArgs fixed{.in = lowering.floats(op.in),
                                   .offsets = lowering.floats(op.offsets),
                                   .weights = lowering.weights.floats(op.taps),
                                   .out = lowering.floats(op.out),
                                   .width = width,
                                   .offset_pitch = lowering.plan[op.offsets].width,
                                   .first_offset = op.first_offset,
                                   .group = op.group,
                                   .taps = static_cast<int>(op.taps.size()) / width};
  return {{"block convolution", "block convolution"}, [=](const Batch& batch) {
            BlockConvolutionArgs args = fixed;
            args.runs = batch.whole_runs();
            convolve_blocks(batch.queue, args);
          }};
}

Stage lower(Lowering& lowering, const Candidates& op) {
  const DeviceValue logits = lowering.activations[op.logits];
  const CandidatesArgs fixed{.logits = logits.floats(),
                             .extra = op.extra ? lowering.floats(*op.extra) : nullptr,
                             .out = lowering.floats(op.out),
                             .vocabulary = logits.width,
                             .extra_width = op.extra ? lowering.plan[*op.extra].width : 0,
                             .count = op.count};
  return {{"candidates", "candidates"}, [=](const Batch& batch) {
            CandidatesArgs args = fixed;
            args.rows = logits.rows(batch);
            list_candidates(batch.queue, args);
          }};
}

}  // namespace sluice::cuda
