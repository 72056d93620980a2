#include "backend/cuda/ops/gemv.cuh"

namespace sluice::cuda {

GemvKernel gemv_for_experts(const Matrix& matrix) {
  const GemvKernel own =
      instance_for_format(matrix, []<class Slab>(std::type_identity<Slab>) { return gemv_kernel<1, Slab, false>; });
  return own != nullptr ? own : gemv_kernel<1, AnySlab, false>;
}

void routed_gemv(const Queue& queue, const ProductArgs& args, const NormSource& source, const RouteArgs& routing) {
  GemvPlan plan = plan_gemv(queue.gpu, args, source);
  plan.args.routing = routing;
  launch(queue, gemv_for_experts(args.matrix), plan.shape, plan.args);
}

}  // namespace sluice::cuda
