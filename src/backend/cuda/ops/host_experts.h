#pragma once

// The device's side of experts that are not on it.

#include <cstdint>

#include "backend/cuda/ops/experts.h"
#include "backend/cuda/ops/kv.h"

namespace sluice::cuda {

// In pinned memory. The device asks one question at a time, and numbers them from 1.
struct ExpertExchange {
  struct Flags {
    alignas(128) uint32_t asked;
    int32_t op;
    int32_t tokens;
    uint32_t gave_up;
    alignas(128) uint32_t answered;
  };
  static constexpr int kPatienceSeconds = 30;

  Flags* flags = nullptr;
  float* inputs = nullptr;        // a row a token
  int32_t* experts = nullptr;     // of each assignment; -1 if it is not the CPU's
  float* results = nullptr;       // a row an assignment
  uint32_t* questions = nullptr;  // in device memory: how many there have been
};

struct HostExpertArgs {
  ExpertExchange exchange;
  int op = 0;
  Assignments assignments;
  Sequences rows;                        // one a token, and empty for padding
  std::byte* const* resident = nullptr;  // null for each expert that is the CPU's
  const float* in = nullptr;
  int in_width = 0;
  float* out = nullptr;  // a row a line
  int out_width = 0;
};
void ask_cpu(const Queue& queue, const HostExpertArgs& args);
void wait_for_cpu(const Queue& queue, const HostExpertArgs& args);

struct CountArgs {
  Assignments assignments;
  Sequences rows;
  uint32_t* counts = nullptr;  // of each expert
};
void count_assignments(const Queue& queue, const CountArgs& args);

}  // namespace sluice::cuda
