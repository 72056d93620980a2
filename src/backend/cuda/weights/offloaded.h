#pragma once

// Matrices with tiles in the host's memory. That memory is pinned, so kernels can read it over the bus, which suits a
// few tokens. For many, each matrix is copied to the device while the one before it is in use.

#include <array>
#include <deque>
#include <vector>

#include "backend/cuda/arena.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/weights/matrix.h"

namespace sluice::cuda {

// Where the experts of one op lie, each list in the order of its memory. A dense matrix is one expert.
struct Residence {
  std::vector<int> on_device;
  std::vector<int> in_host;  // may also have those on the device, so that they can leave it
  int experts = 1;
  bool streams = false;  // whether a GEMM uses its matrices, each once and in the order of their loading
};

class Offloaded {
 public:
  // The places of one part's tiles.
  struct Homes {
    std::byte* device = nullptr;
    std::byte* host = nullptr;
  };

  Offloaded(Arena& device, Arena& host) : device_(device), host_(host) {}

  Residence& add_residence(Residence residence) { return residences_.emplace_back(std::move(residence)); }
  // For a table that is not tiled.
  float* host_floats(int64_t count) { return host_.take<float>(count); }
  // Finds room for the last of the matrix's parts.
  Homes add_part(Matrix& matrix, const Residence& residence);
  // After the last matrix.
  void reserve_staging(Arena& workspace);

  // The matrix without the experts that are not on the device.
  Matrix resident_only(const Matrix& matrix) const { return reading(matrix, kResident); }

  // A prompt step that streams calls begin_streaming with the turns of its pass, and then use_staged for each matrix.
  void begin_streaming(int first_turn, int end_turn);
  int turns() const { return static_cast<int>(streamed_.size()); }
  void use_staged(cudaStream_t stream, const Matrix& matrix, const auto& launch) {
    const int turn = matrix.offloaded < 0 ? -1 : matrices_[matrix.offloaded].turn;
    if (turn < 0) return launch(matrix);
    wait_for_copy(stream, turn);
    launch(reading(matrix, kStaged));
    release_buffer(stream, turn);
  }

  // Gives each arriving expert the place of the leaving one with the same index. No step may be in flight.
  void exchange(Residence& residence, const std::vector<int>& leaving, const std::vector<int>& arriving);

  // Waits for the copies, which may outlast a step that ends early.
  void drain() const;

 private:
  // A part has a table of its experts' addresses for each way to reach them.
  enum Table { kOverBus, kStaged, kResident, kTables };
  struct Copy {
    std::byte* to;
    const std::byte* from;
    int64_t bytes;
  };
  struct PartHome {
    Homes homes;
    int64_t expert_bytes;
    std::byte** tables;
  };
  struct MatrixHome {
    const Residence* residence;
    std::vector<PartHome> parts;
    int turn = -1;             // among those that stream
    std::vector<Copy> copies;  // that stage it
  };

  Matrix reading(Matrix matrix, Table table) const;
  void write_tables(MatrixHome& matrix);
  void start_copy(int turn);
  void wait_for_copy(cudaStream_t stream, int turn);
  void release_buffer(cudaStream_t stream, int turn);

  struct Buffer {
    std::byte* data = nullptr;
    Event filled;
    Event free;
  };

  Arena& device_;
  Arena& host_;
  std::deque<Residence> residences_;
  std::vector<MatrixHome> matrices_;
  int end_turn_ = 0;               // of the step that streams
  std::vector<int> streamed_;      // indexes matrices_
  std::array<Buffer, 2> buffers_;  // which the streamed matrices take in turn
  Stream copier_;
};

}  // namespace sluice::cuda
