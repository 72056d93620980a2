#pragma once

// How much of a card's memory is really there to take, which its driver does not always say.

#include <cstdint>
#include <string>

#include "backend/backend.h"

namespace sluice {

// As a driver reports them, once this process has opened the card.
struct CardFacts {
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  bool is_integrated = false;  // its memory is the host's, as on a DGX Spark
  bool has_watchdog = false;   // the system ends a kernel that runs for seconds, to keep its display alive
  std::string pci_address;     // such as 0000:01:00.0
};

// Sets the device's bytes, and whether it leaves weights in the host's memory. `root` is prefixed to the paths under
// /proc, /sys and /dev.
void describe_memory(const CardFacts& facts, DeviceInfo& device, const std::string& root = "");

}  // namespace sluice
