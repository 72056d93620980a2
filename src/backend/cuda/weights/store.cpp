#include "backend/cuda/weights/store.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice::cuda {
namespace {

bool share_a_part(const Weight& a, const Weight& b) { return a.format == b.format && a.scale == b.scale; }

// `weights` has every expert's matrix, or a dense product's matrices, or else all the gates and then all the ups.
void add_sources(StoredPart& stored, std::span<const Weight> weights, int experts, bool interleaves, float f16_scale) {
  for (int first_row = 0; !weights.empty(); weights = weights.subspan(experts)) {
    stored.add_source(weights.first(experts), first_row, interleaves ? kTileRows : kRunRows, f16_scale);
    first_row += interleaves ? kRunRows : static_cast<int>(weights.front().rows);
  }
}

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
  float* place =
      residence_ != nullptr ? reinterpret_cast<float*>(offloaded_.pinned(weight.bytes())) : arena_.take<float>(count);
  if (uploader_) uploader_->copy(place, weight.data, weight.bytes());
  return place;
}

void WeightStore::add_part(Matrix& matrix, std::span<const Weight> weights, int experts, int64_t rows,
                           const RowSource& source, bool interleaves) {
  const Weight& like = weights.front();
  const Part* previous = matrix.part_count > 0 ? &matrix.parts[matrix.part_count - 1] : nullptr;
  Part& part = matrix.parts.at(matrix.part_count++);
  matrix.slabs = ceil_div(static_cast<int>(like.columns), kSlabColumns);
  part.format = tiled_format(like.format);
  part.geometry = tile_geometry(part.format);
  part.rows = static_cast<int>(rows);
  part.tile_count = ceil_div(part.rows, kTileRows);
  part.first_row = previous != nullptr ? previous->first_row + previous->rows : 0;
  if (uploader_ && part.format != like.format && like.format != Format::F8_E4M3) {  // F16 holds that one as it is
    float largest = 0;
    for (const Weight& weight : weights) largest = std::max(largest, uploader_->largest_magnitude(weight));
    part.scale = 1 / scale_for_f16(largest);
  }
  const int64_t padded_rows = int64_t{part.tile_count} * kTileRows;
  const bool in_place = residence_ != nullptr && residence_->in_place;
  std::vector<int> listed(experts);
  std::iota(listed.begin(), listed.end(), 0);
  std::byte* tiles = nullptr;
  if (residence_ == nullptr || in_place) {
    const int64_t bytes = experts * matrix.bytes(part, part.tile_count);
    tiles = part.tiles = in_place ? offloaded_.pinned(bytes) : arena_.take(bytes);
  } else {
    StoredPart stored{.rows = padded_rows, .row_bytes = like.row_bytes()};
    if (uploader_) add_sources(stored, weights, experts, interleaves, 1 / part.scale);
    tiles = offloaded_.add_part(matrix, *residence_, std::move(stored),
                                {.format = like.format,
                                 .row_bytes = like.row_bytes(),
                                 .columns = static_cast<int>(like.columns),
                                 .scale = 1 / part.scale,
                                 .tile_count = part.tile_count});
    listed = residence_->homes.on_device;
  }
  if (!uploader_) return;
  Part all = part;
  all.tiles = tiles;
  all.tile_count *= static_cast<int>(listed.size());
  uploader_->tile(all, in_place, like, [&](int64_t row) {
    return row % padded_rows < rows ? source(listed[row / padded_rows], row % padded_rows) : nullptr;
  });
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
  const bool single = weights.size() == 1 && (residence_ == nullptr || residence_->in_place);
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
  add_part(
      matrix, both, static_cast<int>(gates.size()), 2 * round_up(hidden, kSlabColumns),
      [&](int expert, int64_t row) {
        const int64_t own = row / kTileRows * 8 + row % 8;
        return own < hidden ? (row % kTileRows < 8 ? gates : ups)[expert].row(own) : nullptr;
      },
      /*interleaves=*/true);
  return matrix;
}

// The tiles of all experts pass through the device, a few at a time.
std::vector<float> WeightStore::offloaded_row_lengths(const Matrix& matrix, int experts,
                                                      const std::vector<float>& factors) {
  constexpr int64_t kBytesAtOnce = 64 << 20;
  const StoredPart& stored = offloaded_.matrices()[matrix.offloaded].parts.front().stored;
  const StoredMatrix& first = stored.sources.front().experts.front();
  Matrix some = matrix;
  Part& part = some.parts.front();
  const int64_t tiles = int64_t{experts} * part.tile_count;
  const int64_t most = std::clamp<int64_t>(kBytesAtOnce / some.bytes(part, 1), 1, tiles);
  const DeviceMemory memory = allocate_device(most * some.bytes(part, 1));
  part.tiles = memory.get();
  part.expert_tiles = nullptr;
  std::vector<float> lengths;
  for (int64_t tile = 0; tile < tiles; tile += most) {
    part.tile_count = static_cast<int>(std::min(most, tiles - tile));
    part.rows = part.tile_count * kTileRows;
    uploader_->tile(part, false, {.format = first.format, .columns = first.columns}, [&](int64_t row) {
      row += tile * kTileRows;
      const int64_t own = row % stored.rows / kTileRows * kRunRows + row % kRunRows;
      const std::byte* rows = stored.sources[row / kRunRows % 2].experts[row / stored.rows].data;
      return own < first.rows ? rows + own * stored.row_bytes : nullptr;
    });
    const std::vector<float> found = uploader_->row_lengths(some, 1, factors);
    lengths.insert(lengths.end(), found.begin(), found.end());
  }
  return lengths;
}

// Before its weights, a normalised row is no longer than sqrt(width). So by Cauchy-Schwarz no product exceeds that
// times the length of the weighted row, and neither SiLU nor GELU makes a gate larger.
float WeightStore::gated_bound(const Matrix& matrix, int experts, const std::vector<float>& norm) {
  if (!uploader_) return 0;
  const std::vector<float> lengths = matrix.offloaded < 0 ? uploader_->row_lengths(matrix, experts, norm)
                                                          : offloaded_row_lengths(matrix, experts, norm);
  float largest = 0;
  for (size_t row = 0; row < lengths.size(); ++row) {
    if (row % kTileRows < 8) largest = std::max(largest, lengths[row] * lengths[row + 8]);
  }
  return largest * static_cast<float>(norm.size());
}

}  // namespace sluice::cuda
