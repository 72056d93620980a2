#pragma once

// The device's side of weights in the host's memory: the cache of experts, and the questions for the CPU.

#include <cstdint>

#include "backend/common/host_exchange.h"
#include "backend/cuda/ops/experts.h"
#include "backend/cuda/ops/kv.h"
#include "backend/cuda/ops/linear.h"
#include "backend/cuda/weights/repack.h"

namespace sluice::cuda {

// What an op's cache keeps from step to step, with an entry for each expert.
struct ExpertCache {
  int experts = 0;
  int32_t* slots = nullptr;        // -1 if it is not on the device
  const int32_t* homes = nullptr;  // -1 if it is not in RAM, and so cannot leave the device
  float* demand = nullptr;
};

// Of generated tokens, in all caches.
struct ExpertTally {
  uint64_t visits;
  uint64_t hits;
  uint64_t by_cpu;
  uint64_t moves;
};

// How a subject's work is divided.
struct Split {
  HostExchange exchange;  // without a question, everything crosses the bus
  int subject = 0;
  BusClock* clock = nullptr;  // without one, only experts that move to the device cross
  // If not, the CPU computes even those. The list of transfers then has at most the one that it hands over.
  bool reads_host = true;
};

// Decides where each of a step's experts is computed. It lists those that cross the bus, points every part's table at
// their places and at the resident ones, and asks the CPU for the rest, whose entries become null.
struct PlaceArgs {
  struct Part {
    std::byte** table = nullptr;
    std::byte* slots = nullptr;
    std::byte* transit = nullptr;
    int64_t expert_bytes = 0;
  };
  ExpertCache cache;
  std::array<Part, Matrix::kMaxParts> parts;
  int part_count = 0;
  Assignments routes;  // without any, all experts are wanted, and the missing ones lie in transit in their order
  Sequences rows;      // if it has any, one a token, and empty for padding
  Transfers* transfers = nullptr;

  ExpertTally* tally = nullptr;  // null for a prompt, which leaves the cache as it is
  bool adapts = false;
  Split split;
};
void place_experts(const Queue& queue, const PlaceArgs& args);

// Decides the device's share of a dense matrix, and asks the CPU for the rest.
struct ShareArgs {
  Split split;
  int tokens = 0;
  float* share = nullptr;
};
void share_matrix(const Queue& queue, const ShareArgs& args);

// Gives both halves' sums to the product's epilogue. Each has a row a token, with 16 sums for each tile of each part.
struct JoinArgs {
  ProductArgs product;
  const float* share = nullptr;
  const float* of_device = nullptr;
  const float* of_cpu = nullptr;
};
void join_shares(const Queue& queue, const JoinArgs& args);

struct CountArgs {
  Assignments assignments;
  Sequences rows;
  uint32_t* counts = nullptr;  // of each expert
};
void count_assignments(const Queue& queue, const CountArgs& args);

}  // namespace sluice::cuda
