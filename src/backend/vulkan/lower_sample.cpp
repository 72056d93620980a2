// Sample.

#include "backend/vulkan/lowering.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

struct SampleArguments {
  Address outputs, description, last_drawn, logits, summaries, candidates, kept_logits, results;
  int vocabulary;
  VocabularyGap gap;
};

}  // namespace

Stage lower(Lowering& lowering, const Sample& op) {
  constexpr int kChunkTokens = 256;
  const DeviceValue logits = lowering[op.logits];
  const int chunks = ceil_div(logits.width, kChunkTokens);
  require(chunks <= kMaxGroups, "a vocabulary of {} is too large", logits.width);
  lowering.reserve(Scratch::Blocks, int64_t{16} * lowering.limits.outputs * chunks);
  lowering.reserve(Scratch::Results, int64_t{4} * lowering.limits.outputs * logits.width);
  const Pipeline* summarize = lowering.pipeline({"sample_summarize", {64}});
  const Pipeline* choose = lowering.pipeline({"sample_choose", {kChunkTokens}});
  return {{"summarize + choose", "summarize + choose"}, [=](const Batch& batch) {
            const SampleArguments arguments{.outputs = batch.outputs,
                                            .description = batch.description,
                                            .last_drawn = batch.last_drawn,
                                            .logits = logits.address,
                                            .summaries = batch.scratch[Scratch::Blocks],
                                            .candidates = batch.scratch[Scratch::Results],
                                            .kept_logits = batch.kept_logits,
                                            .results = batch.results,
                                            .vocabulary = logits.width,
                                            .gap = batch.shape.gap};
            batch.recorder.dispatch(summarize, arguments, {chunks, batch.shape.outputs},
                                    {{}, {logits.address, arguments.summaries}});
            batch.recorder.dispatch(choose, arguments, {1, batch.shape.outputs},
                                    {{arguments.summaries}, {arguments.candidates}});
          }};
}

}  // namespace sluice::vulkan
