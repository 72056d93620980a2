#include "backend/vulkan/device/arena.h"

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

constexpr int64_t kUsualPiece = 1 << 30;  // larger ones are harder for a driver to place

}  // namespace

Arena::Arena(Device& device, const Arena& counted)
    : storage_(counted.storage_), largest_(counted.largest_), counting_(false) {
  for (const int64_t size : counted.sizes_) {
    starts_.push_back(storage_ == Storage::Texture ? textures_.emplace_back(device, size).start()
                                                   : buffers_.emplace_back(device, storage_, size).start());
  }
}

int64_t Arena::used() const {
  int64_t bytes = 0;
  for (const int64_t size : sizes_) bytes += storage_ == Storage::Texture ? round_up(size, Texture::kSliceBytes) : size;
  return bytes;
}

Place Arena::take(int64_t bytes) {
  require(bytes <= largest_, "{} MiB are needed in one piece, and the device's limit is {} MiB", bytes >> 20,
          largest_ >> 20);
  bytes = round_up(std::max<int64_t>(bytes, 1), kAlignment);
  if (sizes_.empty() || sizes_.back() + bytes > std::min(largest_, kUsualPiece)) sizes_.push_back(0);
  const int64_t offset = std::exchange(sizes_.back(), sizes_.back() + bytes);
  return counting_ ? Place{} : starts_.at(sizes_.size() - 1) + offset;
}

}  // namespace sluice::vulkan
