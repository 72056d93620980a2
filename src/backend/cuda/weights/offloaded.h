#pragma once

// Matrices in the host's memory. Products keep the file's format there, in one copy that is pinned if it can be, and
// are tiled as they arrive: into a slot of their op's cache, or into one of two buffers for what is in transit.

#include <array>
#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "backend/common/stored_weights.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/offloading.h"
#include "base/thread_pool.h"

namespace sluice::cuda {

// Where one op's weights lie. A dense matrix is one expert.
struct Residence {
  int op = 0;
  // If so, they are pinned in the device's own layout, and kernels read them in place. That suits a table.
  bool in_place = false;
  bool streams = false;  // whether a GEMM uses its matrices, each once and in the order of their loading
  ExpertHomes homes{.in_host = {0}, .demand = {0}};
  ExpertCache cache;  // without experts for a dense matrix

  int missing() const { return static_cast<int>(homes.demand.size() - homes.on_device.size()); }
};

class Offloaded {
 public:
  struct PartHome {
    StoredPart stored;
    FetchArgs::Part fetch;  // without rows if the device cannot read them
    std::byte** table = nullptr;
    int64_t tiled_bytes = 0;  // of one expert
  };
  struct MatrixHome {
    const Residence* residence = nullptr;
    std::vector<PartHome> parts;
  };

  // Without `pins`, the weights stay in their file's pages.
  Offloaded(Arena& device, bool pins) : device_(device), pins_(pins) {}

  Residence& add_residence(Residence residence);
  // For weights that are read in place.
  std::byte* pinned(int64_t bytes);
  // Takes over the last of the matrix's parts, and returns its slots. When the arena counts, `stored` needs no sources.
  std::byte* add_part(Matrix& matrix, const Residence& residence, StoredPart stored, const RepackArgs& like);
  // After the last matrix.
  void reserve_transit(Arena& workspace);

  int64_t host_bytes() const { return host_bytes_; }
  bool device_reads_host() const { return pins_; }
  // By Matrix::offloaded. Neighbours have different buffers.
  const std::deque<MatrixHome>& matrices() const { return matrices_; }
  static constexpr int kBuffers = 2;
  ThreadPool& copiers() { return *copiers_; }

  // The matrix as products read it once it has arrived.
  Matrix arrived(Matrix matrix) const;
  // These cover the matrix and the others of its op that follow it, and say nothing yet of a step.
  FetchArgs fetching(int matrix, int matrices) const;
  PlaceArgs placing(int matrix, int matrices) const;
  Transfers* transfers() const { return transfers_; }

 private:
  struct Unpin {
    size_t bytes;
    void operator()(std::byte* data) const;
  };
  void copy_and_pin(PartHome& part, const std::vector<int>& experts);
  template <class T>
  T* upload(const std::vector<T>& values);

  Arena& device_;
  bool pins_;
  int64_t host_bytes_ = 0;
  std::deque<Residence> residences_;
  std::deque<MatrixHome> matrices_;
  std::vector<PinnedMemory> in_place_;
  std::vector<std::unique_ptr<std::byte, Unpin>> copies_;
  std::optional<ThreadPool> copiers_;
  Transfers* transfers_ = nullptr;
};

}  // namespace sluice::cuda
