#pragma once

// Brings offloaded matrices to the device for a prompt. A long one uses nearly every expert, so each matrix is copied
// while the one before it is in use. A short one gets only its own experts, once they are known.

#include <array>
#include <optional>
#include <vector>

#include "backend/cuda/weights/offloaded.h"
#include "plan/plan.h"

namespace sluice::cuda {

class Streamer {
 public:
  explicit Streamer(Offloaded& offloaded) : offloaded_(offloaded) {}
  // Copies may outlast a step that fails.
  ~Streamer();
  Streamer(const Streamer&) = delete;
  Streamer& operator=(const Streamer&) = delete;

  // After the last matrix.
  void reserve(const Plan& plan, const Gpu& gpu, Arena& workspace);

  void begin_step(cudaStream_t stream, OpRange ops, int rows);
  // Before an op's experts are used. `first` is the first of its two matrices.
  void bring_experts(const Queue& queue, const Matrix& first, const Assignments& routes);
  void use_staged(cudaStream_t stream, const Matrix& matrix, const auto& launch) {
    if (matrix.offloaded < 0) return launch(matrix);
    wait_for(stream, matrix.offloaded);
    launch(offloaded_.arrived(matrix));
    release(stream, matrix.offloaded);
  }

 private:
  // Copies a chunk of rows and repacks it. Several take turns, so that the bus works while one waits for the device.
  struct Lane {
    Stream stream;
    Event copied;
    std::array<Event, Offloaded::kBuffers> filled;
    std::byte* rows = nullptr;
    PinnedMemory gathered;  // for weights that lie in the file's pages
  };
  struct Buffer {
    int matrix = -1;  // that is in it, or on its way, for this step
    Event free;
  };

  std::vector<int> missing_experts(const Residence& residence) const;
  void start_ahead(int matrix);
  void start(int matrix, const std::vector<int>& experts);
  void copy_chunk(Lane& lane, const Residence& residence, const StoredPart& part, const std::vector<int>& experts,
                  int64_t first_row, int64_t rows);
  void wait_for(cudaStream_t stream, int matrix);
  void release(cudaStream_t stream, int matrix);

  Offloaded& offloaded_;
  Gpu gpu_;
  int rows_that_stream_ = 1;
  int64_t chunk_bytes_ = 0;
  std::array<Lane, 4> lanes_;
  size_t next_lane_ = 0;
  std::array<Buffer, Offloaded::kBuffers> buffers_;
  std::optional<OpRange> streamed_;  // the step's ops, if it copies ahead
  Stream reader_;
};

}  // namespace sluice::cuda
