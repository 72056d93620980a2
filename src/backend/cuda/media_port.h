#pragma once

#include <span>
#include <vector>

#include "backend/common/flat_step.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/device/runtime.h"

namespace sluice::cuda {

// Each pair's axis, as kernels take it to index MediaPort::turns.
std::vector<float> axis_numbers(const Rope& rope);

// The media port, and what kernels must know of a step that has images. Only prompts have those, and no graph replays a
// prompt, so a stage may ask as it launches.
class MediaPort {
 public:
  MediaPort(const Plan& plan, const Limits& limits, Arena& workspace);

  const MediaLayout& layout() const { return layout_; }
  float* floats() const { return reinterpret_cast<float*>(pinned_.get()); }

  // Before each step, in its stream.
  void post(const FlatStep& step, cudaStream_t stream);

  // These are of the step last posted. The arrays are on the device, and null if the step has no image.
  std::span<const FlatSpan> spans() const { return spans_; }
  // [axis, row]: what RoPE turns each row by.
  const int32_t* turns() const { return spans_.empty() ? nullptr : numbers_; }
  // By sequence: whether its run is bidirectional.
  const int32_t* bidirectional_runs() const { return spans_.empty() ? nullptr : numbers_ + flags_at_; }

 private:
  MediaLayout layout_;
  int64_t most_numbers_;
  int32_t* numbers_;
  PinnedMemory pinned_;  // the floats, and then the numbers of each step in flight
  std::span<const FlatSpan> spans_;
  int64_t flags_at_ = 0;
};

}  // namespace sluice::cuda
