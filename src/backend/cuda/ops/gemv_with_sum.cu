#include "backend/cuda/ops/gemv.cuh"

namespace sluice::cuda {

GemvKernel gemv_with_sum(const Matrix& matrix) {
  const GemvKernel own = instance_for_format(
      matrix, []<class Slab>(std::type_identity<Slab>) { return gemv_kernel<1, Slab, true, true>; });
  return own != nullptr ? own : gemv_kernel<1, AnySlab, true, true>;
}

}  // namespace sluice::cuda
