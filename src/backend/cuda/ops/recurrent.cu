// The delta rule, token by token.

#include "backend/cuda/ops/recurrent.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kThreads = 128;

// A block keeps 16 columns of one head's state in registers, each spread over eight lanes.
constexpr int kColumnLanes = 8;
constexpr int kColumns = kThreads / kColumnLanes;
constexpr int kOwnRows = kMaxDeltaKeySize / kColumnLanes;
constexpr int kStagedTokens = 16;

struct StagedToken {
  alignas(16) float query[kMaxDeltaKeySize];
  float key[kMaxDeltaKeySize];
  float value[kColumns];
  float decay;
  float strength;
};

// By one warp.
SLUICE_DEVICE void stage_token(const DeltaArgs& args, const DeltaToken& from, int first_column, StagedToken& token) {
  const int lane = lane_index();
  const float value = from.value(min(first_column + lane % kColumns, args.heads.value_size - 1));
  const float decay = expf(from.log_decay());
  const float strength = from.strength();
  float query[DeltaToken::kOwnElements], key[DeltaToken::kOwnElements];
  from.read_query_and_key(query, key);
#pragma unroll
  for (int i = 0; i < DeltaToken::kOwnElements; ++i) {
    token.query[32 * i + lane] = query[i];
    token.key[32 * i + lane] = key[i];
  }
  if (lane < kColumns) token.value[lane] = value;
  if (lane == 0) {
    token.decay = decay;
    token.strength = strength;
  }
}

// The row of the state that is a lane's i-th.
SLUICE_DEVICE int own_row(int i) { return i / 4 * 4 * kColumnLanes + threadIdx.x % kColumnLanes * 4 + i % 4; }

SLUICE_DEVICE float column_dot(const float (&state)[kOwnRows], const float* vector) {
  float sums[4] = {};
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i) sums[i % 4] = fmaf(state[i], vector[own_row(i)], sums[i % 4]);
  return across_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]), Plus{}, 1, kColumnLanes);
}

// By the whole block: takes `count` tokens into the state, and calls after(index, its query) when each is in.
SLUICE_DEVICE void absorb(const DeltaArgs& args, float (&state)[kOwnRows], StagedToken* staged, int count,
                          auto token_at, auto after) {
  for (int first = 0; first < count; first += kStagedTokens) {
    const int tokens = min(count - first, kStagedTokens);
    __syncthreads();
#pragma unroll 4
    for (int index = threadIdx.x / 32; index < tokens; index += kThreads / 32)
      stage_token(args, token_at(first + index), blockIdx.x * kColumns, staged[index]);
    __syncthreads();
#pragma unroll 2
    for (int index = 0; index < tokens; ++index) {
      const StagedToken& token = staged[index];
      const float recalled = token.decay * column_dot(state, token.key);
      const float correction = token.strength * (token.value[threadIdx.x / kColumnLanes] - recalled);
#pragma unroll
      for (int i = 0; i < kOwnRows; ++i) state[i] = fmaf(token.key[own_row(i)], correction, state[i] * token.decay);
      after(first + index, token.query);
    }
  }
}

__global__ void __launch_bounds__(kThreads) delta_kernel(const __grid_constant__ DeltaArgs args) {
  __shared__ StagedToken staged[kStagedTokens];
  let_next_kernel_start();
  const DeltaHeads& heads = args.heads;
  const StatefulRun run(args.states, blockIdx.z);
  if (run.tokens.count == 0) {
    if (blockIdx.z == 0) wait_for_previous_kernel();
    return;
  }
  const int head = blockIdx.y;
  const int column = blockIdx.x * kColumns + threadIdx.x / kColumnLanes;
  const int64_t first_state = (int64_t{head} * heads.value_size + column) * heads.key_size;
  const auto exists = [&](int i) { return column < heads.value_size && own_row(i) < heads.key_size; };
  // An earlier step wrote the state and the journal.
  float state[kOwnRows];
#pragma unroll
  for (int i = 0; i < kOwnRows; ++i)
    state[i] = run.before != nullptr && exists(i) ? run.before[first_state + own_row(i)] : 0;
  const auto accepted = [&](int index) {
    return DeltaToken::from_journal(args, run.journal.accepted_from + index, head);
  };
  absorb(args, state, staged, run.journal.accepted, accepted, [](int /*index*/, const float* /*query*/) {});
  wait_for_previous_kernel();

  const auto token_at = [&](int index) { return DeltaToken(args, run.tokens.first_row + index, head); };
  absorb(args, state, staged, run.tokens.count, token_at, [&](int index, const float* query) {
    const float result = column_dot(state, query);
    if (threadIdx.x % kColumnLanes == 0 && column < heads.value_size) token_at(index).write(column, result);
    if (index + 1 != run.certain()) return;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (exists(i)) run.after[first_state + own_row(i)] = state[i];
    }
  });
  run.journal_drafts(args.journal, args.qkv, args.qkv_width(), args.gates, 2 * heads.values);
}

}  // namespace

void gated_delta(const Queue& queue, const DeltaArgs& args) {
  const dim3 blocks(ceil_div(args.heads.value_size, kColumns), args.heads.values, args.states.sequences.count);
  launch(queue, delta_kernel, {.blocks = blocks, .threads = kThreads}, args);
}

}  // namespace sluice::cuda
