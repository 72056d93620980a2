#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/common/expert_policy.h"

namespace sluice {

struct alignas(128) HostQuestion {
  uint32_t pending = 0;  // the device sets it last, and the CPU clears it once the results are written
  int32_t subject = 0;
  int32_t tokens = 0;
  float share = 0;      // of a dense matrix: what the device computes itself
  int32_t wanted = -1;  // an expert to put in `handed`
};

// In memory that the device and the CPU can both reach. There is one question at a time.
struct HostExchange {
  HostQuestion* question = nullptr;
  float* cpu_seconds = nullptr;  // for each subject, as in WorkCosts
  float* inputs = nullptr;       // a row a token, after any norm
  int32_t* experts = nullptr;    // of each route of each token; -1 if it is not the CPU's
  // A row a route. For a dense matrix, a row a token with the sums of all its parts' rows, before any scale.
  float* results = nullptr;
  std::byte* handed = nullptr;  // an expert's parts, for a device that cannot read them where they lie
};

}  // namespace sluice
