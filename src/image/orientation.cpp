#include <algorithm>
#include <array>

#include "image/formats.h"

namespace sluice {
namespace {

// How to find a pixel of the upright image in the stored one: swap x and y, and then count from the far edges.
struct Orientation {
  bool swaps = false;
  bool from_right = false;
  bool from_bottom = false;
};

// For EXIF's values from 2 to 8. The value 1 is upright.
constexpr std::array<Orientation, 7> kOrientations = {{{false, true, false},
                                                       {false, true, true},
                                                       {false, false, true},
                                                       {true, false, false},
                                                       {true, false, true},
                                                       {true, true, true},
                                                       {true, true, false}}};

// EXIF data is a TIFF file: the order of bytes, 42, and the offset of a counted list of entries. Each has a tag, a
// type, a count and a value.
uint32_t exif_orientation(std::string_view exif) {
  constexpr std::string_view kPreamble("Exif\0\0", 6);
  constexpr uint32_t kOrientationTag = 0x112;
  constexpr uint32_t kLongType = 4;
  constexpr size_t kEntryBytes = 12;
  if (exif.starts_with(kPreamble)) exif.remove_prefix(kPreamble.size());
  const bool big_endian = exif.starts_with("MM");
  if (!big_endian && !exif.starts_with("II")) return 1;
  const auto number = [&](size_t offset, size_t size) {
    uint32_t value = 0;
    for (size_t byte = 0; byte < size && offset + size <= exif.size(); ++byte) {
      value = value << 8 | static_cast<uint8_t>(exif[offset + (big_endian ? byte : size - 1 - byte)]);
    }
    return value;
  };
  const size_t list = number(4, 4);
  for (size_t index = 0; index < number(list, 2); ++index) {
    const size_t entry = list + 2 + index * kEntryBytes;
    if (number(entry, 2) == kOrientationTag) return number(entry + 8, number(entry + 2, 2) == kLongType ? 4 : 2);
  }
  return 1;
}

}  // namespace

Image upright(Image image, std::string_view exif) {
  const uint32_t value = exif_orientation(exif);
  if (value < 2 || value > 8) return image;
  const auto [swaps, from_right, from_bottom] = kOrientations[value - 2];
  Image out = swaps ? black_image(image.height, image.width) : black_image(image.width, image.height);
  uint8_t* pixel = out.row(0);
  for (int y = 0; y < out.height; ++y) {
    for (int x = 0; x < out.width; ++x) {
      const int across = swaps ? y : x;
      const int down = swaps ? x : y;
      const size_t column = from_right ? image.width - 1 - across : across;
      const uint8_t* row = image.row(from_bottom ? image.height - 1 - down : down);
      pixel = std::copy_n(row + column * Image::kChannels, Image::kChannels, pixel);
    }
  }
  return out;
}

}  // namespace sluice
