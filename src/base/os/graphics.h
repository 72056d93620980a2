#pragma once

// What the system knows of its graphics cards. `root` is prefixed to the paths under /sys and /dev.

#include <string>

namespace sluice::os {

// Whether a monitor is connected to the card at this PCI address.
bool drives_a_display(const std::string& pci_address, const std::string& root = "");

// Whether cards are reached through Windows, which may pin no more than 1 GiB of memory for them.
bool is_under_wsl(const std::string& root = "");

}  // namespace sluice::os
