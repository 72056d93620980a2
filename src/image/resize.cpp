#include "image/resize.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <span>
#include <vector>

#include "base/error.h"

namespace sluice {
namespace {

constexpr int kChannels = Image::kChannels;
constexpr int kMostFractionBits = 22;  // with 8 for a sample and 2 for overshoot, a sum fits in 32

double radius_of(Filter filter) { return filter == Filter::Bilinear ? 1 : filter == Filter::Bicubic ? 2 : 3; }

double sinc(double x) { return x == 0 ? 1 : std::sin(x * std::numbers::pi) / (x * std::numbers::pi); }

double weight_at(Filter filter, double distance) {
  const double x = std::abs(distance);
  if (x >= radius_of(filter)) return 0;
  if (filter == Filter::Bilinear) return 1 - x;
  if (filter == Filter::Lanczos) return sinc(x) * sinc(x / 3);
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;  // Keys's cubic with a = -1/2
}

// The consecutive samples along an axis that make one sample of the result.
template <class Weight>
struct Window {
  int first = 0;
  std::vector<Weight> weights;
};

// To shrink an image, the filter is widened by the same factor.
std::vector<Window<double>> exact_windows(int from, int to, Filter filter) {
  const double scale = static_cast<double>(from) / to;
  const double widening = std::max(scale, 1.0);
  const double radius = radius_of(filter) * widening;
  std::vector<Window<double>> windows(to);
  for (int index = 0; index < to; ++index) {
    Window<double>& window = windows[index];
    const double centre = (index + 0.5) * scale;
    window.first = std::max(static_cast<int>(std::floor(centre - radius + 0.5)), 0);
    const int end = std::min(static_cast<int>(std::floor(centre + radius + 0.5)), from);
    double total = 0;
    for (int sample = window.first; sample < end; ++sample) {
      window.weights.push_back(weight_at(filter, (sample - centre + 0.5) * (1 / widening)));
      total += window.weights.back();
    }
    for (double& weight : window.weights) weight /= total;
  }
  return windows;
}

// One axis's resampling in fixed point, with as many bits after the point as 16-bit weights have room for.
class Axis {
 public:
  Axis(int from, int to, Filter filter) {
    const std::vector<Window<double>> exact = exact_windows(from, to, filter);
    double largest = 0;
    for (const Window<double>& window : exact) largest = std::max(largest, std::ranges::max(window.weights));
    while (fixed(largest) != static_cast<int16_t>(fixed(largest))) --fraction_bits_;
    for (const Window<double>& window : exact) {
      windows_.push_back({window.first});
      for (const double weight : window.weights) windows_.back().weights.push_back(static_cast<int16_t>(fixed(weight)));
    }
  }

  // in: [from, lanes]; out: [to, lanes]
  void resample(const uint8_t* in, size_t lanes, uint8_t* out) const {
    std::vector<int32_t> storage(lanes);
    const std::span sums(storage);
    const int bits = fraction_bits_;
    for (const Window<int16_t>& window : windows_) {
      std::ranges::fill(sums, 1 << (bits - 1));
      const uint8_t* samples = in + window.first * lanes;
      for (const int16_t weight : window.weights) {
        for (size_t lane = 0; lane < lanes; ++lane) sums[lane] += weight * samples[lane];
        samples += lanes;
      }
      for (const int32_t sum : sums) *out++ = static_cast<uint8_t>(std::clamp(sum >> bits, 0, 255));
    }
  }

 private:
  int64_t fixed(double weight) const { return std::llround(std::ldexp(weight, fraction_bits_)); }

  int fraction_bits_ = kMostFractionBits;
  std::vector<Window<int16_t>> windows_;
};

// in: [rows, columns] of pixels; out: [columns, rows]
void transpose(const uint8_t* in, size_t rows, size_t columns, uint8_t* out) {
  for (size_t row = 0; row < rows; ++row) {
    for (size_t column = 0; column < columns; ++column, in += kChannels) {
      uint8_t* pixel = out + (column * rows + row) * kChannels;
      for (int channel = 0; channel < kChannels; ++channel) pixel[channel] = in[channel];
    }
  }
}

Image with_height(const Image& image, int height, Filter filter) {
  Image out = black_image(image.width, height);
  Axis(image.height, height, filter).resample(image.row(0), image.row_bytes(), out.row(0));
  return out;
}

// A band of rows is turned on its side, so that the lanes of a vector share their weights.
Image with_width(const Image& image, int width, Filter filter) {
  constexpr int kBand = 32;
  const Axis axis(image.width, width, filter);
  Image out = black_image(width, image.height);
  Image before = black_image(kBand, image.width);
  Image after = black_image(kBand, width);
  for (int top = 0; top < image.height; top += kBand) {
    const size_t rows = std::min(kBand, image.height - top);
    transpose(image.row(top), rows, image.width, before.row(0));
    axis.resample(before.row(0), rows * kChannels, after.row(0));
    transpose(after.row(0), width, rows, out.row(top));
  }
  return out;
}

}  // namespace

Image resize(const Image& image, int width, int height, Filter filter) {
  require(std::min({image.width, image.height, width, height}) > 0, "an image of {} x {} cannot be resized to {} x {}",
          image.width, image.height, width, height);
  // Each pass rounds to bytes, so their order shows in the result.
  if (width == image.width) return height == image.height ? image : with_height(image, height, filter);
  Image wide = with_width(image, width, filter);
  if (height == image.height) return wide;
  return with_height(wide, height, filter);
}

Image crop(const Image& image, int left, int top, int width, int height) {
  require(std::min({left, top, width, height}) >= 0 && width <= image.width - left && height <= image.height - top,
          "an image of {} x {} has no {} x {} pixels at {}, {}", image.width, image.height, width, height, left, top);
  Image out = black_image(width, height);
  const size_t skipped = static_cast<size_t>(left) * kChannels;
  for (int y = 0; y < height; ++y) std::copy_n(image.row(top + y) + skipped, out.row_bytes(), out.row(y));
  return out;
}

}  // namespace sluice
