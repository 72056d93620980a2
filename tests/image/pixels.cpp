// Usage: image_pixels FILE [WIDTH HEIGHT FILTER], the last as a number. Writes the pixels as a PPM file.

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>

#include "base/error.h"
#include "base/mapped_file.h"
#include "image/decode.h"
#include "image/resize.h"

int main(int argc, char** argv) {
  using namespace sluice;
  try {
    const MappedFile file(argv[1]);
    Image image = decode_image({reinterpret_cast<const char*>(file.bytes().data()), file.bytes().size()});
    if (argc == 5) {
      image = resize(image, std::atoi(argv[2]), std::atoi(argv[3]), static_cast<Filter>(std::atoi(argv[4])));
    }
    fmt::print("P6 {} {} 255\n", image.width, image.height);
    return std::fwrite(image.rgb.data(), image.rgb.size(), 1, stdout) == 1 ? 0 : 2;
  } catch (const Error& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
  }
}
