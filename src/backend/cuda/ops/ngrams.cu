#include <algorithm>
#include <cuda/atomic>

#include "backend/cuda/ops/earlier_rows.cuh"
#include "backend/cuda/ops/ngrams.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 512;

using HostFlag = ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_system>;

// One block. A padding row keeps whatever n-gram it had.
__global__ void ask_ngrams_kernel(const __grid_constant__ NgramArgs args) {
  const Sequences& sequences = args.sequences;
  for (int at = threadIdx.x; at < sequences.count * sequences.tokens; at += kThreads) {
    const int sequence = at / sequences.tokens;
    const int token = at % sequences.tokens;
    const NewTokens tokens = sequences[sequence];
    if (token >= tokens.count) continue;
    const int position = tokens.past + token;
    const int64_t row = tokens.first_row + token;
    const auto in_history = [&](int at_position) {
      return args.history.page(sequences.table(sequence), sequence, 0, at_position).elements(at_position, 0);
    };
    for (int back = 0; back < args.order; ++back) {
      Token earlier = kBeforeStart;
      if (back <= position)
        earlier = is_in_step(sequences, sequence, token, back) ? args.tokens[row - back]
                                                               : load<Token>(in_history(position - back));
      args.exchange.ngrams[row][back] = earlier;
    }
    store(in_history(position), args.tokens[row]);
  }
  __syncthreads();
  if (threadIdx.x != 0) return;
  args.exchange.flags->rows = args.rows;
  HostFlag(args.exchange.flags->pending).store(1, ::cuda::memory_order_release);
}

// Both buffers are padded to whole quads.
__global__ void take_ngrams_kernel(const __grid_constant__ NgramArgs args) {
  let_next_kernel_start();
  const auto* from = reinterpret_cast<const float4*>(args.exchange.rows);
  const int64_t quads = ceil_div(int64_t{args.rows} * args.width, int64_t{4});
#pragma unroll 4
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < quads; at += gridDim.x * kThreads)
    store(args.out + 4 * at, __ldcv(from + at));
}

}  // namespace

void ask_for_ngram_rows(const Queue& queue, const NgramArgs& args) {
  launch(queue.fenced(), ask_ngrams_kernel, {.blocks = dim3(1), .threads = kThreads}, args);
}

void take_ngram_rows(const Queue& queue, const NgramArgs& args) {
  const auto blocks =
      static_cast<int>(std::min<int64_t>(ceil_div(int64_t{args.rows} * args.width, int64_t{4} * kThreads), 64));
  wait_until_cleared(queue, &args.exchange.flags->pending);
  launch(queue.fenced(), take_ngrams_kernel, {.blocks = dim3(blocks), .threads = kThreads}, args);
}

}  // namespace sluice::cuda
