#include "backend/vulkan/device/cache_file.h"

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include "base/os/file.h"
#include "base/os/process.h"

namespace sluice::vulkan {
namespace {

// Each model adds its shapes, so a file that has grown to this is dropped and begins again.
constexpr size_t kMostBytes = 128 << 20;

// FNV-1a, as 16 digits.
std::string checksum(std::string_view data) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : data) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return fmt::format("{:016x}", hash);
}

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

}  // namespace

std::string cache_file_path(std::string_view name, std::string_view key) {
  std::string folder = variable("XDG_CACHE_HOME");
  if (folder.empty() && !variable("HOME").empty()) folder = variable("HOME") + "/.cache";
  return folder.empty() ? "" : fmt::format("{}/sluice/vulkan-{}-{}.bin", folder, name, checksum(key));
}

std::string cache_file_path(const VkPhysicalDeviceProperties& device) {
  const std::string_view driver(reinterpret_cast<const char*>(device.pipelineCacheUUID), VK_UUID_SIZE);
  return cache_file_path(fmt::format("{:x}-{:x}", device.vendorID, device.deviceID), driver);
}

std::string read_cache_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const auto size = static_cast<size_t>(file.tellg());
  std::string stated = checksum("");
  if (!file || size < stated.size() || size > kMostBytes) return "";
  std::string data(size - stated.size(), 0);
  file.seekg(0).read(stated.data(), std::ssize(stated)).read(data.data(), std::ssize(data));
  return file && checksum(data) == stated ? data : "";
}

void write_cache_file(const std::string& path, const std::string& data) {
  if (path.empty() || !os::make_private_folders(std::filesystem::path(path).parent_path())) return;
  const std::string partial = fmt::format("{}.{}", path, os::thread_id());
  std::ofstream file(partial, std::ios::binary);
  file << checksum(data) << data;
  file.close();
  if (!file || std::rename(partial.c_str(), path.c_str()) != 0) std::remove(partial.c_str());
}

}  // namespace sluice::vulkan
