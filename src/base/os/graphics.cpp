#include "base/os/graphics.h"

#include <glob.h>
#include <unistd.h>

#include <fstream>

#include "base/strings.h"

namespace sluice::os {

bool drives_a_display(const std::string& pci_address, const std::string& root) {
  const std::string pattern = root + "/sys/bus/pci/devices/" + to_lower_ascii(pci_address) + "/drm/card*/card*/status";
  glob_t connectors{};
  glob(pattern.c_str(), 0, nullptr, &connectors);
  bool is_connected = false;
  for (size_t index = 0; index < connectors.gl_pathc; ++index) {
    std::string status;
    std::ifstream(connectors.gl_pathv[index]) >> status;
    is_connected = is_connected || status == "connected";
  }
  globfree(&connectors);
  return is_connected;
}

bool is_under_wsl(const std::string& root) { return access((root + "/dev/dxg").c_str(), F_OK) == 0; }

}  // namespace sluice::os
