#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "backend/backend.h"

namespace sluice {

struct DeviceListing {
  std::string name;
  std::string description;
  std::string problem;       // why it is unusable, or empty
  bool is_software = false;  // it imitates a GPU on the CPU, more slowly than the CPU back end runs
};

// Every device this build can see, best first, with an entry for each kind of GPU that is unusable.
std::vector<DeviceListing> list_devices();

// Those of every back end, whether or not this build has it.
std::vector<BackendSetting> backend_settings();

// Turns off the features of a comma-separated list, as --disable and SLUICE_DISABLE spell them.
void disable_features(BackendOptions& options, std::string_view list);

// `name` is auto, cpu, cuda[:N] or vulkan[:N]. An unusable one is an error. auto never picks a software device, and
// warns when it passes over a GPU.
std::unique_ptr<Backend> open_backend(std::string_view name, const BackendOptions& options);

}  // namespace sluice
