#pragma once

#include <cstdint>
#include <string_view>

#include "image/image.h"

namespace sluice {

constexpr int64_t kMaxImagePixels = int64_t{8192} * 8192;
constexpr int kMaxImageSide = 32768;

// From the bytes of a JPEG, PNG or WebP file, turned as its EXIF data says, and laid over white where it is
// transparent. A failure's message begins with `name`. An image past the limits is refused by its header.
Image decode_image(std::string_view file, std::string_view name = "the image");

// From the header alone. It fails as decode_image does on that.
int64_t count_pixels(std::string_view file, std::string_view name);

}  // namespace sluice
