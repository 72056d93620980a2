#pragma once

// The ops on several residual streams, and the kernels that run a whole hyper-connection.

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/view.h"
#include "backend/cuda/weights/matrix.h"

namespace sluice::cuda {

struct StreamShape {
  int streams = 0;
  int width = 0;  // of one
  int tokens = 0;
};

struct StreamMixArgs {
  StreamShape shape;
  View in;
  const float* gates = nullptr;
  float* out = nullptr;
};
void mix_streams(const Queue& queue, const StreamMixArgs& args);

struct SpreadArgs {
  StreamShape shape;
  const float* in = nullptr;
  const float* gates = nullptr;
  float gain = 1;
  bool accumulate = false;
  float* out = nullptr;
};
void spread_streams(const Queue& queue, const SpreadArgs& args);

struct MatchArgs {
  StreamShape shape;
  const float* first = nullptr;
  const float* second = nullptr;
  float* out = nullptr;
};
void match_streams(const Queue& queue, const MatchArgs& args);

// Makes an operand of the streams, each with an RMS norm of its own. Given an input, it first spreads that over them,
// with the bits of spread_streams.
struct StreamNormArgs {
  static constexpr int kMaxWidth = 8192;  // and a multiple of 8
  SpreadArgs spread;
  const float* weight = nullptr;
  float epsilon = 0;
  Operand out;
};
void norm_streams(const Queue& queue, const StreamNormArgs& args);

// For a few tokens, in two kernels: out = the mix of `in` with the gates up * SiLU(down * in). The first part of `down`
// may be one whose products go to `writes` as they are.
struct LowRankMixArgs {
  StreamShape shape;
  Operand in;
  float in_scale = 1;  // undoes the operand's
  Matrix down;
  Matrix up;
  float* partials = nullptr;
  float* writes = nullptr;
  float* out = nullptr;

  bool is_supported(const Gpu& gpu) const;
  int64_t partial_bytes(int tokens) const;
};
void low_rank_mix(const Queue& queue, const LowRankMixArgs& args);

}  // namespace sluice::cuda
