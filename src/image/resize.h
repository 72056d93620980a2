#pragma once

#include "image/image.h"

namespace sluice {

enum class Filter { Bilinear, Bicubic, Lanczos };

// With antialiasing. Every byte is the one that torchvision gives for an 8-bit image on a CPU.
Image resize(const Image& image, int width, int height, Filter filter);

// The rectangle must lie within the image.
Image crop(const Image& image, int left, int top, int width, int height);

}  // namespace sluice
