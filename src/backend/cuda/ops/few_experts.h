#pragma once

// Experts for a few generated tokens, in two kernels. Each route is a block of one row, so nothing is grouped. The
// results have the bits that a grouped batch gives.

#include "backend/cuda/ops/experts.h"
#include "backend/cuda/ops/linear.h"

namespace sluice::cuda {

// Whether one warp can find the expert of one rank (route.cuh).
constexpr int kMostRankedExperts = 512;
constexpr bool can_rank(const RouteArgs& args) {
  return args.experts <= kMostRankedExperts && args.used <= 32 && args.groups_used >= args.groups &&
         (args.sigmoid || args.selection_bias == nullptr);
}
// As route(), with the bits of the two kernels below.
void route_by_rank(const Queue& queue, const RouteArgs& args);

// The product with the gate and up matrices. If `routing` has
// logits, each block finds its own expert, and the routes get the experts but no weights.
void routed_gemv(const Queue& queue, const ProductArgs& args, const NormSource& source, const RouteArgs& routing);

// The product with the down matrices, and combine_experts(), in one kernel. The weights come from `routing` if that
// has logits.
struct MixingArgs {
  ProductArgs down;
  MixArgs mix;
  RouteArgs routing;
};
bool can_mix_in_product(const Gpu& gpu, const Matrix& down, const Assignments& assignments);
// `shared`, unless it has no parts, is a shared expert's gemv(), which adds to the same result afterwards.
bool can_mix_shared(const Gpu& gpu, const Matrix& down, const Assignments& assignments, const ProductArgs& shared);
void mixing_gemv(const Queue& queue, const MixingArgs& args, const ProductArgs& shared);

}  // namespace sluice::cuda
