#pragma once

#include <map>
#include <tuple>

#include "backend/vulkan/device/pipelines.h"
#include "backend/vulkan/weights/packing.h"
#include "backend/vulkan/weights/uploader.h"
#include "checkpoint/weight.h"

namespace sluice::vulkan {

// Consecutive rows of one format in one piece of memory: of a matrix, or of each of several, one matrix after another.
struct Part {
  Packing packing;
  Place weights;
  Address table = 0;
  Address bias = 0;
  Address row_scales = 0;
  int first_row = 0;
  int rows = 0;

  // The form of a shader that reads these weights, with the constants of shaders/weights.glsl.
  Kernel kernel(const std::string& shader, int threads, bool fixes_group) const;
};

// A product's weights.
struct Matrix {
  std::vector<Part> parts;
  int columns = 0;
};

// A weight, or one for each head or expert, with a bias for all of them or none.
struct Source {
  std::span<const Weight> matrices;
  std::span<const float> bias;
};

// Lays weights out, and uploads them if it has an uploader.
class WeightStore {
 public:
  WeightStore(Arena& matrices, Arena& rest, Uploader* uploader)
      : matrices_(matrices), rest_(rest), uploader_(uploader) {}

  // 0 for none.
  template <class T>
  Address put(const std::vector<T>& values) {
    return put(std::as_bytes(std::span(values)));
  }

  // The sources' rows, one source after another.
  Matrix stacked(std::span<const Source> sources);
  // Rows from each in turn. They must have the same packing.
  Matrix interleaved(const Source& even, const Source& odd);
  static bool packed_alike(const Source& one, const Source& other);

 private:
  struct Origin {
    const Source* source;
    int64_t row;
  };
  using Locate = std::function<Origin(int64_t row)>;

  Address put(std::span<const std::byte> bytes);
  void add_parts(Matrix& matrix, std::span<const Source> sources, const Locate& locate);
  // A number for each row of each of the part's `count` matrices.
  using RowNumber = std::function<float(const Source& source, int64_t matrix, int64_t row)>;
  Address put_by_row(const Part& part, int64_t count, int64_t first, const Locate& locate, const RowNumber& number);

  Arena& matrices_;
  Arena& rest_;
  Uploader* uploader_;
  std::map<Format, Address> tables_;
  // A table that is also the output head is stored once.
  std::map<std::tuple<const std::byte*, Format, int64_t, int64_t, float>, Matrix> plain_;
};

}  // namespace sluice::vulkan
