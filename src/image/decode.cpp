#include "image/decode.h"

#include <array>
#include <utility>

#include "base/error.h"
#include "image/formats.h"

namespace sluice {
namespace {

using namespace std::string_view_literals;

struct Signature {
  size_t offset = 0;
  std::string_view bytes;
  std::string_view format;
  StoredImage (*read)(std::string_view, ImageExtent) = nullptr;
};

// The bytes decide, since clients often state the wrong media type. Formats without a reader are here to be named.
constexpr std::array kSignatures = {
    Signature{0, "\xff\xd8\xff", "a JPEG", read_jpeg},
    Signature{0, "\x89PNG", "a PNG", read_png},
    Signature{8, "WEBP", "a WebP", read_webp},
    Signature{0, "GIF8", "a GIF"},
    Signature{0, "BM", "a BMP"},
    Signature{0, "II*\0"sv, "a TIFF"},
    Signature{0, "MM\0*"sv, "a TIFF"},
    Signature{4, "ftypavi", "an AVIF"},
    Signature{4, "ftyphe", "a HEIC"},
    Signature{4, "ftypmif1", "a HEIF"},
    Signature{0, "\xff\x0a", "a JPEG XL"},
    Signature{4, "JXL ", "a JPEG XL"},
    Signature{0, "%PDF", "a PDF"},
    Signature{0, "<svg", "an SVG"},
    Signature{0, "<?xml", "an SVG or other XML"},
};

StoredImage read_image(std::string_view file, std::string_view name, ImageExtent extent) {
  require(!file.empty(), "{} is empty", name);
  for (const Signature& signature : kSignatures) {
    if (file.size() < signature.offset || !file.substr(signature.offset).starts_with(signature.bytes)) continue;
    require(signature.read != nullptr, "{} is {} file; convert it to JPEG, PNG or WebP", name, signature.format);
    try {
      return signature.read(file, extent);
    } catch (const Error& error) {
      fail("{} {}", name, error.what());
    }
  }
  fail("{} is in an unknown format; images must be JPEG, PNG or WebP", name);
}

}  // namespace

Image image_of_size(int64_t width, int64_t height) {
  require(width <= kMaxImageSide && height <= kMaxImageSide && width * height <= kMaxImagePixels,
          "has {} x {} pixels, and the limits are {} in all and {} a side; scale it down", width, height,
          kMaxImagePixels, kMaxImageSide);
  return {static_cast<int>(width), static_cast<int>(height)};
}

void lay_over_white(Image& image) {
  uint8_t* out = image.rgb.data();
  const uint8_t* const end = out + image.rgb.size();
  for (const uint8_t* pixel = out; pixel != end; pixel += 4) {
    const unsigned alpha = pixel[3];
    for (int channel = 0; channel < Image::kChannels; ++channel) {
      *out++ = static_cast<uint8_t>((pixel[channel] * alpha + 255 * (255 - alpha) + 127) / 255);
    }
  }
  image.rgb.resize(image.row_bytes() * image.height);
}

Image decode_image(std::string_view file, std::string_view name) {
  StoredImage stored = read_image(file, name, ImageExtent::Whole);
  return upright(std::move(stored.image), stored.exif);
}

int64_t count_pixels(std::string_view file, std::string_view name) {
  const Image image = read_image(file, name, ImageExtent::Header).image;
  return int64_t{image.width} * image.height;
}

}  // namespace sluice
