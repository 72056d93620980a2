#pragma once

// The ops that keep a state.

#include "backend/common/records.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"
#include "plan/ops.h"

namespace sluice::cuda {

// A sequence's page table names the state to read, and then another to write.
struct StatePages {
  Sequences sequences;
  float* data = nullptr;
  int64_t floats_per_page = 0;
  // Both are by sequence, and a generated run has the entry of its first token.
  const int32_t* run_rows = nullptr;
  const Journal* journals = nullptr;
};

struct ConvolutionArgs {
  StatePages states;
  const float* in = nullptr;
  const float* taps = nullptr;  // [tap][column]
  int tap_count = 0;
  int width = 0;
  float* out = nullptr;
  float* journal = nullptr;  // rows of `in`
  const float* bias = nullptr;
  Activation activation = Activation::Silu;
};
void short_convolution(const Queue& queue, const ConvolutionArgs& args);

constexpr int kMaxDeltaKeySize = 128;

struct DeltaArgs {
  StatePages states;
  DeltaHeads heads;
  const float* qkv = nullptr;
  const float* gates = nullptr;
  const float* decay_rates = nullptr;
  float* out = nullptr;
  float* journal = nullptr;  // a row has that of `qkv`, and then that of `gates`

  constexpr int qkv_width() const { return 2 * heads.keys * heads.key_size + heads.values * heads.value_size; }
  constexpr int journal_width() const { return qkv_width() + 2 * heads.values; }
};
// Token by token, so a token's bits do not depend on where steps end.
void gated_delta(const Queue& queue, const DeltaArgs& args);
// The same with the convolution that gives `qkv`, in one kernel. That has SiLU, no bias, and at most this many taps.
constexpr int kMostFusedTaps = 4;
void gated_delta(const Queue& queue, const ConvolutionArgs& convolution, const DeltaArgs& args);

// On tensor cores, in chunks of kPageTokens from the start of each run. Values and the state must be within F16's
// range.
int64_t chunked_delta_bytes(const DeltaHeads& heads, int rows, int sequences);
void chunked_gated_delta(const Queue& queue, const DeltaArgs& args, std::byte* workspace);

constexpr int kMaxScanStateSize = 256;

struct ScanArgs {
  StatePages states;
  ScanHeads heads;
  const float* in = nullptr;
  const float* steps = nullptr;
  const float* decay_rates = nullptr;
  const float* skips = nullptr;
  float* out = nullptr;
  float* journal = nullptr;  // a row has that of `in`, and then that of `steps`

  constexpr int in_width() const { return heads.heads * heads.size + 2 * heads.groups * heads.state_size; }
  constexpr int journal_width() const { return in_width() + heads.heads; }
};
// Token by token in either role.
void selective_scan(const Queue& queue, const ScanArgs& args);

}  // namespace sluice::cuda
