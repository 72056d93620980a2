#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/step.h"

namespace sluice::cuda {

// An Output as the device reads it. Its pointers are to pinned host memory.
struct alignas(16) DeviceOutput {
  DrawResult* result = nullptr;  // null: the step has fewer outputs than its graph
  float* kept_logits = nullptr;
  int sequence = 0;
  int position = 0;
  bool draws = false;
  bool is_last_draw = false;  // of its sequence in this step
  SamplerSettings settings;
  const Token* recent = nullptr;
  const LogitBias* biases = nullptr;
  const uint32_t* mask = nullptr;
  const Tally* tallies = nullptr;
  int recent_count = 0;
  int bias_count = 0;
  int tally_count = 0;
};

struct SampleArgs {
  const DeviceOutput* outputs = nullptr;
  int count = 0;
  float* logits = nullptr;  // overwritten
  int vocabulary = 0;
  Token* last_drawn = nullptr;  // of each sequence
  std::byte* workspace = nullptr;
  VocabularyGap gap;

  static int64_t workspace_bytes(int outputs, int vocabulary);
};
void sample(const Queue& queue, const SampleArgs& args);

}  // namespace sluice::cuda
