#include "backend/devices.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <set>
#include <system_error>

#include "backend/cpu/backend.h"
#include "backend/cpu/settings.h"
#include "backend/cuda/settings.h"
#include "backend/missing_driver.h"
#include "backend/split/backend.h"
#include "backend/vulkan/settings.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"

#ifdef SLUICE_CUDA
#include "backend/cuda/backend.h"
#endif
#ifdef SLUICE_VULKAN
#include "backend/vulkan/backend.h"
#include "backend/vulkan/race.h"
#endif

namespace sluice {
namespace {

#ifdef SLUICE_CUDA
constexpr bool kBuiltWithCuda = true;
std::vector<DeviceListing> list_cuda() { return cuda::list_devices(); }
std::unique_ptr<Backend> open_cuda(int index, const BackendOptions& options) {
  return cuda::open(index, options, cpu::products_maker(options));
}
#else
constexpr bool kBuiltWithCuda = false;
constexpr const char* kNotBuilt = "this build has no CUDA back end; install nvcc and build with -DSLUICE_CUDA=ON";
std::vector<DeviceListing> list_cuda() { return {{.name = "cuda", .problem = kNotBuilt}}; }
std::unique_ptr<Backend> open_cuda(int /*index*/, const BackendOptions& /*options*/) { fail("{}", kNotBuilt); }
#endif

#ifdef SLUICE_VULKAN
constexpr bool kBuiltWithVulkan = true;
std::vector<DeviceListing> list_vulkan() { return vulkan::list_devices(); }
std::unique_ptr<Backend> open_vulkan(int index, const BackendOptions& options) {
  return vulkan::open(index, options, cpu::products_maker(options));
}
bool outruns_the_cpu(Backend& gpu, const BackendOptions& options) { return vulkan::outruns(gpu, *cpu::open(options)); }
#else
constexpr bool kBuiltWithVulkan = false;
constexpr const char* kNoVulkan = "this build has no Vulkan back end; install glslc and build with -DSLUICE_VULKAN=ON";
std::vector<DeviceListing> list_vulkan() { return {{.name = "vulkan", .problem = kNoVulkan}}; }
std::unique_ptr<Backend> open_vulkan(int /*index*/, const BackendOptions& /*options*/) { fail("{}", kNoVulkan); }
bool outruns_the_cpu(Backend& /*gpu*/, const BackendOptions& /*options*/) { return false; }
#endif

// The driver's files are there even when CUDA_VISIBLE_DEVICES hides every card.
bool has_nvidia_driver() {
  std::error_code unreadable;
  return std::ranges::any_of(std::array{"/proc/driver/nvidia/version", "/dev/nvidiactl"},
                             [&](const char* path) { return std::filesystem::exists(path, unreadable); });
}

std::string_view kind_of(std::string_view name) { return name.substr(0, name.find(':')); }

// N of "kind:N", or -1.
int index_of(std::string_view name) {
  if (kind_of(name) == name) return -1;
  int index = -1;
  const auto [end, error] = std::from_chars(name.data() + kind_of(name).size() + 1, name.data() + name.size(), index);
  return error == std::errc{} && end == name.data() + name.size() ? index : -1;
}

bool usable(const DeviceListing& device) { return device.problem.empty(); }

std::unique_ptr<Backend> open_listed(const DeviceListing& device, const BackendOptions& options) {
  require(usable(device), "device {} is unusable: {}", device.name, device.problem);
  for (const BackendSetting& setting : backend_settings()) {
    const bool has_device =
        setting.needs_device.empty() || to_lower_ascii(setting.needs_device) == kind_of(device.name);
    require(has_device || options.value(setting) == BackendOptions{}.value(setting),
            "--{} needs a {} device, and this is {}", setting.name, setting.needs_device, device.name);
  }
  if (device.name == "cpu") return cpu::open(options);
  return (kind_of(device.name) == "cuda" ? open_cuda : open_vulkan)(index_of(device.name), options);
}

// For a GPU that Vulkan does not list at all.
void warn_of_idle_gpu(const std::vector<DeviceListing>& devices) {
  const auto is_listed = [](const DeviceListing& device) {
    return device.name.starts_with("vulkan:") && !device.is_software;
  };
  const std::string gpu = std::ranges::any_of(devices, is_listed) ? "" : gpu_for_mesa();
  if (gpu.empty()) return;
  if (!kBuiltWithVulkan) return log::warn("running on the CPU and not on {}: {}", gpu, list_vulkan().front().problem);
  log::warn(
      "running on the CPU, because no Vulkan driver opens {}; install mesa-vulkan-drivers, and see that you may use "
      "that file",
      gpu);
}

std::unique_ptr<Backend> open_best(const BackendOptions& options) {
  // Starting Vulkan's drivers takes time, which a machine that CUDA serves need not spend.
  std::vector<DeviceListing> devices = list_cuda();
  if (std::ranges::none_of(devices, usable)) devices = list_devices();
  const auto best =
      std::ranges::find_if(devices, [](const DeviceListing& device) { return usable(device) && !device.is_software; });
  for (auto passed = devices.begin(); passed != best && kind_of(best->name) != "cuda"; ++passed) {
    const bool is_there = kind_of(passed->name) == "cuda"
                              ? has_nvidia_driver() || (kBuiltWithCuda && best->name == "cpu")
                              : index_of(passed->name) >= 0 && !passed->is_software;
    if (!is_there) continue;
    log::warn("running on {}, because {} is unusable: {}", best->name == "cpu" ? "the CPU" : best->name, passed->name,
              passed->problem);
  }
  if (best->name == "cpu") warn_of_idle_gpu(devices);
  auto backend = open_listed(*best, options);
  const bool is_integrated = kind_of(best->name) == "vulkan" && best->card.empty();
  if (is_integrated && !options.is_on(vulkan::kTextureWeights) && !outruns_the_cpu(*backend, options)) {
    log::info("the CPU is faster than the integrated GPU, which --device {} would use", best->name);
    backend = cpu::open(options);
  }
  log::info("device: {} ({})", backend->device().name, backend->device().description);
  return backend;
}

std::unique_ptr<Backend> open_several(std::string_view list, const BackendOptions& options) {
  constexpr size_t kMaxCards = 16;
  const std::vector<std::string> names = split_list(list, ',');
  require(!names.empty() && names.size() <= kMaxCards && std::ranges::count(names, "auto") == 0,
          "a list of devices names from 1 to {} of them, as in cuda:0,cuda:1, and not '{}'", kMaxCards, list);
  if (names.size() == 1) return open_backend(names.front(), options);
  std::vector<std::unique_ptr<Backend>> cards;
  for (const std::string& name : names) cards.push_back(open_backend(name, options));
  return split::join(std::move(cards));
}

}  // namespace

std::vector<DeviceListing> list_devices() {
  std::vector<DeviceListing> devices = list_cuda();
  std::ranges::move(list_vulkan(), std::back_inserter(devices));
  devices.push_back(cpu::listing());
  return devices;
}

std::vector<std::string> discrete_cards(std::string_view kind) {
  std::vector<DeviceListing> devices = kind == "vulkan" ? list_vulkan() : list_cuda();
  if (kind == "auto" && std::ranges::none_of(devices, usable)) devices = list_vulkan();
  std::vector<std::string> names;
  std::set<std::string> seen{""};
  for (const DeviceListing& device : devices) {
    if (usable(device) && seen.insert(device.card).second) names.push_back(device.name);
  }
  return names;
}

std::vector<BackendSetting> backend_settings() {
  std::vector<BackendSetting> settings(cuda::kSettings.begin(), cuda::kSettings.end());
  settings.insert(settings.end(), vulkan::kSettings.begin(), vulkan::kSettings.end());
  return settings;
}

void disable_features(BackendOptions& options, std::string_view list) {
  std::set<std::string_view> known(cpu::kFeatureNames.begin(), cpu::kFeatureNames.end());
  known.insert(cuda::kFeatureNames.begin(), cuda::kFeatureNames.end());
  known.insert(vulkan::kFeatureNames.begin(), vulkan::kFeatureNames.end());
  std::string names;
  for (const std::string_view name : known) names.append(names.empty() ? "" : ", ").append(name);
  for (const std::string& item : split_list(list, ',')) {
    for (const std::string& name : split_list(item, ' ')) {
      require(known.contains(name), "cannot disable '{}'; the features are {}", name, names);
      options.disabled.insert(name);
    }
  }
}

std::unique_ptr<Backend> open_backend(std::string_view name, const BackendOptions& options) {
  if (name == "auto") return open_best(options);
  if (name.find(',') != std::string_view::npos) return open_several(name, options);
  if (name == "cpu") return open_listed(cpu::listing(), options);
  const std::string_view kind = kind_of(name);
  require((kind == "cuda" || kind == "vulkan") && (name == kind || index_of(name) >= 0),
          "unknown device '{}'; use auto, cpu, cuda[:N] or vulkan[:N]", name);

  const std::vector<DeviceListing> cards = kind == "cuda" ? list_cuda() : list_vulkan();
  const auto card =
      name == kind ? std::ranges::find_if(cards, usable) : std::ranges::find(cards, name, &DeviceListing::name);
  if (card != cards.end()) return open_listed(*card, options);
  // An entry without an index says why no card can be seen at all.
  require(name == kind || cards.front().name == kind, "there is no device {}; `sluice devices` lists them", name);
  return open_listed(cards.front(), options);
}

}  // namespace sluice
