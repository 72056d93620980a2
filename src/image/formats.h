#pragma once

// What the readers of the formats share. Their Errors go on from the image's name, as in "is a damaged PNG".

#include <cstdint>
#include <string>
#include <string_view>

#include "image/image.h"

namespace sluice {

struct StoredImage {
  Image image;       // not yet turned
  std::string exif;  // or empty
};

// With Header, the image has its size but no pixels.
enum class ImageExtent { Header, Whole };

StoredImage read_jpeg(std::string_view file, ImageExtent extent);
StoredImage read_png(std::string_view file, ImageExtent extent);
StoredImage read_webp(std::string_view file, ImageExtent extent);

// As yet without pixels. Fails if it is past the limits.
Image image_of_size(int64_t width, int64_t height);

// Makes an image that holds RGBA an ordinary one.
void lay_over_white(Image& image);

// Turns and mirrors the image as the orientation in `exif` says. Viewers pass over EXIF data that is damaged, and so
// does this.
Image upright(Image image, std::string_view exif);

}  // namespace sluice
