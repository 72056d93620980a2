#include "backend/vulkan/device/recorder.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"

namespace sluice::vulkan {

Recorder::Recorder(Stream& stream, VkPipelineLayout layout, int64_t most_work, std::function<void(Piece)> deliver)
    : stream_(stream),
      layout_(layout),
      most_work_(most_work),
      deliver_(std::move(deliver)),
      commands_(stream.begin()) {}

void Recorder::wait_for_all() {
  barrier(commands_);
  read_.clear();
  written_.clear();
}

void Recorder::finish(Piece piece) {
  Stream::end(commands_);
  piece.commands = commands_;
  deliver_(std::move(piece));
}

void Recorder::cut(Piece piece) {
  finish(std::move(piece));
  commands_ = stream_.begin();
  work_ = 0;
}

// A command buffer begins by waiting for all earlier work.
void Recorder::feed_host() {
  cut({.feeds_host = true});
  read_.clear();
  written_.clear();
}

void Recorder::await_host(std::function<void()> work) {
  cut({.host_work = std::move(work)});
  read_.clear();
  written_.clear();
}

Recorder::Range Recorder::range_at(Address start) const {
  const bool is_listed = sizes_ != nullptr && sizes_->contains(start);
  return {start, start + (is_listed ? sizes_->at(start) : 1)};
}

bool Recorder::overlap(std::initializer_list<Address> some, const std::vector<Range>& others) const {
  return std::ranges::any_of(some, [&](Address start) {
    const Range one = range_at(start);
    return start != 0 &&
           std::ranges::any_of(others, [&](Range other) { return one.begin < other.end && other.begin < one.end; });
  });
}

void Recorder::admit(const Access& access) {
  if (!access.joins &&
      (overlap(access.reads, written_) || overlap(access.writes, written_) || overlap(access.writes, read_))) {
    wait_for_all();
  }
  for (const Address read : access.reads) read_.push_back(range_at(read));
  for (const Address written : access.writes) written_.push_back(range_at(written));
}

void Recorder::dispatch(const Pipeline& pipeline, std::span<const std::byte> arguments, Grid grid, const Access& access,
                        int64_t work) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  admit(access);
  const int64_t each = std::max<int64_t>(ceil_div(work, grid.y), 1);
  const auto stride = static_cast<int>(std::clamp<int64_t>(most_work_ / each, 1, grid.y));
  for (int first = 0; first < grid.y; first += stride) {
    const int count = std::min(stride, grid.y - first);
    if (work_ > 0 && work_ + count * each > most_work_) cut({});
    work_ += count * each;
    vk().CmdBindPipeline(commands_, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.get());
    if (access.texture != nullptr) access.texture->bind(commands_, layout_);
    vk().CmdPushConstants(commands_, layout_, VK_SHADER_STAGE_COMPUTE_BIT, 0, arguments.size(), arguments.data());
    vk().CmdDispatchBase(commands_, 0, first, 0, grid.x, count, grid.z);
  }
}

}  // namespace sluice::vulkan
