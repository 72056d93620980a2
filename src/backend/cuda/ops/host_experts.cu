#include <cuda/atomic>

#include "backend/cuda/device/ptx.cuh"
#include "backend/cuda/ops/host_experts.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 512;

using HostFlag = ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_system>;

SLUICE_DEVICE bool is_for_cpu(const HostExpertArgs& args, int index) {
  return args.rows[index / args.assignments.used].count > 0 && args.resident[args.assignments.expert(index)] == nullptr;
}

__global__ void ask_kernel(const __grid_constant__ HostExpertArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const ExpertExchange& exchange = args.exchange;
  const Assignments& assignments = args.assignments;
#pragma unroll 4
  for (int at = threadIdx.x; at < assignments.tokens * args.in_width; at += kThreads) exchange.inputs[at] = args.in[at];
  for (int index = threadIdx.x; index < assignments.count(); index += kThreads) {
    exchange.experts[index] = is_for_cpu(args, index) ? assignments.expert(index) : -1;
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  exchange.flags->op = args.op;
  exchange.flags->tokens = assignments.tokens;
  HostFlag(exchange.flags->asked).store(++*exchange.questions, ::cuda::memory_order_release);
}

// A block an assignment. The first always waits, so that no question overtakes an answer.
__global__ void answer_kernel(const __grid_constant__ HostExpertArgs args) {
  wait_for_previous_kernel();
  const ExpertExchange& exchange = args.exchange;
  const int index = blockIdx.x;
  const bool wanted = is_for_cpu(args, index);
  if (threadIdx.x == 0 && (wanted || index == 0)) {
    const uint32_t question = *exchange.questions;
    const uint64_t deadline = nanoseconds() + ExpertExchange::kPatienceSeconds * 1'000'000'000ULL;
    const HostFlag gave_up(exchange.flags->gave_up);
    for (unsigned turn = 1; HostFlag(exchange.flags->answered).load(::cuda::memory_order_acquire) != question; ++turn) {
      if (turn % 1024 != 0) continue;
      if (nanoseconds() > deadline) gave_up.store(1, ::cuda::memory_order_relaxed);
      if (gave_up.load(::cuda::memory_order_relaxed) != 0) break;
    }
  }
  __syncthreads();
  let_next_kernel_start();
  if (!wanted) return;
  const float* from = exchange.results + int64_t{index} * args.out_width;
  float* to = args.out + args.assignments.line(index) * args.out_width;
#pragma unroll 8
  for (int at = threadIdx.x; at < args.out_width; at += kThreads) to[at] = __ldcv(from + at);
}

__global__ void count_kernel(const __grid_constant__ CountArgs args) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  for (int index = threadIdx.x; index < args.assignments.count(); index += kThreads) {
    if (args.rows[index / args.assignments.used].count > 0) atomicAdd(args.counts + args.assignments.expert(index), 1);
  }
}

}  // namespace

void ask_cpu(const Queue& queue, const HostExpertArgs& args) {
  launch(queue, ask_kernel, {.blocks = dim3(1), .threads = kThreads}, args);
}

void wait_for_cpu(const Queue& queue, const HostExpertArgs& args) {
  launch(queue, answer_kernel, {.blocks = dim3(args.assignments.count()), .threads = kThreads}, args);
}

void count_assignments(const Queue& queue, const CountArgs& args) {
  launch(queue, count_kernel, {.blocks = dim3(1), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
