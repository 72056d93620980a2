#include "backend/cuda/weights/streamer.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

constexpr std::string_view kStreaming = "streaming weights";
// Half a millisecond on the fastest bus, so the lanes together outlast most of a prompt's kernels.
constexpr int64_t kChunkBytes = 24 << 20;
// With this many tokens for each expert, few go without any.
constexpr int kTokensPerExpert = 3;

Stream make_urgent_stream() {
  int least = 0;
  int greatest = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &greatest), kStreaming);
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, greatest), kStreaming);
  return Stream(stream);
}

template <class T>
std::vector<T> read_back(cudaStream_t stream, const T* values, size_t count) {
  std::vector<T> copy(count);
  check(cudaMemcpyAsync(copy.data(), values, count * sizeof(T), cudaMemcpyDeviceToHost, stream), kStreaming);
  check(cudaStreamSynchronize(stream), kStreaming);
  return copy;
}

}  // namespace

Streamer::~Streamer() {
  for (const Lane& lane : lanes_) {
    if (lane.stream) cudaStreamSynchronize(lane.stream.get());
  }
}

void Streamer::reserve(const Plan& plan, const Gpu& gpu, Arena& workspace) {
  if (offloaded_.matrices().empty()) return;
  gpu_ = gpu;
  for (const Offloaded::MatrixHome& matrix : offloaded_.matrices()) {
    for (const Offloaded::PartHome& part : matrix.parts) {
      const int64_t all = part.stored.expert_bytes() * matrix.residence->missing();
      chunk_bytes_ = std::max({chunk_bytes_, std::min(kChunkBytes, all), kTileRows * part.stored.row_bytes});
    }
    if (const auto* experts = std::get_if<Experts>(&plan.ops[matrix.residence->op]))
      rows_that_stream_ =
          std::max(rows_that_stream_, kTokensPerExpert * experts->count() / (plan[experts->routes].width / 2));
  }
  for (Lane& lane : lanes_) lane.rows = workspace.take(chunk_bytes_);
  if (workspace.counting()) return;
  for (Lane& lane : lanes_) {
    lane.stream = make_urgent_stream();
    lane.copied = make_event();
    for (Event& event : lane.filled) event = make_event();
    if (!offloaded_.device_reads_host()) lane.gathered = allocate_pinned(chunk_bytes_);
  }
  for (Buffer& buffer : buffers_) buffer.free = make_event();
  reader_ = make_stream();
}

void Streamer::begin_step(cudaStream_t stream, OpRange ops, int rows) {
  const auto& matrices = offloaded_.matrices();
  const auto first = std::find_if(matrices.begin(), matrices.end(),
                                  [&](const auto& matrix) { return ops.contains(matrix.residence->op); });
  if (first == matrices.end()) return;
  for (Buffer& buffer : buffers_) {
    buffer.matrix = -1;
    check(cudaEventRecord(buffer.free.get(), stream), kStreaming);
  }
  const bool has_experts = std::any_of(first, matrices.end(), [&](const auto& matrix) {
    return ops.contains(matrix.residence->op) && matrix.residence->cache.experts > 0;
  });
  streamed_ = !has_experts || rows >= rows_that_stream_ ? std::optional(ops) : std::nullopt;
  // Generated steps that are still in flight may move experts.
  if (streamed_) check(cudaStreamWaitEvent(reader_.get(), buffers_.front().free.get()), kStreaming);
  for (int index = 0; index < Offloaded::kBuffers; ++index)
    start_ahead(static_cast<int>(first - matrices.begin()) + index);
}

void Streamer::bring_experts(const Queue& queue, const Matrix& first, const Assignments& routes) {
  PlaceArgs place = offloaded_.placing(first.offloaded, 2);
  if (!streamed_) place.routes = routes;
  place_experts(queue.fenced(), place);
  if (streamed_) return;
  if (offloaded_.device_reads_host()) {
    fetch(queue, offloaded_.fetching(first.offloaded, 2));
    for (const int matrix : {first.offloaded, first.offloaded + 1}) buffers_[matrix % buffers_.size()].matrix = matrix;
    return;
  }
  const Residence& residence = *offloaded_.matrices()[first.offloaded].residence;
  const Transfers transfers = read_back(queue.stream, offloaded_.transfers(), 1).front();
  std::vector<int> experts(transfers.count);
  for (int index = 0; index < transfers.count; ++index)
    experts[index] = residence.homes.in_host.at(transfers.list[index].home);
  for (const int matrix : {first.offloaded, first.offloaded + 1}) start(matrix, experts);
}

