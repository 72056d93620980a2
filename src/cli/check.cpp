#include <algorithm>
#include <string>
#include <vector>

#include "backend/checkup/checkup.h"
#include "backend/devices.h"
#include "base/log.h"
#include "base/machine.h"
#include "cli/commands.h"
#include "cli/console.h"
#include "engine/memory_plan.h"

namespace sluice::cli {
namespace {

using checkup::Verdict;

// For the trials of all devices. A Vulkan driver may take a second to compile the shaders of one.
constexpr double kSeconds = 45;

struct CheckGroup {
  std::string name;
  int right = 0;
  int wrong = 0;
  double largest_error = 0;
};

void print_row(std::string_view label, std::string_view text) { print("  {:11}{}\n", label, text); }

// Those that were named, or else all that a model could run on by default.
std::vector<DeviceListing> devices_to_check(const std::string& names) {
  std::vector<DeviceListing> listed = list_devices();
  if (names == "auto") return listed;
  std::vector<DeviceListing> named;
  for (const std::string& name : split_list(names, ',')) named.push_back({.name = name});
  require(!named.empty(), "--device names no device");
  return named;
}

// Prints each fault as it is found, in case a later kernel hangs. Returns whether there was none.
bool run_trials(Backend& device, Backend& reference, double seconds) {
  const Clock::time_point begun = Clock::now();
  std::vector<CheckGroup> groups;
  std::vector<std::string> left_out;
  for (const checkup::Trial& trial : checkup::all_trials()) {
    const std::string name = fmt::format("{}, {}", trial.group, trial.name);
    if (seconds_between(begun, Clock::now()) > seconds) {
      left_out.push_back(name);
      continue;
    }
    log::debug("{}: {}", device.device().name, name);
    Verdict verdict;
    try {
      verdict = checkup::run_trial(trial, device, reference);
    } catch (const Error& failure) {
      fail("{}: {}", name, failure.what());
    }
    if (std::ranges::count(groups, trial.group, &CheckGroup::name) == 0) groups.push_back({trial.group});
    CheckGroup& group = *std::ranges::find(groups, trial.group, &CheckGroup::name);
    if (verdict.kind == Verdict::Kind::Right) {
      ++group.right;
      group.largest_error = std::max(group.largest_error, verdict.error);
      continue;
    }
    group.wrong += verdict.kind == Verdict::Kind::Wrong ? 1 : 0;
    print_row(verdict.kind == Verdict::Kind::Wrong ? "WRONG" : "refused", fmt::format("{}: {}", name, verdict.detail));
  }
  for (const CheckGroup& group : groups) {
    print_row(group.name, fmt::format("{} of {} right, within {:.2f}%", group.right, group.right + group.wrong,
                                      100 * group.largest_error));
  }
  if (!left_out.empty()) {
    print_row("not tried", fmt::format("{} more, from \"{}\" on, for want of time; --no-time-limit tries all",
                                       left_out.size(), left_out.front()));
  }
  return std::ranges::all_of(groups, [](const CheckGroup& group) { return group.wrong == 0; });
}

void print_speeds(Backend& device, bool is_slow) {
  print_row("reads", fmt::format("{:.1f} GB/s", device.measure_bandwidth() / 1e9));
  const checkup::Speeds speeds = checkup::time_products(device, is_slow);
  print_row("Q4_K", fmt::format("{:.1f} GB/s for one token, {:.2f} TFLOP/s for {}", speeds.generated_bytes / 1e9,
                                speeds.prompt_flops / 1e12, speeds.prompt_rows));
}

// A device that fails is part of the report, and the others are still checked.
bool check_device(Backend& device, Backend& reference, double seconds) try {
  const DeviceInfo& info = device.device();
  print("\n{:12} {}\n", info.name, info.description);
  print_row("identity", info.identity);
  print_row("memory", fmt::format("{} free of {}", format_bytes(info.free_bytes), format_bytes(info.total_bytes)));
  const bool is_right = run_trials(device, reference, seconds);
  const std::vector<DeviceListing> listed = list_devices();
  const auto own = std::ranges::find(listed, info.name, &DeviceListing::name);
  print_speeds(device, own == listed.end() || own->is_software || own->name == "cpu");
  return is_right;
} catch (const Error& failure) {
  print_row("FAILED", failure.what());
  return false;
}

}  // namespace

void execute(const CheckArguments& arguments) {
  const bool is_named = arguments.device != "auto";
  std::vector<DeviceListing> devices = devices_to_check(arguments.device);
  print("sluice {} on {}, {} processors, {} of RAM\n", SLUICE_VERSION, processor_name(), usable_processors(),
        format_bytes(usable_memory().total_bytes));
  if (!arguments.backend.disabled.empty())
    print("with --disable {}\n", join(arguments.backend.disabled, [](const std::string& name) { return name; }));
  const auto is_passed_over = [](const DeviceListing& device) { return !device.problem.empty() || device.is_software; };
  for (const DeviceListing& device : devices) {
    if (!is_passed_over(device)) continue;
    print("{:12} not checked: {}\n", device.name,
          device.problem.empty() ? fmt::format("{}; name it with --device", device.description) : device.problem);
  }
  std::erase_if(devices, is_passed_over);

  BackendOptions plain{.threads = arguments.backend.threads};
  disable_features(plain, "int-dot");
  const std::unique_ptr<Backend> reference = open_backend("cpu", plain);
  const Clock::time_point begun = Clock::now();
  std::vector<std::string> faulty;
  for (size_t index = 0; index < devices.size(); ++index) {
    const double left = arguments.has_time_limit ? kSeconds - seconds_between(begun, Clock::now()) : 1e9;
    std::unique_ptr<Backend> device;
    try {
      device = open_backend(devices[index].name, arguments.backend);
    } catch (const Error& failure) {
      if (is_named) throw;
      print("\n{:12} FAILED to open: {}\n", devices[index].name, failure.what());
    }
    if (!device || !check_device(*device, *reference, left / static_cast<double>(devices.size() - index)))
      faulty.push_back(devices[index].name);
  }
  require(faulty.empty(), "the check failed on {}; please send this report with a bug",
          join(faulty, [](const std::string& name) { return name; }));
  print("\nNo fault found, in {:.0f} s.\n", seconds_between(begun, Clock::now()));
}

}  // namespace sluice::cli
