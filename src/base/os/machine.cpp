#include "base/machine.h"

#include <sched.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include "base/arithmetic.h"

namespace sluice {
namespace {

// What follows `key` and its separators, on the first line of the file that starts with it.
std::string field(const std::string& path, std::string_view key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) return line.substr(std::min(line.find_first_not_of(" \t:", key.size()), line.size()));
  }
  return "";
}

// Control groups spell "no limit" as "max" or -1.
std::optional<int64_t> number(std::string_view text) {
  int64_t value = -1;
  std::from_chars(text.data(), text.data() + text.size(), value);
  return value >= 0 ? std::optional(value) : std::nullopt;
}

// The folders of this process's control group and of its ancestors, whose limits all apply, in either version.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {  // id:controllers:path
    const size_t first = line.find(':');
    const size_t second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = "," + line.substr(first + 1, second - first - 1) + ",";
    const bool unified = controllers == ",,";
    if (!unified && controllers.find("," + controller + ",") == std::string::npos) continue;
    const std::string mount = root + "/sys/fs/cgroup" + (unified ? "" : "/" + controller);
    const std::string path = line.substr(second + 1) + "/";
    for (size_t at = 0; at < path.size(); ++at) {
      if (path[at] == '/') folders.push_back(mount + path.substr(0, at + 1));
    }
  }
  return folders;
}

// The numbers of those in the affinity mask.
std::vector<int> allowed_processors() {
  cpu_set_t mask;
  const bool has_mask = sched_getaffinity(0, sizeof mask, &mask) == 0;
  std::vector<int> allowed;
  for (int processor = 0; processor < (has_mask ? CPU_SETSIZE : get_nprocs()); ++processor) {
    if (!has_mask || CPU_ISSET(processor, &mask)) allowed.push_back(processor);
  }
  return allowed;
}

}  // namespace

int usable_processors(const std::string& root) {
  int64_t count = std::ssize(allowed_processors());
  for (const std::string& group : control_groups(root, "cpu")) {
    std::string limit = field(group + "cpu.max");  // quota period
    if (limit.empty()) limit = field(group + "cpu.cfs_quota_us") + " " + field(group + "cpu.cfs_period_us");
    const std::optional<int64_t> quota = number(limit);
    const int64_t period = number(limit.substr(limit.find(' ') + 1)).value_or(0);
    if (quota && period > 0) count = std::min(count, ceil_div(*quota, period));
  }
  return static_cast<int>(std::max<int64_t>(count, 1));
}

int usable_cores(const std::string& root) {
  std::set<std::string> cores;  // each as the list of its processors
  for (const int processor : allowed_processors()) {
    const std::string name = std::to_string(processor);
    const std::string siblings = field(root + "/sys/devices/system/cpu/cpu" + name + "/topology/thread_siblings_list");
    cores.insert(siblings.empty() ? name : siblings);
  }
  return std::min(static_cast<int>(cores.size()), usable_processors(root));
}

HostMemory usable_memory(const std::string& root) {
  const auto bytes = [&](std::string_view key, int fallback_pages) {
    const std::optional<int64_t> kib = number(field(root + "/proc/meminfo", key));
    return kib ? *kib * 1024 : int64_t{sysconf(fallback_pages)} * sysconf(_SC_PAGESIZE);
  };
  HostMemory memory{bytes("MemTotal", _SC_PHYS_PAGES), bytes("MemAvailable", _SC_AVPHYS_PAGES)};
  for (const std::string& group : control_groups(root, "memory")) {
    std::optional<int64_t> limit = number(field(group + "memory.max"));
    if (!limit) limit = number(field(group + "memory.limit_in_bytes"));
    if (!limit) continue;
    const std::string statistics = group + "memory.stat";
    const int64_t used = number(field(statistics, "anon ") + field(statistics, "total_rss ")).value_or(0);
    memory.total_bytes = std::min(memory.total_bytes, *limit);
    memory.free_bytes = std::clamp<int64_t>(*limit - used, 0, memory.free_bytes);
  }
  return memory;
}

std::string processor_name(const std::string& root) {
  const std::string name = field(root + "/proc/cpuinfo", "model name");
  return name.empty() ? "CPU" : name;
}

}  // namespace sluice
