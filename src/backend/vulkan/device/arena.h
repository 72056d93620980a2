#pragma once

#include <deque>
#include <vector>

#include "backend/vulkan/device/texture.h"

namespace sluice::vulkan {

// Hands out memory that lives as long as it does. A layout is made twice: in an arena that only counts, and then in one
// that has what was counted, in as few buffers or textures as the device allows.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;

  Arena(Storage storage, int64_t largest) : storage_(storage), largest_(largest) {}
  Arena(Device& device, const Arena& counted);

  bool counting() const { return counting_; }
  int64_t largest() const { return largest_; }
  int64_t used() const;
  Place take(int64_t bytes);

 private:
  Storage storage_;
  int64_t largest_;
  bool counting_ = true;
  std::vector<int64_t> sizes_;
  std::deque<Buffer> buffers_;
  std::deque<Texture> textures_;
  std::vector<Place> starts_;
};

}  // namespace sluice::vulkan
