#pragma once

// BlockConvolution and Candidates, as plan/ops.h has them.

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

struct BlockConvolutionArgs {
  Sequences runs;
  const float* in = nullptr;       // [token][width]
  const float* offsets = nullptr;  // [token][offset_pitch]
  const float* weights = nullptr;  // [taps][width]
  float* out = nullptr;            // [token][width]
  int width = 0;
  int offset_pitch = 0;
  int first_offset = 0;
  int group = 0;
  int taps = 0;
};
void convolve_blocks(const Queue& queue, const BlockConvolutionArgs& args);

struct CandidatesArgs {
  const float* logits = nullptr;  // [row][vocabulary]
  const float* extra = nullptr;   // [row][extra_width]
  float* out = nullptr;           // [row][2 * count + extra_width]
  int vocabulary = 0;
  int extra_width = 0;
  int count = 0;
  int rows = 0;
};
void list_candidates(const Queue& queue, const CandidatesArgs& args);

}  // namespace sluice::cuda
