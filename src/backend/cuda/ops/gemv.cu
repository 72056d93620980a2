#include "backend/cuda/ops/gemv.cuh"

namespace sluice::cuda {
namespace {

GemvKernel kernel_for(const GemvPlan& plan) {
  const Matrix& matrix = plan.args.product.matrix;
  if (plan.args.product.blocks.experts != nullptr) return gemv_for_experts(matrix);
  if (plan.args.source.sum.residual != nullptr) return gemv_with_sum(matrix);
  if (plan.groups == 8) return gemv_kernel<8, AnySlab, true>;
  if (plan.groups == 4) return gemv_kernel<4, AnySlab, true>;
  if (plan.groups == 2) return gemv_kernel<2, AnySlab, true>;
  const GemvKernel own =
      instance_for_format(matrix, []<class Slab>(std::type_identity<Slab>) { return gemv_kernel<1, Slab, true>; });
  return own != nullptr ? own : gemv_kernel<1, AnySlab, true>;
}

}  // namespace

void gemv(const Queue& queue, const ProductArgs& args, const NormSource& source) {
  const GemvPlan plan = plan_gemv(queue.gpu, args, source);
  launch(queue, kernel_for(plan), plan.shape, plan.args);
}

void gemv(const Queue& queue, const ProductArgs& args) { gemv(queue, args, {}); }

}  // namespace sluice::cuda
