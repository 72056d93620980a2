#pragma once

#include <map>
#include <tuple>
#include <utility>

#include "backend/vulkan/device/pipelines.h"
#include "backend/vulkan/weights/packing.h"
#include "backend/vulkan/weights/uploader.h"
#include "base/mapped_file.h"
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
  bool is_scattered = false;  // whether `weights` has each matrix's address, and not the matrices
  int64_t bytes_in_host = 0;  // of a part that is not scattered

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

// Which weights stay in the host's memory.
struct Residence {
  bool in_host = false;
  std::span<const int> missing;  // of the experts' matrices, in ascending order
  bool host_has_all = false;     // of those, so that they can take turns on the device
};

// In a scattered part's addresses, it marks those in the host's memory.
constexpr Address kInHost = 1;

// A scattered part. In either memory its matrices follow one another.
struct Shelf {
  Place addresses;
  Place device;
  Place host;
  int64_t matrix_bytes = 0;
};

// Lays weights out, and uploads them if it has an uploader.
class WeightStore {
 public:
  WeightStore(Arena& matrices, Arena& rest, Arena& offloaded, Uploader* uploader)
      : matrices_(matrices), rest_(rest), offloaded_(offloaded), uploader_(uploader) {}

  // Of the matrices that follow.
  void reside(const Residence& residence) { residence_ = residence; }
  const Residence& residence() const { return residence_; }
  // Those that were made since the last call.
  std::vector<Shelf> take_shelves() { return std::exchange(shelves_, {}); }
  // Takes each matrix of these files out of resident memory once it is uploaded.
  void release_pages_of(std::span<const MappedFile* const> files) { files_ = files; }

  // 0 for none.
  template <class T>
  Address put(const std::vector<T>& values) {
    return put(std::as_bytes(std::span(values)));
  }

  // Products in a row that have the same norm get the same address, by which they know that they can share an operand.
  Address put_norm(const std::vector<float>& weights);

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
  // Calls upload(place, first matrix, count) for each run of the part's matrices, and says where they are.
  using Upload = std::function<void(const Place& place, int64_t first, int64_t count)>;
  void place_matrices(Part& part, int64_t count, int64_t matrix_bytes, const Upload& upload);
  void release(const Source& source) const;
  // A number for each row of each of the part's `count` matrices.
  using RowNumber = std::function<float(const Source& source, int64_t matrix, int64_t row)>;
  Address put_by_row(const Part& part, int64_t count, int64_t first, const Locate& locate, const RowNumber& number);

  Arena& matrices_;
  Arena& rest_;
  Arena& offloaded_;
  Uploader* uploader_;
  Residence residence_;
  std::vector<Shelf> shelves_;
  std::span<const MappedFile* const> files_;
  std::vector<float> last_norm_;
  Address last_norm_address_ = 0;
  std::map<Format, Address> tables_;
  // A table that is also the output head is stored once.
  std::map<std::tuple<const std::byte*, Format, int64_t, int64_t, float>, Matrix> plain_;
};

}  // namespace sluice::vulkan
