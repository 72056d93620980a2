// An image's way from a request's text, or a file's bytes, to resized pixels.

#include <cstdint>
#include <string>
#include <utility>

#include "fuzz/targets.h"
#include "image/decode.h"
#include "image/resize.h"
#include "server/data_url.h"

namespace sluice::fuzz {
namespace {

uint32_t crc32(std::string_view bytes) {
  uint32_t crc = ~0U;
  for (const uint8_t byte : bytes) {
    crc ^= byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ (crc % 2 * 0xedb88320);
  }
  return ~crc;
}

// Or nearly every change to a PNG would end at a checksum. A chunk is a length, a type, its data and a checksum.
void mend_png_checksums(std::string& file) {
  for (size_t at = 8; at + 12 <= file.size();) {
    size_t length = 0;
    for (const uint8_t byte : file.substr(at, 4)) length = length << 8 | byte;
    if (length > file.size() - at - 12) return;
    const uint32_t crc = crc32(std::string_view(file).substr(at + 4, length + 4));
    at += length + 8;
    for (const int shift : {24, 16, 8, 0}) file[at++] = static_cast<char>(crc >> shift);
  }
}

}  // namespace

void read_image(std::string_view input) {
  constexpr int64_t kMaxPixels = 1 << 18;  // a larger image takes the same paths, slowly
  std::string file = input.starts_with("data:") ? server::read_data_url(input) : std::string(input);
  if (file.starts_with("\x89PNG")) mend_png_checksums(file);
  const int64_t pixels = count_pixels(file, "the image");
  promise(pixels > 0 && pixels <= kMaxImagePixels, "a header that passes is within the limits");
  if (pixels > kMaxPixels) return;

  const Image image = decode_image(file);
  promise(int64_t{image.width} * image.height == pixels, "an image has the pixels that its header gave");
  promise(std::ssize(image.rgb) == pixels * Image::kChannels, "each pixel has three bytes");

  // The input's length makes the choices.
  size_t choices = input.size();
  const auto choose = [&](size_t count) { return static_cast<int>(std::exchange(choices, choices / 2) % count); };
  const int width = 1 + choose(47);
  const int height = 1 + choose(53);
  const auto filter = static_cast<Filter>(choose(3));
  const Image resized = resize(image, width, height, filter);
  promise(crop(resized, 0, 0, width, height) == resized, "a resized image has the size that was asked for");
}

}  // namespace sluice::fuzz
