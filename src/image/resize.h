#pragma once

#include "image/image.h"

namespace sluice {

enum class Filter { Bilinear, Bicubic, Lanczos };

// Whose rounding to follow. Pillow's weights have 22 bits after the point, and torchvision's as many as fit in 16.
enum class Resampler { Pillow, Torchvision };

// With antialiasing. Every byte is the one that the resampler gives for an 8-bit image on a CPU.
Image resize(const Image& image, int width, int height, Filter filter, Resampler resampler);

// The rectangle must lie within the image.
Image crop(const Image& image, int left, int top, int width, int height);

}  // namespace sluice
