#include <png.h>

#include <algorithm>
#include <new>
#include <utility>

#include "base/error.h"
#include "image/formats.h"

namespace sluice {
namespace {

[[noreturn]] void refuse(png_structp /*png*/, png_const_charp message) {
  fail("is a PNG that cannot be read: {}", message);
}

void ignore_warning(png_structp /*png*/, png_const_charp /*message*/) {}

void take_bytes(png_structp png, png_bytep out, size_t count) {
  auto& rest = *static_cast<std::string_view*>(png_get_io_ptr(png));
  if (count > rest.size()) refuse(png, "the file is cut short");
  std::copy_n(rest.data(), count, out);
  rest.remove_prefix(count);
}

struct Decoder {
  Decoder() = default;
  ~Decoder() { png_destroy_read_struct(&png, &info, nullptr); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, nullptr, refuse, ignore_warning);
  png_infop info = png_create_info_struct(png);
};

// Text and colour profiles may inflate to any size, and no model's processor uses them.
void skip_needless_chunks(png_structp png) {
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, reinterpret_cast<png_const_bytep>("eXIf"), 1);
}

}  // namespace

StoredImage read_png(std::string_view file, ImageExtent extent) {
  const Decoder decoder;
  const auto& [png, info] = decoder;
  if (info == nullptr) throw std::bad_alloc();
  png_set_read_fn(png, &file, take_bytes);
  png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX);  // sluice's own are lower, and their message says more
  skip_needless_chunks(png);
  png_read_info(png, info);
  Image image = image_of_size(png_get_image_width(png, info), png_get_image_height(png, info));
  if (extent == ImageExtent::Header) return {image};

  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);

  const size_t row_bytes = png_get_rowbytes(png, info);
  image.rgb.reserve(row_bytes * image.height);  // takes memory only as rows arrive
  for (int pass = 0; pass < passes; ++pass) {
    for (int y = 0; y < image.height; ++y) {
      if (pass == 0) image.rgb.resize(image.rgb.size() + row_bytes);
      png_read_row(png, image.rgb.data() + y * row_bytes, nullptr);
    }
  }
  png_read_end(png, info);
  if (png_get_channels(png, info) > Image::kChannels) lay_over_white(image);

  png_uint_32 exif_size = 0;
  png_bytep exif = nullptr;
  png_get_eXIf_1(png, info, &exif_size, &exif);
  return {std::move(image), std::string(exif, exif + exif_size)};
}

}  // namespace sluice
