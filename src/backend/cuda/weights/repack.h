#pragma once

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/experts.h"
#include "backend/cuda/weights/matrix.h"

namespace sluice::cuda {

// Turns rows as the file stores them, already on the device, into tiles.
struct RepackArgs {
  const std::byte* rows = nullptr;  // kTileRows for each tile
  Format format = Format::F16;
  int64_t row_bytes = 0;
  int columns = 0;
  float scale = 1;  // for unquantized weights
  std::byte* tiles = nullptr;
  int tile_count = 0;
};
void repack(const Queue& queue, const RepackArgs& args);

// An expert that is to be brought to the device.
struct alignas(8) Transfer {
  int32_t home = 0;
  int32_t place = 0;  // a slot of the cache, or else the complement of a place in transit

  constexpr bool in_transit() const { return place < 0; }
};

struct Transfers {
  int32_t count;
  Transfer list[kMaxExperts];
};

// Times what crosses the bus for one op.
struct BusClock {
  unsigned long long start;  // in nanoseconds
  unsigned long long end;
  float amount;   // that crossed between the two, in experts or whole matrices; 0 if nothing did
  float seconds;  // that one takes, as far as is known
};

// The same for rows in the host's memory, which it reads over the bus, as earlier kernels have decided.
struct FetchArgs {
  // Its rows and tiles are those of the first home and the first slot, and the others follow.
  struct Part : RepackArgs {
    std::byte* transit = nullptr;
  };
  std::array<Part, Matrix::kMaxParts> parts;
  int part_count = 0;
  const Transfers* transfers = nullptr;  // null: the first home goes to the first slot
  const float* share = nullptr;          // if set, only tiles_in_share go
  BusClock* clock = nullptr;
};
void fetch(const Queue& queue, const FetchArgs& args);

// lengths[expert][row] = the Euclidean length of the row, with each column multiplied by its factor.
struct RowLengthArgs {
  Matrix matrix;  // of one part
  int experts = 1;
  const float* factors = nullptr;  // padded to whole slabs
  float* lengths = nullptr;
};
void measure_rows(const Queue& queue, const RowLengthArgs& args);

}  // namespace sluice::cuda
