#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace sluice {

// An upright, opaque picture.
struct Image {
  static constexpr int kChannels = 3;

  int width = 0;
  int height = 0;
  std::vector<uint8_t> rgb;  // [height, width, kChannels], from the top left

  size_t row_bytes() const { return static_cast<size_t>(width) * kChannels; }
  const uint8_t* row(int y) const { return rgb.data() + y * row_bytes(); }
  uint8_t* row(int y) { return rgb.data() + y * row_bytes(); }

  bool operator==(const Image&) const = default;
};

inline Image black_image(int width, int height) {
  return {width, height, std::vector<uint8_t>(static_cast<size_t>(width) * height * Image::kChannels)};
}

}  // namespace sluice
