#pragma once

// Weights that a GPU leaves in the host's memory. They keep their file's format, and lie either in the file's own pages
// or in one copy, which both the CPU and the bus read.

#include <cstdint>
#include <span>
#include <vector>

#include "backend/host_products.h"
#include "backend/offload.h"
#include "checkpoint/weight.h"

namespace sluice {

// Rows of one format for each expert, in the order in which the device takes them. A dense matrix is one expert.
struct StoredPart {
  // One of the model's matrices, whose row r is the part's row first_row + place_of_row(r, pitch).
  struct Source {
    std::vector<StoredMatrix> experts;  // in the file
    int first_row = 0;
    int pitch = kRunRows;
  };
  std::vector<Source> sources;
  int64_t rows = 0;  // those that no source has are zeros
  int64_t row_bytes = 0;
  const std::byte* copy = nullptr;  // [home][row]; null if the file is read

  void add_source(std::span<const Weight> experts, int first_row, int pitch, float f16_scale);
  int64_t expert_bytes() const { return rows * row_bytes; }
  bool has_padding() const;
  // From the file. `first` and `count` are multiples of every pitch.
  void gather(int expert, int64_t first, int64_t count, std::byte* to) const;
  // Where the CPU reads it.
  StoredMatrix matrix(int source, int expert, int home) const;
};

// Where an op's experts are at first. Those that are both on the device and in RAM can give way to others.
struct ExpertHomes {
  std::vector<int> on_device;  // by slot
  std::vector<int> in_host;    // by home, ascending
  std::vector<float> demand;   // of each, as expert_policy.h counts it

  // For each expert its index in the list, or -1.
  std::vector<int32_t> indices_in(const std::vector<int>& list) const;
};
ExpertHomes homes_of_experts(const Offload& offload, int op, int experts, int used);

// Whether RAM can spare a copy of that many bytes. If not, this says so.
bool has_room_for_copy(int64_t bytes);

}  // namespace sluice