std::vector<int> Streamer::missing_experts(const Residence& residence) const {
  if (residence.missing() == std::ssize(residence.homes.in_host)) return residence.homes.in_host;
  const std::vector<int32_t> slots = read_back(reader_.get(), residence.cache.slots, residence.cache.experts);
  std::vector<int> missing;
  for (int expert = 0; expert < std::ssize(slots); ++expert) {
    if (slots[expert] < 0) missing.push_back(expert);
  }
  return missing;
}

void Streamer::start_ahead(int matrix) {
  if (!streamed_ || matrix >= std::ssize(offloaded_.matrices())) return;
  const Residence& residence = *offloaded_.matrices()[matrix].residence;
  if (residence.streams && streamed_->contains(residence.op)) start(matrix, missing_experts(residence));
}

void Streamer::start(int matrix, const std::vector<int>& experts) {
  const Offloaded::MatrixHome& home = offloaded_.matrices()[matrix];
  const size_t turn = matrix % buffers_.size();
  buffers_[turn].matrix = matrix;
  for (const Offloaded::PartHome& part : home.parts) {
    const int64_t tiles = part.fetch.tile_count * std::ssize(experts);
    const int64_t most = chunk_bytes_ / (kTileRows * part.stored.row_bytes);
    for (int64_t tile = 0; tile < tiles; tile += most) {
      Lane& lane = lanes_[next_lane_++ % lanes_.size()];
      RepackArgs chunk = part.fetch;
      chunk.rows = lane.rows;
      chunk.tiles = part.fetch.transit + tile * (part.tiled_bytes / part.fetch.tile_count);
      chunk.tile_count = static_cast<int>(std::min(most, tiles - tile));
      copy_chunk(lane, *home.residence, part.stored, experts, tile * kTileRows, int64_t{chunk.tile_count} * kTileRows);
      check(cudaStreamWaitEvent(lane.stream.get(), buffers_[turn].free.get()), kStreaming);
      repack({lane.stream.get(), gpu_}, chunk);
      check(cudaEventRecord(lane.filled[turn].get(), lane.stream.get()), kStreaming);
    }
  }
}

// Rows are counted through the listed experts.
void Streamer::copy_chunk(Lane& lane, const Residence& residence, const StoredPart& part,
                          const std::vector<int>& experts, int64_t first_row, int64_t rows) {
  const auto copy = [&](int64_t row, const std::byte* from, int64_t count) {
    check(cudaMemcpyAsync(lane.rows + row * part.row_bytes, from, count * part.row_bytes, cudaMemcpyHostToDevice,
                          lane.stream.get()),
          kStreaming);
  };
  if (part.copy == nullptr) {
    check(cudaEventSynchronize(lane.copied.get()), kStreaming);
    offloaded_.copiers().for_ranges(rows, kTileRows, [&](int64_t row, int64_t end, int /*thread*/) {
      for (int64_t count = 0; row < end; row += count) {
        const int64_t own = (first_row + row) % part.rows;
        count = std::min(end - row, part.rows - own);
        part.gather(experts[(first_row + row) / part.rows], own, count, lane.gathered.get() + row * part.row_bytes);
      }
    });
    copy(0, lane.gathered.get(), rows);
    return check(cudaEventRecord(lane.copied.get(), lane.stream.get()), kStreaming);
  }
  const std::vector<int>& in_host = residence.homes.in_host;
  const auto in_copy = [&](int64_t row) {
    const int64_t home =
        std::lower_bound(in_host.begin(), in_host.end(), experts[(first_row + row) / part.rows]) - in_host.begin();
    return home * part.rows + (first_row + row) % part.rows;
  };
  // Experts whose homes are neighbours go in one piece.
  for (int64_t row = 0, count = 0; row < rows; row += count) {
    const int64_t from = in_copy(row);
    count = part.rows - from % part.rows;
    while (row + count < rows && in_copy(row + count) == from + count) count += part.rows;
    copy(row, part.copy + from * part.row_bytes, std::min(count, rows - row));
  }
}

void Streamer::wait_for(cudaStream_t stream, int matrix) {
  const size_t turn = matrix % buffers_.size();
  if (buffers_[turn].matrix != matrix) start(matrix, missing_experts(*offloaded_.matrices()[matrix].residence));
  for (const Lane& lane : lanes_) check(cudaStreamWaitEvent(stream, lane.filled[turn].get()), kStreaming);
}

void Streamer::release(cudaStream_t stream, int matrix) {
  check(cudaEventRecord(buffers_[matrix % buffers_.size()].free.get(), stream), kStreaming);
  start_ahead(matrix + Offloaded::kBuffers);
}

}  // namespace sluice::cuda
