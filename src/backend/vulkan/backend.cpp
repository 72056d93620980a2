#include "backend/vulkan/backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "backend/vulkan/device/recorder.h"
#include "backend/vulkan/device/shaders.h"
#include "backend/vulkan/program.h"
#include "backend/vulkan/self_check.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/log.h"

namespace sluice::vulkan {
namespace {

// For its context, pipelines and command buffers, which Vulkan does not report. NVIDIA's took 216 MiB.
constexpr int64_t kDriverBytes = 320 << 20;

double measure_reading(Gpu& gpu) {
  constexpr int kThreads = 256;
  constexpr int64_t kGroupBytes = 64 << 10;
  struct Arguments {
    Address memory;
    int each;
  };
  const Adapter& adapter = gpu.device.adapter();
  const int passes = adapter.is_discrete() ? 8 : 1;
  const int64_t most =
      std::min<int64_t>(adapter.capacity().free_bytes / 2, adapter.is_software() ? 64 << 20 : 512 << 20);
  const auto groups = static_cast<int>(std::max<int64_t>(most / kGroupBytes, 1));
  const Buffer memory(gpu.device, Storage::Device, groups * kGroupBytes);
  const Pipeline* read = gpu.pipelines.request({"read_memory", {kThreads}});
  gpu.pipelines.build(1);
  Stream stream(gpu.device);
  VkCommandBuffer commands = stream.begin();
  clear(commands, memory.start(), groups * kGroupBytes);
  stream.run_once(commands);

  Recorder recorder(stream, gpu.pipelines.layout(), INT64_MAX, [&](const Piece& ended) { commands = ended.commands; });
  for (int pass = 0; pass < passes; ++pass) {
    recorder.dispatch(read, Arguments{memory.start().address, kGroupBytes / 16}, {groups}, {});
    recorder.wait_for_all();
  }
  recorder.finish();
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int trial = 0; trial < 4; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    stream.wait(stream.submit(commands));
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return static_cast<double>(kGroupBytes) * groups * passes / best.count();
}

std::string uuid_of(const Adapter& adapter) {
  VkPhysicalDeviceIDProperties ids{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_ID_PROPERTIES};
  VkPhysicalDeviceProperties2 properties{.sType = VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, .pNext = &ids};
  vk().GetPhysicalDeviceProperties2(adapter.handle, &properties);
  return fmt::format("{:02x}", fmt::join(ids.deviceUUID, ""));
}

class VulkanBackend final : public Backend {
 public:
  VulkanBackend(int index, const Adapter& adapter, const BackendOptions& options, HostProductsMaker make_host_products)
      : gpu_(adapter), tuning_(checked_tuning(gpu_, options)) {
    gpu_.make_host_products = std::move(make_host_products);
    if (adapter.coopmat && options.enabled(Feature::Coopmat) && shader_code("matmul_coopmat").empty())
      log::warn(
          "this device has cooperative matrices, but this build's glslc was too old for them; prompts are slower");
    const HostMemory capacity = adapter.capacity();
    const int64_t driver_bytes = adapter.is_discrete() ? std::min(kDriverBytes, capacity.free_bytes) : 0;
    info_ = {
        .name = fmt::format("vulkan:{}", index),
        .description = adapter.description,
        .identity = fmt::format("{}, driver {}, compiler {:02x}", adapter.description, adapter.properties.driverVersion,
                                fmt::join(adapter.properties.pipelineCacheUUID, "")),
        .total_bytes = capacity.total_bytes,
        .free_bytes = capacity.free_bytes - driver_bytes,
        .driver_bytes = driver_bytes,
        // An integrated GPU already has the host's memory. A software device offloads so that it can be tested.
        .offloads = (adapter.is_discrete() || adapter.is_software()) && !tuning_.textures,
        .preferred_prompt_rows = adapter.is_discrete() ? 1024 : 512};
  }

  const DeviceInfo& device() const override { return info_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override {
    return assess_program(tuning_, plan, limits);
  }
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    return compile_program(gpu_, tuning_, plan, limits);
  }
  double measure_bandwidth() override { return measure_reading(gpu_); }

 private:
  Gpu gpu_;
  Tuning tuning_;
  DeviceInfo info_;
};

}  // namespace

std::vector<DeviceListing> list_devices() {
  std::vector<DeviceListing> devices;
  try {
    for (const Adapter& adapter : list_adapters()) {
      devices.push_back({.name = fmt::format("vulkan:{}", devices.size()),
                         .description = adapter.description,
                         .problem = adapter.problem,
                         .is_software = adapter.is_software(),
                         .card = adapter.is_discrete() && adapter.problem.empty() ? uuid_of(adapter) : ""});
    }
    require(!devices.empty(), "no Vulkan driver has a device");
  } catch (const Error& error) {
    return {{.name = "vulkan", .problem = error.what()}};
  }
  return devices;
}

std::unique_ptr<Backend> open(int index, const BackendOptions& options, HostProductsMaker make_host_products) {
  return std::make_unique<VulkanBackend>(index, list_adapters().at(index), options, std::move(make_host_products));
}

}  // namespace sluice::vulkan
