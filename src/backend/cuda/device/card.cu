#include <algorithm>

#include "backend/cuda/device/card.h"

namespace sluice::cuda {
namespace {

// What an sm_86, sm_89 or sm_120 block can have.
constexpr int kCommonSharedBytes = 99 * 1024;

struct ReadArgs {
  uint4* data;
  size_t count;
  int rounds;
};

__global__ void read_kernel(ReadArgs args) {
  unsigned sum = 0;
  for (int round = 0; round < args.rounds; ++round) {
#pragma unroll 8
    for (size_t at = blockIdx.x * blockDim.x + threadIdx.x; at < args.count; at += gridDim.x * blockDim.x) {
      const uint4 value = __ldcs(args.data + at);
      sum += value.x ^ value.y ^ value.z ^ value.w;
    }
  }
  // The four words are equal, so this never happens, but the compiler cannot know that.
  if (sum != 0) args.data->x = sum;
}

int attribute(cudaDeviceAttr which, int index) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, index), "reading the device's limits");
  return value;
}

}  // namespace

Card Card::current(const BackendOptions& options) {
  Card card;
  check(cudaGetDevice(&card.index), "finding the current device");
  // The code that the driver picked may be older than the card.
  cudaFuncAttributes kernel{};
  check(cudaFuncGetAttributes(&kernel, read_kernel), "loading kernels for this card");
  const int architecture = options.enabled(Feature::Hopper) ? kernel.ptxVersion : std::min(kernel.ptxVersion, 86);
  // Without wgmma, a Hopper card runs what an sm_120 does: bulk copies and dependent launch, in a small shared memory.
  const bool is_itself = options.enabled(Feature::Hopper) && options.enabled(Feature::Wgmma);
  const int shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, card.index);
  card.gpu = {.architecture = 10 * attribute(cudaDevAttrComputeCapabilityMajor, card.index) +
                              attribute(cudaDevAttrComputeCapabilityMinor, card.index),
              .multiprocessors = attribute(cudaDevAttrMultiProcessorCount, card.index),
              .shared_bytes = is_itself ? shared_bytes : std::min(shared_bytes, kCommonSharedBytes),
              .wgmma = is_itself && architecture == 90,
              .bulk_copy = architecture >= 90,
              .pdl = architecture >= 90 && options.enabled(Feature::Pdl)};
  return card;
}

double Card::measure_bandwidth() const {
  select();
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "reading free memory");
  // Several times any L2.
  const size_t bytes = std::min<size_t>(size_t{512} << 20, free_bytes / 2) / sizeof(uint4) * sizeof(uint4);
  const DeviceMemory memory = allocate_device(bytes);
  const Stream stream = make_stream();
  const Event start = make_event(cudaEventDefault);
  const Event stop = make_event(cudaEventDefault);
  check(cudaMemsetAsync(memory.get(), 0x5a, bytes, stream.get()), "measuring bandwidth");

  constexpr int kRounds = 8;
  float fastest_ms = INFINITY;
  for (int trial = 0; trial < 5; ++trial) {
    check(cudaEventRecord(start.get(), stream.get()), "measuring bandwidth");
    launch(Queue{stream.get(), gpu}.fenced(), read_kernel, {.blocks = dim3(2 * gpu.multiprocessors), .threads = 512},
           ReadArgs{reinterpret_cast<uint4*>(memory.get()), bytes / sizeof(uint4), kRounds});
    check(cudaEventRecord(stop.get(), stream.get()), "measuring bandwidth");
    check(cudaEventSynchronize(stop.get()), "measuring bandwidth");
    float ms = 0;
    check(cudaEventElapsedTime(&ms, start.get(), stop.get()), "measuring bandwidth");
    fastest_ms = std::min(fastest_ms, ms);
  }
  return static_cast<double>(bytes) * kRounds / fastest_ms * 1e3;
}

}  // namespace sluice::cuda
