#include "backend/cuda/weights/offloaded.h"

#include <algorithm>
#include <utility>

namespace sluice::cuda {
namespace {

constexpr std::string_view kStreaming = "streaming weights";

}  // namespace

Offloaded::Homes Offloaded::add_part(Matrix& matrix, const Residence& residence) {
  if (matrix.offloaded < 0) {
    matrix.offloaded = static_cast<int>(matrices_.size());
    matrices_.push_back({&residence});
    if (residence.streams) {
      matrices_.back().turn = static_cast<int>(streamed_.size());
      streamed_.push_back(matrix.offloaded);
    }
  }
  Part& part = matrix.parts.at(matrix.part_count - 1);
  const int64_t bytes = matrix.bytes(part, part.tile_count);
  const PartHome home{
      {device_.take(bytes * std::ssize(residence.on_device)), host_.take(bytes * std::ssize(residence.in_host))},
      bytes,
      device_.take<std::byte*>(int64_t{kTables} * residence.experts)};
  part.expert_tiles = home.tables;
  matrices_[matrix.offloaded].parts.push_back(home);
  if (device_.counting()) return home.homes;
  if (!copier_) copier_ = make_stream();
  write_tables(matrices_[matrix.offloaded]);
  return home.homes;
}

void Offloaded::reserve_staging(Arena& workspace) {
  for (size_t first = 0; first < std::min(buffers_.size(), streamed_.size()); ++first) {
    int64_t most = 0;
    for (size_t turn = first; turn < streamed_.size(); turn += buffers_.size()) {
      const MatrixHome& matrix = matrices_[streamed_[turn]];
      int64_t bytes = 0;
      for (const PartHome& part : matrix.parts) bytes += part.expert_bytes;
      most = std::max(most, bytes * (matrix.residence->experts - std::ssize(matrix.residence->on_device)));
    }
    buffers_[first].data = workspace.take(most);
    if (workspace.counting()) continue;
    buffers_[first].filled = make_event();
    buffers_[first].free = make_event();
  }
  if (workspace.counting()) return;
  for (const int index : streamed_) write_tables(matrices_[index]);
}

Matrix Offloaded::reading(Matrix matrix, Table table) const {
  const int64_t experts = matrices_.at(matrix.offloaded).residence->experts;
  for (int index = 0; index < matrix.part_count; ++index) matrix.parts[index].expert_tiles += table * experts;
  return matrix;
}

void Offloaded::write_tables(MatrixHome& matrix) {
  const Residence& residence = *matrix.residence;
  std::byte* staged = matrix.turn < 0 ? nullptr : buffers_[matrix.turn % buffers_.size()].data;
  matrix.copies.clear();
  for (const PartHome& part : matrix.parts) {
    std::vector<std::byte*> tables(static_cast<size_t>(kTables) * residence.experts);
    const auto entry = [&](Table table, int expert) -> std::byte*& {
      return tables[table * residence.experts + expert];
    };
    std::byte* tiles = part.homes.device;
    for (const int expert : residence.on_device) {
      for (const Table table : {kOverBus, kStaged, kResident}) entry(table, expert) = tiles;
      tiles += part.expert_bytes;
    }
    tiles = part.homes.host;
    for (const int expert : residence.in_host) {
      std::byte* own = std::exchange(tiles, tiles + part.expert_bytes);
      if (entry(kResident, expert) != nullptr) continue;
      entry(kOverBus, expert) = own;
      if (staged == nullptr) continue;
      entry(kStaged, expert) = staged;
      if (matrix.copies.empty() || matrix.copies.back().from + matrix.copies.back().bytes != own) {
        matrix.copies.push_back({staged, own, 0});
      }
      matrix.copies.back().bytes += part.expert_bytes;
      staged += part.expert_bytes;
    }
    check(cudaMemcpyAsync(part.tables, tables.data(), tables.size() * sizeof(std::byte*), cudaMemcpyHostToDevice,
                          copier_.get()),
          "placing weights");
    drain();
  }
}

void Offloaded::begin_streaming(int first_turn, int end_turn) {
  end_turn_ = end_turn;
  for (int turn = first_turn; turn < first_turn + std::ssize(buffers_); ++turn) start_copy(turn);
}

void Offloaded::start_copy(int turn) {
  if (turn >= end_turn_) return;
  const Buffer& buffer = buffers_[turn % buffers_.size()];
  check(cudaStreamWaitEvent(copier_.get(), buffer.free.get()), kStreaming);
  for (const Copy& copy : matrices_[streamed_[turn]].copies) {
    check(cudaMemcpyAsync(copy.to, copy.from, copy.bytes, cudaMemcpyHostToDevice, copier_.get()), kStreaming);
  }
  check(cudaEventRecord(buffer.filled.get(), copier_.get()), kStreaming);
}

void Offloaded::wait_for_copy(cudaStream_t stream, int turn) {
  check(cudaStreamWaitEvent(stream, buffers_[turn % buffers_.size()].filled.get()), kStreaming);
}

void Offloaded::release_buffer(cudaStream_t stream, int turn) {
  check(cudaEventRecord(buffers_[turn % buffers_.size()].free.get(), stream), kStreaming);
  start_copy(turn + static_cast<int>(buffers_.size()));
}

void Offloaded::exchange(Residence& residence, const std::vector<int>& leaving, const std::vector<int>& arriving) {
  const auto index_in = [](const std::vector<int>& list, int expert) {
    return std::ranges::find(list, expert) - list.begin();
  };
  for (size_t i = 0; i < leaving.size(); ++i)
    residence.on_device.at(index_in(residence.on_device, leaving[i])) = arriving[i];
  for (MatrixHome& matrix : matrices_) {
    if (matrix.residence != &residence) continue;
    for (const PartHome& part : matrix.parts) {
      for (const int expert : arriving) {
        check(cudaMemcpyAsync(part.homes.device + index_in(residence.on_device, expert) * part.expert_bytes,
                              part.homes.host + index_in(residence.in_host, expert) * part.expert_bytes,
                              part.expert_bytes, cudaMemcpyHostToDevice, copier_.get()),
              "moving an expert");
      }
    }
    write_tables(matrix);
  }
}

void Offloaded::drain() const {
  if (copier_) check(cudaStreamSynchronize(copier_.get()), kStreaming);
}

}  // namespace sluice::cuda
