// Runs a layer of experts for a few generated tokens in two kernels.

#include "backend/cuda/expert_layer.h"
#include "backend/cuda/ops/few_experts.h"

namespace sluice::cuda {

bool ExpertLayer::takes_two_kernels(const Batch& batch) const {
  return !int8_ && is_direct(batch) && fuses_gate_ && down_bias_ == nullptr &&
         can_mix_in_product(batch.queue.gpu, down_, {.tokens = out_.rows(batch), .used = used_});
}

bool ExpertLayer::can_route(const Batch& batch) const { return takes_two_kernels(batch) && counts_ == nullptr; }

bool ExpertLayer::can_mix(const Batch& batch, const ProductArgs& shared) const {
  return can_route(batch) &&
         can_mix_shared(batch.queue.gpu, down_, {.tokens = out_.rows(batch), .used = used_}, shared);
}

void ExpertLayer::launch_two_kernels(const Batch& batch, const RouteArgs& routing, const ProductArgs& shared) const {
  const Assignments assignments{routes_.floats(), out_.rows(batch), used_};
  if (assignments.tokens > 1) in_.prepare(batch);  // for later products of the same input, unless an earlier one has
  const ProductArgs first = gate_and_up({.matrix = gated_,
                                         .in = in_lines(inputs_, in_.operand().width, 1),
                                         .tokens = assignments.count(),
                                         .blocks = {.experts = routes_.floats(), .routes_per_token = used_}});
  routed_gemv(batch.queue, first, in_.source(), routing);
  mixing_gemv(batch.queue,
              {down(batch, first, down_), {assignments, nullptr, out_.width, out_.floats(), accumulate_}, routing},
              shared);
}

}  // namespace sluice::cuda
