#include "backend/cuda/media_port.h"

#include <array>

namespace sluice::cuda {
namespace {

constexpr std::array kAxes{Rope::Axis::Position, Rope::Axis::Row, Rope::Axis::Column};

}  // namespace

std::vector<float> axis_numbers(const Rope& rope) {
  std::vector<float> numbers;
  for (const Rope::Axis axis : rope.axes) numbers.push_back(static_cast<float>(axis));
  return numbers;
}

MediaPort::MediaPort(const Plan& plan, const Limits& limits, Arena& workspace)
    : layout_(plan, limits),
      most_numbers_(layout_.size == 0 ? 0 : std::ssize(kAxes) * most_prompt_rows(plan, limits) + limits.sequences),
      numbers_(workspace.take<int32_t>(most_numbers_)) {
  if (workspace.counting() || layout_.size == 0) return;
  pinned_ = allocate_pinned(4 * (layout_.size + Program::kMaxStepsInFlight * most_numbers_));
}

void MediaPort::post(const FlatStep& step, cudaStream_t stream) {
  spans_ = step.spans;
  if (spans_.empty()) return;
  int32_t* const start = reinterpret_cast<int32_t*>(pinned_.get()) + layout_.size + step.place * most_numbers_;
  int32_t* next = start;
  for (const Rope::Axis axis : kAxes) {
    for (const FlatRow& row : step.rows) *next++ = row.turn().along(axis);
  }
  flags_at_ = next - start;
  for (const FlatRun& run : step.runs) {
    if (run.rows > 0) *next++ = run.run->bidirectional ? 1 : 0;
  }
  check(cudaMemcpyAsync(numbers_, start, 4 * (next - start), cudaMemcpyHostToDevice, stream), "launching a step");
}

}  // namespace sluice::cuda
