#pragma once

#include <map>
#include <optional>
#include <span>
#include <tuple>
#include <vector>

#include "backend/cuda/arena.h"
#include "backend/cuda/weights/offloaded.h"
#include "backend/cuda/weights/uploader.h"

namespace sluice::cuda {

// The power of two that brings magnitudes of up to `bound` just inside the range of F16.
float scale_for_f16(float bound);

// Gives weights their place in an arena, and loads them there unless the arena only counts.
class WeightStore {
 public:
  WeightStore(Arena& arena, Offloaded& offloaded, const Gpu& gpu);

  // Where the matrices that follow go. Null: all on the device.
  void place_in(Residence* residence) { residence_ = residence; }
  Residence* residence() const { return residence_; }

  // Null for none.
  const float* floats(std::span<const float> values);
  // An F32 matrix as it is.
  const float* untiled(const Weight& weight);

  // The weights' rows one after another. Neighbours of one format and scale make one part.
  Matrix stacked(std::span<const Weight> weights);
  static int part_count(std::span<const Weight> weights);
  // Several such lists, which share no part.
  Matrix stacked(std::span<const std::vector<Weight>> lists);
  // Each list has a weight for every expert, and makes a part. The matrix describes the first expert, and each part's
  // tiles go on with the others. This and the next leave the weights' own scales to the caller.
  Matrix of_experts(std::initializer_list<std::span<const Weight>> lists);
  // One part, with eight gate rows and then their up rows in each tile, padded so that the result fills whole slabs.
  Matrix interleaved(std::span<const Weight> gates, std::span<const Weight> ups);

  // No input can take an interleaved matrix's gated(gate, up) beyond this, if it comes from an RMS norm with these
  // weights.
  float gated_bound(const Matrix& matrix, int experts, const std::vector<float>& norm);

 private:
  // The bytes of one of an expert's rows, or null for padding.
  using RowSource = std::function<const std::byte*(int expert, int64_t row)>;

  void add_part(Matrix& matrix, std::span<const Weight> weights, int experts, int64_t rows, const RowSource& source,
                bool interleaves = false);
  std::vector<float> offloaded_row_lengths(const Matrix& matrix, int experts, const std::vector<float>& factors);
  void add_stacked(Matrix& matrix, std::span<const Weight> weights);

  Arena& arena_;
  Offloaded& offloaded_;
  Residence* residence_ = nullptr;
  std::optional<Uploader> uploader_;
  // Matrices of a single weight, so that a tied output head shares the embeddings.
  std::map<std::tuple<const std::byte*, Format, int64_t, int64_t, float>, Matrix> single_;
};

}  // namespace sluice::cuda
