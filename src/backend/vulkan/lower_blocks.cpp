// BlockConvolution and Candidates.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct ConvolutionArguments {
  Address source, offsets, weights, target, rows, runs;
  int columns, offset_pitch, first_offset, group, taps;
};

struct CandidatesArguments {
  Address logits, extra, target;
  int vocabulary, extra_columns, count;
};

}  // namespace

Stage lower(Lowering& lowering, const BlockConvolution& op) {
  const DeviceValue in = lowering[op.in];
  const ConvolutionArguments fixed{.source = in.address,
                                   .offsets = lowering[op.offsets].address,
                                   .weights = lowering.weights.put(op.taps),
                                   .target = lowering[op.out].address,
                                   .columns = in.width,
                                   .offset_pitch = lowering[op.offsets].width,
                                   .first_offset = op.first_offset,
                                   .group = op.group,
                                   .taps = static_cast<int>(op.taps.size()) / in.width};
  const int threads = lowering.tuning.row_threads();
  const Pipeline* convolve = lowering.pipeline({"block_convolution", {threads}});
  return {{"block convolution", "block convolution"}, [=](const Batch& batch) {
            ConvolutionArguments arguments = fixed;
            arguments.rows = batch.token_rows;
            arguments.runs = batch.runs;
            batch.recorder.dispatch(convolve, arguments, {ceil_div(in.width, threads), batch.shape.tokens},
                                    {{fixed.source, fixed.offsets}, {fixed.target}});
          }};
}

Stage lower(Lowering& lowering, const Candidates& op) {
  const DeviceValue logits = lowering[op.logits];
  const DeviceValue extra = op.extra ? lowering[*op.extra] : DeviceValue{};
  const CandidatesArguments arguments{logits.address, extra.address, lowering[op.out].address,
                                      logits.width,   extra.width,   op.count};
  const Pipeline* list = lowering.pipeline({"candidates", {lowering.tuning.row_threads()}});
  return {{"candidates", "candidates"}, [=](const Batch& batch) {
            batch.recorder.dispatch(list, arguments, {batch.count(logits.extent)},
                                    {{arguments.logits, arguments.extra}, {arguments.target}});
          }};
}

}  // namespace sluice::vulkan
