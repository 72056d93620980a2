// A layer of experts for a prompt's tokens.

#include "backend/cuda/expert_layer.h"

namespace sluice::cuda {

void ExpertLayer::launch_prefill(const Batch& batch) const {
  const Assignments assignments{routes_.floats(), out_.rows(batch), used_, lines_};
  const int block_rows = kernel_.expert_block_rows(assignments.count() / experts_);
  const ProductArgs first = gate_and_up(group(batch, assignments, gated_, block_rows));
  kernel_.launch(batch, first);
  kernel_.launch(batch, down(batch, first, down_));
  combine_experts(batch.queue, {assignments, outputs_, out_.width, out_.floats(), accumulate_});
}

}  // namespace sluice::cuda
