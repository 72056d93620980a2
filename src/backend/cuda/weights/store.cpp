#include "backend/cuda/weights/store.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::cuda {
namespace {

bool share_a_part(const Weight& a, const Weight& b) { return a.format == b.format && a.scale == b.scale; }

}  // namespace

float scale_for_f16(float bound) {
  constexpr int kTopExponent = 15;
  constexpr int kMostShift = 48;  // products of two scales stay far inside F32
  if (!std::isnormal(bound)) return 1;
  return std::ldexp(1.0F, std::clamp(kTopExponent - 1 - std::ilogb(bound), -kMostShift, kMostShift));
}

WeightStore::WeightStore(Arena& arena, Offloaded& offloaded, const Gpu& gpu) : arena_(arena), offloaded_(offloaded) {
  if (!arena.counting()) uploader_.emplace(gpu);
}

const float* WeightStore::floats(std::span<const float> values) {
  if (values.empty()) return nullptr;
  auto* place = arena_.take<float>(std::ssize(values));
  if (uploader_) uploader_->copy(place, values.data(), values.size_bytes());
  return place;
}

const float* WeightStore::untiled(const Weight& weight) {
  const int64_t count = weight.rows * weight.columns;
  float* place = residence_ != nullptr ? offloaded_.host_floats(count) : arena_.take<float>(count);
  if (uploader_) uploader_->copy(place, weight.data, weight.bytes());
  return place;
}

void WeightStore::add_part(Matrix& matrix, std::span<const Weight> weights, int experts, int64_t rows,
                           const RowSource& source) {
  const Weight& like = weights.front();
  const Part* previous = matrix.part_count > 0 ? &matrix.parts[matrix.part_count - 1] : nullptr;
  Part& part = matrix.parts.at(matrix.part_count++);
  matrix.slabs = ceil_div(static_cast<int>(like.columns), kSlabColumns);
  part.format = tiled_format(like.format);
  part.geometry = tile_geometry(part.format);
  part.rows = static_cast<int>(rows);
  part.tile_count = ceil_div(part.rows, kTileRows);
  part.first_row = previous != nullptr ? previous->first_row + previous->rows : 0;
  if (residence_ == nullptr) part.tiles = arena_.take(experts * matrix.bytes(part, part.tile_count));
  const Offloaded::Homes homes =
      residence_ != nullptr ? offloaded_.add_part(matrix, *residence_) : Offloaded::Homes{part.tiles};
  if (!uploader_) return;
  if (part.format != like.format && like.format != Format::F8_E4M3) {  // F16 holds that one as it is
    float largest = 0;
    for (const Weight& weight : weights) largest = std::max(largest, uploader_->largest_magnitude(weight));
    part.scale = 1 / scale_for_f16(largest);
  }
  const int64_t padded_rows = int64_t{part.tile_count} * kTileRows;
  const auto upload = [&](const std::vector<int>& listed, std::byte* tiles, bool in_host) {
    Part all = part;
    all.tiles = tiles;
    all.tile_count *= static_cast<int>(listed.size());
    uploader_->tile(all, in_host, like, [&](int64_t row) {
      return row % padded_rows < rows ? source(listed[row / padded_rows], row % padded_rows) : nullptr;
    });
  };
  std::vector<int> every(experts);
  std::iota(every.begin(), every.end(), 0);
  upload(residence_ != nullptr ? residence_->on_device : every, homes.device, false);
  if (residence_ != nullptr) upload(residence_->in_host, homes.host, true);
}

int WeightStore::part_count(std::span<const Weight> weights) {
  int count = 1;
  for (size_t index = 1; index < weights.size(); ++index)
    count += share_a_part(weights[index], weights[index - 1]) ? 0 : 1;
  return count;
}

Matrix WeightStore::stacked(std::span<const Weight> weights) {
  const Weight& first = weights.front();
  const std::tuple key{first.data, first.format, first.rows, first.columns, first.scale};
  const bool single = weights.size() == 1 && (residence_ == nullptr || !residence_->streams);
  if (single && single_.contains(key)) return single_.at(key);
  Matrix matrix;
  add_stacked(matrix, weights);
  if (single) single_.emplace(key, matrix);
  return matrix;
}

Matrix WeightStore::stacked(std::span<const std::vector<Weight>> lists) {
  if (lists.size() == 1) return stacked(lists.front());
  Matrix matrix;
  for (const std::vector<Weight>& weights : lists) add_stacked(matrix, weights);
  return matrix;
}

void WeightStore::add_stacked(Matrix& matrix, std::span<const Weight> weights) {
  while (!weights.empty()) {
    int64_t rows = 0;
    size_t count = 0;
    while (count < weights.size() && share_a_part(weights[count], weights.front())) rows += weights[count++].rows;
    const std::span<const Weight> alike = weights.first(count);
    add_part(matrix, alike, 1, rows, [&](int /*expert*/, int64_t row) -> const std::byte* {
      for (const Weight& weight : alike) {
        if (row < weight.rows) return weight.row(row);
        row -= weight.rows;
      }
      return nullptr;
    });
    matrix.parts[matrix.part_count - 1].scale *= alike.front().scale;
    weights = weights.subspan(count);
  }
}

Matrix WeightStore::of_experts(std::initializer_list<std::span<const Weight>> lists) {
  Matrix matrix;
  for (const std::span<const Weight> experts : lists) {
    add_part(matrix, experts, static_cast<int>(experts.size()), experts.front().rows,
             [&](int expert, int64_t row) { return experts[expert].row(row); });
  }
  return matrix;
}

Matrix WeightStore::interleaved(std::span<const Weight> gates, std::span<const Weight> ups) {
  std::vector<Weight> both(gates.begin(), gates.end());
  both.insert(both.end(), ups.begin(), ups.end());
  const int64_t hidden = gates.front().rows;
  Matrix matrix;
  add_part(matrix, both, static_cast<int>(gates.size()), 2 * round_up(hidden, kSlabColumns),
           [&](int expert, int64_t row) {
             const int64_t own = row / kTileRows * 8 + row % 8;
             return own < hidden ? (row % kTileRows < 8 ? gates : ups)[expert].row(own) : nullptr;
           });
  return matrix;
}

// Before its weights, a normalised row is no longer than sqrt(width). So by Cauchy-Schwarz no product exceeds that
// times the length of the weighted row, and neither SiLU nor GELU makes a gate larger.
float WeightStore::gated_bound(const Matrix& matrix, int experts, const std::vector<float>& norm) {
  if (!uploader_) return 0;
  const std::vector<float> lengths = uploader_->row_lengths(matrix, experts, norm);
  float largest = 0;
  for (size_t row = 0; row < lengths.size(); ++row) {
    if (row % kTileRows < 8) largest = std::max(largest, lengths[row] * lengths[row + 8]);
  }
  return largest * static_cast<float>(norm.size());
}

}  // namespace sluice::cuda
