#pragma once

#include <filesystem>
#include <string>

namespace sluice {

// An AMD or Intel GPU that the kernel knows, with its device file; or empty. Mesa has their Vulkan drivers.
std::string gpu_for_mesa(const std::filesystem::path& drm_folder = "/sys/class/drm");

}  // namespace sluice
