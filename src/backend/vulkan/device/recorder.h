#pragma once

#include <functional>
#include <initializer_list>
#include <map>

#include "backend/vulkan/device/pipelines.h"
#include "backend/vulkan/device/stream.h"

namespace sluice::vulkan {

// Every device can dispatch this many workgroups along each axis.
constexpr int kMaxGroups = 65535;

struct Grid {
  int x = 1;
  int y = 1;
  int z = 1;
};

// What a dispatch touches that others change, each named by its buffer's address. Zeros are ignored.
struct Access {
  std::initializer_list<Address> reads;
  std::initializer_list<Address> writes;
  bool joins = false;  // it does another part of the dispatch before it, and so need not wait for anything
  const Texture* texture = nullptr;  // that its weights are in
};

// The bytes at each address where a buffer may overlap another that starts elsewhere.
using BufferSizes = std::map<Address, int64_t>;

// A command buffer of a step, and what the host does between it and the next.
struct Piece {
  VkCommandBuffer commands = VK_NULL_HANDLE;
  bool feeds_host = false;
  std::function<void()> host_work;  // which begins once the latest piece that feeds the host is done
};

// Records dispatches, with a barrier only where one needs what another did, into command buffers of bounded work.
class Recorder {
 public:
  // `deliver` takes each command buffer as it is ended.
  Recorder(Stream& stream, VkPipelineLayout layout, int64_t most_work, std::function<void(Piece)> deliver);

  // Of the dispatches that follow. It must last until they are recorded.
  void use_buffers(const BufferSizes& sizes) { sizes_ = &sizes; }

  // `work` counts multiplications. If it is more than a command buffer may have, the grid is cut along y.
  template <class Arguments>
  void dispatch(const Pipeline* pipeline, const Arguments& arguments, Grid grid, const Access& access,
                int64_t work = 0) {
    static_assert(sizeof arguments <= kMaxArgumentBytes);
    dispatch(*pipeline, std::as_bytes(std::span(&arguments, 1)), grid, access, work);
  }
  // The one that is being recorded.
  VkCommandBuffer commands() const { return commands_; }
  void wait_for_all();
  // The host's work needs what is recorded before `feed_host`. It runs beside what lies between the two calls, and
  // before what follows.
  void feed_host();
  void await_host(std::function<void()> work);
  void finish(Piece piece = {});

 private:
  void dispatch(const Pipeline& pipeline, std::span<const std::byte> arguments, Grid grid, const Access& access,
                int64_t work);
  struct Range {
    Address begin = 0;
    Address end = 0;
  };

  Range range_at(Address start) const;
  bool overlap(std::initializer_list<Address> some, const std::vector<Range>& others) const;
  void cut(Piece piece);
  void admit(const Access& access);

  Stream& stream_;
  VkPipelineLayout layout_;
  int64_t most_work_;
  std::function<void(Piece)> deliver_;
  const BufferSizes* sizes_ = nullptr;
  VkCommandBuffer commands_;
  int64_t work_ = 0;
  std::vector<Range> read_;  // since the last barrier
  std::vector<Range> written_;
};

}  // namespace sluice::vulkan
