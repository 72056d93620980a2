#pragma once

#include "backend/cuda/device/ptx.cuh"

namespace sluice::cuda {

// The sum of the values of this lane and the earlier ones.
template <class T>
SLUICE_DEVICE T sum_through_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// The sum of the values of the block's earlier threads. Two calls need a barrier between them.
template <class T>
SLUICE_DEVICE T sum_before(T value) {
  __shared__ T of_warp[32];
  const T through = sum_through_lane(value);
  if (lane_index() == 31) of_warp[threadIdx.x / 32] = through;
  __syncthreads();
  return through - value + across_lanes(lane_index() < threadIdx.x / 32 ? of_warp[lane_index()] : T{}, Plus{});
}

}  // namespace sluice::cuda
