#include "backend/vulkan/weights/store.h"

#include <algorithm>

namespace sluice::vulkan {
namespace {

constexpr int64_t kMostTiles = 65535;  // in a part, so that one dispatch covers it

float bias_of(const Source& source, int64_t matrix, int64_t row) {
  return source.bias.empty() ? 0 : source.bias[matrix * source.matrices.front().rows + row];
}

float scale_of(const Source& source, int64_t matrix, int64_t /*row*/) { return source.matrices[matrix].scale; }

bool is_scaled(const Source& source) {
  return std::ranges::any_of(source.matrices, [](const Weight& weight) { return weight.scale != 1; });
}

}  // namespace

Kernel Part::kernel(const std::string& shader, int threads, bool fixes_group) const {
  constexpr int kAnyGroup = 1;
  return {weights.texture != nullptr ? shader + "_texture" : shader,
          {threads, static_cast<int>(packing.codes), packing.bits, packing.zero, static_cast<int>(packing.scales),
           packing.quads, packing.words, packing.further_bits,
           fixes_group || packing.group == 0 ? packing.group : kAnyGroup, packing.table_words}};
}

Address WeightStore::put(std::span<const std::byte> bytes) {
  if (bytes.empty()) return 0;
  const Place place = rest_.take(std::ssize(bytes));
  if (uploader_ != nullptr) uploader_->copy(place, bytes);
  return place.address;
}

Address WeightStore::put_norm(const std::vector<float>& weights) {
  if (weights != last_norm_) {
    last_norm_ = weights;
    last_norm_address_ = put(weights);
  }
  return last_norm_address_;
}

bool WeightStore::packed_alike(const Source& one, const Source& other) {
  return one.matrices.front().format == other.matrices.front().format;
}

Address WeightStore::put_by_row(const Part& part, int64_t count, int64_t first, const Locate& locate,
                                const RowNumber& number) {
  const int64_t padded_rows = round_up(part.rows, kTileRows);
  std::vector<float> numbers(count * padded_rows);
  for (int64_t row = 0; row < part.rows && uploader_ != nullptr; ++row) {
    const auto [source, own_row] = locate(first + row);
    for (int64_t index = 0; index < count; ++index)
      numbers[index * padded_rows + row] = number(*source, index, own_row);
  }
  return put(numbers);
}

void WeightStore::place_matrices(Part& part, int64_t count, int64_t matrix_bytes, const Upload& upload) {
  const auto& [in_host, missing, host_has_all] = residence_;
  if (missing.empty()) {
    part.weights = (in_host ? offloaded_ : matrices_).take(count * matrix_bytes);
    part.bytes_in_host = in_host ? count * matrix_bytes : 0;
    if (uploader_ != nullptr) upload(part.weights, 0, count);
    return;
  }
  const Shelf shelf{.addresses = rest_.take(8 * count),
                    .device = matrices_.take((count - std::ssize(missing)) * matrix_bytes),
                    .host = offloaded_.take((host_has_all ? count : std::ssize(missing)) * matrix_bytes),
                    .matrix_bytes = matrix_bytes};
  shelves_.push_back(shelf);
  part.weights = shelf.addresses;
  part.is_scattered = true;
  if (uploader_ == nullptr) return;
  if (host_has_all) upload(shelf.host, 0, count);
  const auto is_missing = [&](int64_t index) { return std::ranges::binary_search(residence_.missing, index); };
  std::vector<Address> addresses;
  for (int64_t first = 0, end = 0, on_device = 0; first < count; first = end) {
    const bool stays = is_missing(first);
    while (end < count && is_missing(end) == stays) ++end;
    const Place place = stays ? shelf.host + (host_has_all ? first : first - on_device) * matrix_bytes
                              : shelf.device + std::exchange(on_device, on_device + end - first) * matrix_bytes;
    if (!stays || !host_has_all) upload(place, first, end - first);
    for (int64_t index = 0; index < end - first; ++index)
      addresses.push_back((place + index * matrix_bytes).address | (stays ? kInHost : 0));
  }
  uploader_->copy(shelf.addresses, std::as_bytes(std::span(addresses)));
}

void WeightStore::release(const Source& source) const {
  for (const MappedFile* file : files_) {
    const std::span<const std::byte> all = file->bytes();
    for (const Weight& weight : source.matrices) {
      if (!std::less{}(weight.data, all.data()) && std::less{}(weight.data, all.data() + all.size()))
        file->release({weight.data, static_cast<size_t>(weight.bytes())});
    }
  }
}

void WeightStore::add_parts(Matrix& matrix, std::span<const Source> sources, const Locate& locate) {
  const Weight& like = sources.front().matrices.front();
  const int64_t count = std::ssize(sources.front().matrices);
  // An assessment reads no weights, so the room is that of the format's usual packing.
  const int64_t tile_room = packing_of(like.format).tile_bytes(like.columns);
  const auto is_grouped = [](const Source& source) { return std::ranges::all_of(source.matrices, has_groups_of_128); };
  const bool is_smaller =
      uploader_ != nullptr && residence_.missing.empty() && std::ranges::all_of(sources, is_grouped);
  const Packing packing = is_smaller ? packing_for_groups_of_128() : packing_of(like.format);
  if (!tables_.contains(like.format)) tables_[like.format] = put(table_of(like.format));
  matrix.columns = static_cast<int>(like.columns);
  int64_t rows = 0;
  for (const Source& source : sources) rows += source.matrices.front().rows;

  const int64_t most_rows = kTileRows * std::clamp<int64_t>(matrices_.largest() / (count * tile_room), 1, kMostTiles);
  for (int64_t first = 0; first < rows; first += most_rows) {
    Part part{.packing = packing,
              .table = tables_[like.format],
              .first_row = matrix.parts.empty() ? 0 : matrix.parts.back().first_row + matrix.parts.back().rows,
              .rows = static_cast<int>(std::min(most_rows, rows - first))};
    const int64_t tiles = ceil_div(part.rows, kTileRows);
    place_matrices(part, count, tiles * tile_room, [&](const Place& place, int64_t first_matrix, int64_t matrices) {
      uploader_->write(place, matrices * tiles, packing.tile_bytes(like.columns), [&](int64_t tile, std::byte* bytes) {
        std::array<const std::byte*, kTileRows> from{};
        const int64_t top = tile % tiles * kTileRows;
        for (int64_t lane = 0; lane < std::min<int64_t>(kTileRows, part.rows - top); ++lane) {
          const auto [source, row] = locate(first + top + lane);
          from[lane] = source->matrices[first_matrix + tile / tiles].row(row);
        }
        pack_tile(like.format, packing, from, like.columns, bytes);
      });
    });
    if (std::ranges::any_of(sources, [](const Source& source) { return !source.bias.empty(); }))
      part.bias = put_by_row(part, count, first, locate, bias_of);
    if (std::ranges::any_of(sources, is_scaled)) part.row_scales = put_by_row(part, count, first, locate, scale_of);
    matrix.parts.push_back(part);
  }
  if (uploader_ == nullptr) return;
  for (const Source& source : sources) release(source);
}

Matrix WeightStore::stacked(std::span<const Source> sources) {
  const Weight& first = sources.front().matrices.front();
  const std::tuple key{first.data, first.format, first.rows, first.columns, first.scale};
  const bool plain = sources.size() == 1 && sources.front().matrices.size() == 1 && sources.front().bias.empty();
  if (plain && plain_.contains(key)) return plain_.at(key);

  Matrix matrix;
  while (!sources.empty()) {
    const auto end = std::ranges::find_if(sources, [&](const Source& next) { return !packed_alike(sources[0], next); });
    add_parts(matrix, {sources.begin(), end}, [&](int64_t row) {
      const Source* source = sources.data();
      for (; row >= source->matrices.front().rows; ++source) row -= source->matrices.front().rows;
      return Origin{source, row};
    });
    sources = {end, sources.end()};
  }
  if (plain) plain_.emplace(key, matrix);
  return matrix;
}

Matrix WeightStore::interleaved(const Source& even, const Source& odd) {
  const std::array sources{even, odd};
  Matrix matrix;
  add_parts(matrix, sources, [&](int64_t row) { return Origin{&sources[row % 2], row / 2}; });
  return matrix;
}

}  // namespace sluice::vulkan
