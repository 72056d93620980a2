#pragma once

// The pipeline cache on disk, and its like. They only save time, so nothing here fails.

#include <string>

#include "backend/vulkan/device/api.h"

namespace sluice::vulkan {

// One for each name and key. Empty if the user has no cache folder.
std::string cache_file_path(std::string_view name, std::string_view key);
// The pipelines', for each device and driver.
std::string cache_file_path(const VkPhysicalDeviceProperties& device);

// Empty unless the file is exactly as it was written, since a driver may crash on anything else.
std::string read_cache_file(const std::string& path);
void write_cache_file(const std::string& path, const std::string& data);

}  // namespace sluice::vulkan
