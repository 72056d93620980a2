// Mamba-2. A block keeps 16 columns of one head's state in registers, each spread over eight lanes. It brings a few
// tokens at a time into shared memory, so that the recurrence does not wait for device memory.

#include "backend/cuda/ops/recurrent.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kColumnLanes = 8;
constexpr int kColumns = kThreads / kColumnLanes;
constexpr int kStagedTokens = 16;

// One token's rows of the two inputs.
struct TokenInputs {
  const float* in;
  const float* steps;
};

// B and C are padded with zeros to kStateSize.
template <int kStateSize>
struct StagedToken {
  alignas(16) float b[kStateSize];
  float c[kStateSize];
  float x[kColumns];
  float dt;
  float decay;

  // By one warp.
  SLUICE_DEVICE void read(const ScanArgs& args, const TokenInputs& from) {
    const ScanHeads& heads = args.heads;
    const int head = blockIdx.y;
    const int lane = lane_index();
    const float* own_b = from.in + heads.heads * heads.size + head / (heads.heads / heads.groups) * heads.state_size;
    const float* own_c = own_b + heads.groups * heads.state_size;
#pragma unroll
    for (int i = 0; i < kStateSize / 32; ++i) {
      const int at = 32 * i + lane;
      b[at] = at < heads.state_size ? own_b[at] : 0;
      c[at] = at < heads.state_size ? own_c[at] : 0;
    }
    const int column = min(static_cast<int>(blockIdx.x) * kColumns + lane, heads.size - 1);
    if (lane < kColumns) x[lane] = from.in[head * heads.size + column];
    if (lane != 0) return;
    dt = softplus(from.steps[head]);
    decay = expf(args.decay_rates[head] * dt);
  }
};

// The row of the state that is a lane's i-th.
SLUICE_DEVICE int own_row(int i) { return i / 4 * 4 * kColumnLanes + threadIdx.x % kColumnLanes * 4 + i % 4; }

template <int kStateSize>
__global__ void __launch_bounds__(kThreads) scan_kernel(const __grid_constant__ ScanArgs args) {
  constexpr int kOwnRows = kStateSize / kColumnLanes;
  __shared__ StagedToken<kStateSize> staged[kStagedTokens];
  let_next_kernel_start();
  const ScanHeads& heads = args.heads;
  const StatefulRun run(args.states, blockIdx.z);
  if (run.tokens.count == 0) {
    if (blockIdx.z == 0) wait_for_previous_kernel();
    return;
  }
  const int head = blockIdx.y;
  const int own_column = threadIdx.x / kColumnLanes;
  const int column = blockIdx.x * kColumns + own_column;
  const int64_t first_state = (int64_t{head} * heads.size + column) * heads.state_size;  // [head][column][row]
  const auto exists = [&](int i) { return column < heads.size && own_row(i) < heads.state_size; };
  const float skip = args.skips[head];
  // An earlier step wrote the state.
  float state[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    state[i] = run.before != nullptr && exists(i) ? run.before[first_state + own_row(i)] : 0;
  wait_for_previous_kernel();

  // The run's tokens count from 0, and its accepted drafts come before them.
  const auto inputs_of = [&](int token) -> TokenInputs {
    const int64_t row = run.tokens.first_row + token;
    if (token >= 0) return {args.in + row * args.in_width(), args.steps + row * heads.heads};
    const float* kept =
        args.journal + int64_t{run.journal.accepted_from + run.journal.accepted + token} * args.journal_width();
    return {kept, kept + args.in_width()};
  };
  for (int first = -run.journal.accepted; first < run.tokens.count; first += kStagedTokens) {
    const int count = min(run.tokens.count - first, kStagedTokens);
    __syncthreads();
#pragma unroll 4
    for (int index = threadIdx.x / 32; index < count; index += kThreads / 32)
      staged[index].read(args, inputs_of(first + index));
    __syncthreads();
    for (int token = first; token < first + count; ++token) {
      const StagedToken<kStateSize>& inputs = staged[token - first];
      const float x = inputs.x[own_column];
      const float change = inputs.dt * x;
      float sums[4] = {};
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        state[i] = fmaf(inputs.b[own_row(i)], change, state[i] * inputs.decay);
        sums[i % 4] = fmaf(inputs.c[own_row(i)], state[i], sums[i % 4]);
      }
      const float sum = across_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), Plus{}, 1, kColumnLanes);
      if (token >= 0 && threadIdx.x % kColumnLanes == 0 && column < heads.size)
        args.out[((run.tokens.first_row + token) * heads.heads + head) * heads.size + column] = fmaf(skip, x, sum);
      if (token + 1 != run.certain()) continue;
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) {
        if (exists(i)) run.after[first_state + own_row(i)] = state[i];
      }
    }
  }
  run.journal_drafts(args.journal, args.in, args.in_width(), args.steps, heads.heads);
}

}  // namespace

void selective_scan(const Queue& queue, const ScanArgs& args) {
  const dim3 blocks(ceil_div(args.heads.size, kColumns), args.heads.heads, args.states.sequences.count);
  launch(queue, args.heads.state_size <= 128 ? scan_kernel<128> : scan_kernel<kMaxScanStateSize>,
         {.blocks = blocks, .threads = kThreads}, args);
}

}  // namespace sluice::cuda
