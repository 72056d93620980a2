#pragma once

// Owning wrappers over the CUDA runtime, and kernel launches.

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>

namespace sluice::cuda {

// Throws an Error that says what was being done.
void check(cudaError_t status, std::string_view doing);

template <auto kRelease>
struct Release {
  void operator()(auto* handle) const { kRelease(handle); }
};
using DeviceMemory = std::unique_ptr<std::byte, Release<cudaFree>>;
using PinnedMemory = std::unique_ptr<std::byte, Release<cudaFreeHost>>;
using Stream = std::unique_ptr<CUstream_st, Release<cudaStreamDestroy>>;
using Event = std::unique_ptr<CUevent_st, Release<cudaEventDestroy>>;
using Graph = std::unique_ptr<CUgraphExec_st, Release<cudaGraphExecDestroy>>;

DeviceMemory allocate_device(size_t bytes);
// Kernels may read and write it at the same address.
PinnedMemory allocate_pinned(size_t bytes);

// Pinned memory for copies. Its pages are faulted in before the driver is asked to pin them, since the driver holds up
// other threads' launches while it works. Where the system pins no more, as under WSL2, it is plain memory.
class RegisteredMemory {
 public:
  explicit RegisteredMemory(size_t bytes);
  ~RegisteredMemory();
  RegisteredMemory(const RegisteredMemory&) = delete;
  RegisteredMemory& operator=(const RegisteredMemory&) = delete;

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
  bool is_pinned_ = false;
};

Stream make_stream();
Event make_event(unsigned flags = cudaEventDisableTiming);

// What kernels may use of a card.
struct Gpu {
  int architecture = 0;  // the card's own, as 86 for sm_86
  int multiprocessors = 0;
  int shared_bytes = 0;  // of one block
  bool wgmma = false;
  bool bulk_copy = false;
  // Programmatic dependent launch: a kernel starts during the one before it, and waits only when it needs its results.
  bool pdl = false;

  // With so much shared memory, no two blocks of a kernel land on one multiprocessor.
  int exclusive_shared_bytes() const { return shared_bytes / 2 + 1024; }
};

// Where kernels are launched.
struct Queue {
  cudaStream_t stream = nullptr;
  Gpu gpu;

  // For a kernel that must not start early. Kernels after it may read what came before it without waiting.
  Queue fenced() const {
    Queue queue = *this;
    queue.gpu.pdl = false;
    return queue;
  }
};

// Holds up later launches until the host has made a word of pinned memory zero. No kernel runs meanwhile, so a slow or
// suspended process cannot trip a desktop's watchdog. The next launch must be fenced.
void wait_until_cleared(const Queue& queue, const uint32_t* flag);

struct LaunchShape {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  bool needs_l1 = false;  // more than it needs to overlap with its neighbours
  bool pairs = false;     // each two blocks are a cluster, on Hopper
};

void launch_untyped(const Queue& queue, const void* kernel, const LaunchShape& shape, void* args);

template <class Args>
void launch(const Queue& queue, void (*kernel)(Args), const LaunchShape& shape, Args args) {
  launch_untyped(queue, reinterpret_cast<const void*>(kernel), shape, &args);
}

}  // namespace sluice::cuda
