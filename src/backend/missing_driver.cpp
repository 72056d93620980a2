#include "backend/missing_driver.h"

#include <fstream>
#include <system_error>

namespace sluice {

std::string gpu_for_mesa(const std::filesystem::path& drm_folder) {
  std::error_code absent;
  for (const auto& node : std::filesystem::directory_iterator(drm_folder, absent)) {
    std::string vendor;
    if (node.path().filename().string().starts_with("renderD")) std::ifstream(node.path() / "device/vendor") >> vendor;
    if (vendor != "0x1002" && vendor != "0x8086") continue;
    return std::string(vendor == "0x1002" ? "the AMD" : "the Intel") + " GPU at /dev/dri/" +
           node.path().filename().string();
  }
  return "";
}

}  // namespace sluice
