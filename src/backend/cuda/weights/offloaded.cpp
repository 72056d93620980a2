#include "backend/cuda/weights/offloaded.h"

#include <algorithm>
#include <utility>

#include "base/log.h"
#include "base/machine.h"
#include "base/os/memory.h"

namespace sluice::cuda {

void Offloaded::Unpin::operator()(std::byte* data) const {
  if (cudaHostUnregister(data) != cudaSuccess) cudaGetLastError();
  os::free_memory(data, bytes);
}

template <class T>
T* Offloaded::upload(const std::vector<T>& values) {
  T* place = device_.take<T>(std::ssize(values));
  if (device_.counting()) return place;
  check(cudaMemcpy(place, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice), "placing experts");
  check(cudaStreamSynchronize(nullptr), "placing experts");
  return place;
}

Residence& Offloaded::add_residence(Residence residence) {
  const ExpertHomes& homes = residence.homes;
  if (residence.cache.experts > 0) {
    residence.cache.slots = upload(homes.indices_in(homes.on_device));
    residence.cache.homes = upload(homes.indices_in(homes.in_host));
    residence.cache.demand = upload(homes.demand);
  }
  return residences_.emplace_back(std::move(residence));
}

std::byte* Offloaded::pinned(int64_t bytes) {
  host_bytes_ += bytes;
  return device_.counting() ? nullptr : in_place_.emplace_back(allocate_pinned(bytes)).get();
}

std::byte* Offloaded::add_part(Matrix& matrix, const Residence& residence, StoredPart stored, const RepackArgs& like) {
  if (matrix.offloaded < 0) {
    matrix.offloaded = static_cast<int>(matrices_.size());
    matrices_.push_back({&residence});
  }
  Part& part = matrix.parts.at(matrix.part_count - 1);
  PartHome& home = matrices_[matrix.offloaded].parts.emplace_back(PartHome{std::move(stored), {like}});
  home.tiled_bytes = matrix.bytes(part, part.tile_count);
  if (residence.cache.experts > 0) {
    home.fetch.tiles = device_.take(home.tiled_bytes * std::ssize(residence.homes.on_device));
    part.expert_tiles = home.table = device_.take<std::byte*>(residence.cache.experts);
  }
  host_bytes_ += home.stored.expert_bytes() * std::ssize(residence.homes.in_host);
  if (device_.counting()) return nullptr;
  if (!copiers_) copiers_.emplace(usable_processors());
  if (pins_) copy_and_pin(home, residence.homes.in_host);
  return home.fetch.tiles;
}

// The pages are written before they are pinned, since many threads fault them in faster than the driver does.
void Offloaded::copy_and_pin(PartHome& part, const std::vector<int>& experts) {
  const StoredPart& stored = part.stored;
  const size_t bytes = stored.expert_bytes() * experts.size();
  std::byte* copy = copies_.emplace_back(os::reserve_memory(bytes, /*huge_pages=*/true), Unpin{bytes}).get();
  copiers_->for_ranges(stored.rows * std::ssize(experts), kTileRows, [&](int64_t row, int64_t end, int /*thread*/) {
    for (int64_t count = 0; row < end; row += count) {
      count = std::min(end - row, stored.rows - row % stored.rows);
      stored.gather(experts[row / stored.rows], row % stored.rows, count, copy + row * stored.row_bytes);
    }
  });
  void* on_device = nullptr;
  cudaError_t status = cudaHostRegister(copy, bytes, cudaHostRegisterMapped);
  if (status == cudaSuccess) status = cudaHostGetDevicePointer(&on_device, copy, 0);
  if (status == cudaSuccess) {
    part.stored.copy = copy;
    part.fetch.rows = static_cast<const std::byte*>(on_device);
    return;
  }
  cudaGetLastError();
  log::warn("cannot pin {} MiB of RAM ({}), so weights there are read from the model's file through the page cache",
            host_bytes_ >> 20, cudaGetErrorString(status));
  pins_ = false;
  copies_.clear();
  for (MatrixHome& matrix : matrices_) {
    for (PartHome& each : matrix.parts) each.stored.copy = each.fetch.rows = nullptr;
  }
}

void Offloaded::reserve_transit(Arena& workspace) {
  if (matrices_.empty()) return;
  transfers_ = workspace.take<Transfers>(1);
  const auto lay_out = [](MatrixHome& matrix, Arena arena) {
    for (PartHome& part : matrix.parts) {
      part.fetch.transit = arena.take(part.tiled_bytes * matrix.residence->missing());
      if (part.table == nullptr) part.fetch.tiles = part.fetch.transit;
    }
    return arena.used();
  };
  for (size_t first = 0; first < kBuffers; ++first) {
    int64_t most = 0;
    for (size_t index = first; index < matrices_.size(); index += kBuffers)
      most = std::max(most, lay_out(matrices_[index], {}));
    std::byte* buffer = workspace.take(most);
    for (size_t index = first; index < matrices_.size(); index += kBuffers) lay_out(matrices_[index], Arena(buffer));
  }
}

Matrix Offloaded::arrived(Matrix matrix) const {
  for (int index = 0; index < matrix.part_count; ++index)
    matrix.parts[index].tiles = matrices_.at(matrix.offloaded).parts[index].fetch.tiles;
  return matrix;
}

FetchArgs Offloaded::fetching(int matrix, int matrices) const {
  FetchArgs args{.transfers = matrices_.at(matrix).residence->cache.experts > 0 ? transfers_ : nullptr};
  for (int index = matrix; index < matrix + matrices; ++index) {
    for (const PartHome& part : matrices_.at(index).parts) args.parts.at(args.part_count++) = part.fetch;
  }
  return args;
}

PlaceArgs Offloaded::placing(int matrix, int matrices) const {
  PlaceArgs args{.cache = matrices_.at(matrix).residence->cache, .transfers = transfers_};
  for (int index = matrix; index < matrix + matrices; ++index) {
    for (const PartHome& part : matrices_.at(index).parts)
      args.parts.at(args.part_count++) = {part.table, part.fetch.tiles, part.fetch.transit, part.tiled_bytes};
  }
  return args;
}

}  // namespace sluice::cuda
