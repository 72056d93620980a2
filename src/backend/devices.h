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
  std::string card;          // the same for one discrete card under each of its drivers; empty for any other device
};

// Every device this build can see, best first, with an entry for each kind of GPU that is unusable.
std::vector<DeviceListing> list_devices();

// The names of the usable discrete cards of one kind: cuda, vulkan, or with auto the best that has any.
std::vector<std::string> discrete_cards(std::string_view kind);

// Those of every back end, whether or not this build has it.
std::vector<BackendSetting> backend_settings();

// Turns off the features of a comma-separated list, as --disable and SLUICE_DISABLE spell them.
void disable_features(BackendOptions& options, std::string_view list);

// `name` is auto, cpu, cuda[:N] or vulkan[:N], or several of the last three between commas. An unusable one is an
// error. auto never picks a software device, nor an integrated GPU that is slower than the CPU, and warns when it
// passes over a GPU.
std::unique_ptr<Backend> open_backend(std::string_view name, const BackendOptions& options);

}  // namespace sluice
