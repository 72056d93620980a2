#include <webp/decode.h>
#include <webp/demux.h>

#include <memory>
#include <utility>

#include "base/error.h"
#include "image/formats.h"

namespace sluice {
namespace {

constexpr std::string_view kDamaged = "is a WebP that cannot be read: the file is damaged or cut short";

std::string exif_of(const WebPDemuxer* chunks) {
  WebPChunkIterator found;
  if (!WebPDemuxGetChunk(chunks, "EXIF", 1, &found)) return {};
  return {found.chunk.bytes, found.chunk.bytes + found.chunk.size};
}

}  // namespace

StoredImage read_webp(std::string_view file, ImageExtent extent) {
  const WebPData data{reinterpret_cast<const uint8_t*>(file.data()), file.size()};
  WebPBitstreamFeatures features;
  require(WebPGetFeatures(data.bytes, data.size, &features) == VP8_STATUS_OK, "{}", kDamaged);
  Image image = image_of_size(features.width, features.height);
  require(!features.has_animation, "is an animated WebP; send the frames that matter as images of their own");
  const std::unique_ptr<WebPDemuxer, void (*)(WebPDemuxer*)> chunks(WebPDemux(&data), WebPDemuxDelete);
  require(chunks != nullptr, "{}", kDamaged);
  if (extent == ImageExtent::Header) return {image};

  // The library's own buffer takes memory only as rows arrive.
  const auto decode = features.has_alpha ? WebPDecodeRGBA : WebPDecodeRGB;
  const std::unique_ptr<uint8_t, void (*)(void*)> pixels(decode(data.bytes, data.size, &image.width, &image.height),
                                                         WebPFree);
  require(pixels != nullptr, "{}", kDamaged);
  const size_t channels = features.has_alpha ? 4 : Image::kChannels;
  image.rgb.assign(pixels.get(), pixels.get() + channels * image.width * image.height);
  if (features.has_alpha) lay_over_white(image);
  return {std::move(image), exif_of(chunks.get())};
}

}  // namespace sluice
