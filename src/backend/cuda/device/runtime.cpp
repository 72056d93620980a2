#include "backend/cuda/device/runtime.h"

#include <cuda.h>

#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "base/os/memory.h"

namespace sluice::cuda {
namespace {

// A kernel's shared memory on one card.
struct SharedBytes {
  int declared = 0;  // in its code
  int allowed = 0;   // at its launch
};

// The limit is checked here, and not left to the driver, since a card may be standing in for one with less.
void allow_shared_memory(const Gpu& gpu, const void* kernel, const LaunchShape& shape) {
  const int bytes = shape.shared_bytes;
  static std::mutex mutex;
  static std::map<std::pair<int, const void*>, SharedBytes> known;
  int device = 0;
  check(cudaGetDevice(&device), "finding the current device");
  const std::lock_guard lock(mutex);
  const auto [entry, first_launch] = known.try_emplace({device, kernel});
  SharedBytes& own = entry->second;
  if (first_launch) {
    cudaFuncAttributes attributes{};
    check(cudaFuncGetAttributes(&attributes, kernel), "loading a kernel");
    own.declared = static_cast<int>(attributes.sharedSizeBytes);
  }
  require(own.declared + bytes <= gpu.shared_bytes, "a kernel needs {} bytes of shared memory, and the card has {}",
          own.declared + bytes, gpu.shared_bytes);
  if (first_launch && !shape.needs_l1) {
    // Kernels can share a multiprocessor only if they agree on how its memory is split.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
          "loading a kernel");
  }
  if (bytes > own.allowed) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes), "reserving shared memory");
    own.allowed = bytes;
  }
}

// The runtime does not offer it.
decltype(&cuStreamWaitValue32) find_stream_wait() {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion("cuStreamWaitValue32", &function, 12000, cudaEnableDefault),
        "waiting for the CPU");
#else
  check(cudaGetDriverEntryPoint("cuStreamWaitValue32", &function, cudaEnableDefault), "waiting for the CPU");
#endif
  if (function == nullptr) check(cudaErrorNotSupported, "waiting for the CPU");
  return reinterpret_cast<decltype(&cuStreamWaitValue32)>(function);
}

}  // namespace

void check(cudaError_t status, std::string_view doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  int device = 0;
  const std::string card = cudaGetDevice(&device) == cudaSuccess ? fmt::format(" on cuda:{}", device) : "";
  fail("CUDA failed{} while {}: {}", card, doing, cudaGetErrorString(status));
}

DeviceMemory allocate_device(size_t bytes) {
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocating {} MiB of device memory", bytes >> 20));
  return DeviceMemory(static_cast<std::byte*>(memory));
}

PinnedMemory allocate_pinned(size_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped), fmt::format("pinning {} MiB of host memory", bytes >> 20));
  return PinnedMemory(static_cast<std::byte*>(memory));
}

RegisteredMemory::RegisteredMemory(size_t bytes) : bytes_(os::reserve_memory(bytes, /*huge_pages=*/true), bytes) {
  std::memset(bytes_.data(), 0, bytes);
  const cudaError_t status = cudaHostRegister(bytes_.data(), bytes, cudaHostRegisterDefault);
  is_pinned_ = status == cudaSuccess;
  if (is_pinned_) return;
  cudaGetLastError();
  static std::once_flag warned;
  std::call_once(warned, [&] {
    log::warn("no more memory can be pinned ({}), so copies to and from RAM are slower", cudaGetErrorString(status));
  });
}

RegisteredMemory::~RegisteredMemory() {
  if (is_pinned_) cudaHostUnregister(bytes_.data());
  os::free_memory(bytes_.data(), bytes_.size());
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  return Stream(stream);
}

Event make_event(unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "creating an event");
  return Event(event);
}

void wait_until_cleared(const Queue& queue, const uint32_t* flag) {
  static const auto stream_wait = find_stream_wait();
  // The driver's codes are the runtime's.
  const CUresult status = stream_wait(queue.stream, reinterpret_cast<CUdeviceptr>(flag), 0, CU_STREAM_WAIT_VALUE_EQ);
  check(static_cast<cudaError_t>(status), "waiting for the CPU");
}

void launch_untyped(const Queue& queue, const void* kernel, const LaunchShape& shape, void* args) {
  allow_shared_memory(queue.gpu, kernel, shape);
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (queue.gpu.pdl) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.pairs) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {2, 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = shape.blocks,
                                  .blockDim = dim3(shape.threads),
                                  .dynamicSmemBytes = static_cast<size_t>(shape.shared_bytes),
                                  .stream = queue.stream,
                                  .attrs = attributes.data(),
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, &args), "launching a kernel");
}

}  // namespace sluice::cuda
