// Usage: fuzz FILES. In a build without libFuzzer, runs the target once on each file.

#include <fmt/core.h>

#include <cstdint>
#include <span>

#include "base/mapped_file.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size);  // NOLINT(readability-identifier-naming)

int main(int argc, char** argv) {
  for (const char* path : std::span(argv + 1, argc - 1)) {
    fmt::print(stderr, "Running: {}\n", path);
    const sluice::MappedFile file(path);
    LLVMFuzzerTestOneInput(reinterpret_cast<const uint8_t*>(file.bytes().data()), file.bytes().size());
  }
}
