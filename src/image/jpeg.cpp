// jpeglib.h needs FILE, and jerror.h the settings in jpeglib.h.
// clang-format off
#include <cstdio>
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

#include <array>
#include <vector>

#include "base/error.h"
#include "image/formats.h"

namespace sluice {
namespace {

// Each scan of a progressive file visits every block, however few bytes it has. Encoders write about a dozen.
constexpr int kMaxScans = 100;

[[noreturn]] void refuse(j_common_ptr decoder) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  decoder->err->format_message(decoder, message.data());
  fail("is a JPEG that cannot be read: {}", message.data());
}

// After these warnings libjpeg would make up pixels. Others, such as for bytes between segments, lose nothing.
void refuse_lost_pixels(j_common_ptr common, int level) {
  if (level >= 0) return;
  const auto* decoder = reinterpret_cast<j_decompress_ptr>(common);
  const int code = common->err->msg_code;
  if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) refuse(common);
  // A file of one scan may lack no more than its last marker. If it lacks data, JWRN_HIT_MARKER follows.
  const bool one_scan = !decoder->progressive_mode && decoder->comps_in_scan == decoder->num_components;
  if (code == JWRN_JPEG_EOF && !one_scan) refuse(common);
  // Arithmetic coding has no such warning.
  if (decoder->arith_code && code != JWRN_EXTRANEOUS_DATA) refuse(common);
}

void limit_scans(j_common_ptr common) {
  require(reinterpret_cast<j_decompress_ptr>(common)->input_scan_number <= kMaxScans,
          "is a JPEG of more than {} scans; save it again", kMaxScans);
}

struct Decoder : jpeg_decompress_struct {
  Decoder() : jpeg_decompress_struct() {
    err = jpeg_std_error(&errors);
    errors.error_exit = refuse;
    errors.emit_message = refuse_lost_pixels;
    jpeg_create_decompress(this);
    monitor.progress_monitor = limit_scans;
    progress = &monitor;
  }
  ~Decoder() { jpeg_destroy_decompress(this); }
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  jpeg_error_mgr errors{};
  jpeg_progress_mgr monitor{};
};

std::string exif_of(const Decoder& decoder) {
  for (jpeg_saved_marker_ptr marker = decoder.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with("Exif")) return std::string(data);
  }
  return {};
}

// Files store each ink as Adobe does, with 255 for none.
void append_inks(const std::vector<uint8_t>& cmyk, std::vector<uint8_t>& rgb) {
  for (size_t pixel = 0; pixel < cmyk.size(); pixel += 4) {
    for (int ink = 0; ink < 3; ++ink)
      rgb.push_back(static_cast<uint8_t>((cmyk[pixel + ink] * cmyk[pixel + 3] + 127) / 255));
  }
}

}  // namespace

StoredImage read_jpeg(std::string_view file, ImageExtent extent) {
  Decoder decoder;
  jpeg_mem_src(&decoder, reinterpret_cast<const unsigned char*>(file.data()), file.size());
  jpeg_save_markers(&decoder, JPEG_APP0 + 1, 0xffff);
  jpeg_read_header(&decoder, TRUE);
  StoredImage stored{image_of_size(decoder.image_width, decoder.image_height), exif_of(decoder)};
  if (extent == ImageExtent::Header) return stored;

  Image& image = stored.image;
  const bool inks = decoder.out_color_space == JCS_CMYK;
  if (!inks) decoder.out_color_space = JCS_RGB;
  jpeg_start_decompress(&decoder);
  image.rgb.reserve(image.row_bytes() * image.height);  // takes memory only as rows arrive
  std::vector<uint8_t> row(static_cast<size_t>(image.width) * decoder.output_components);
  for (int y = 0; y < image.height; ++y) {
    JSAMPROW samples = row.data();
    jpeg_read_scanlines(&decoder, &samples, 1);
    if (inks) {
      append_inks(row, image.rgb);
    } else {
      image.rgb.insert(image.rgb.end(), row.begin(), row.end());
    }
  }
  return stored;
}

}  // namespace sluice
