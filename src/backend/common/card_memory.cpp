#include "backend/common/card_memory.h"

#include <algorithm>

#include "base/machine.h"
#include "base/os/graphics.h"

namespace sluice {
namespace {

// The driver takes memory of its own for kernels and graphs, and loading needs a little.
constexpr int64_t kDriverReserve = 256 * kMiB;
// A context grows with the card. What is in use beyond this belongs to other processes.
constexpr int64_t kLargestContext = 640 * kMiB;
// With the margin that every card keeps, 1 GiB: a browser and a video, opened after the model.
constexpr int64_t kDesktopBytes = 768 * kMiB;
constexpr int kHostsShare = 16;  // of memory that is everyone's

}  // namespace

void describe_memory(const CardFacts& facts, DeviceInfo& device, const std::string& root) {
  device.total_bytes = facts.total_bytes;
  device.free_bytes = facts.free_bytes;
  device.driver_bytes = std::min(facts.total_bytes - facts.free_bytes, kLargestContext) + kDriverReserve;
  if (facts.has_watchdog || os::drives_a_display(facts.pci_address, root)) device.desktop_bytes = kDesktopBytes;
  if (facts.is_integrated) {
    // The driver counts the file cache as used, though the kernel gives it up when asked.
    device.free_bytes = std::min(usable_memory(root).free_bytes, facts.total_bytes);
    device.desktop_bytes = std::max(kDesktopBytes, facts.total_bytes / kHostsShare);
  }
  device.free_bytes = std::max<int64_t>(device.free_bytes - kDriverReserve, 0);
  device.offloads = !facts.is_integrated;  // there, weights in RAM would take the same memory
  device.reads_tables_in_host = device.offloads && !os::is_under_wsl(root);
}

}  // namespace sluice
