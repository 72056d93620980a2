#include "backend/cuda/expert_worker.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <optional>

#include "backend/cuda/device/runtime.h"
#include "base/error.h"
#include "base/log.h"
#include "base/machine.h"

namespace sluice::cuda {
namespace {

constexpr int kRounds = 3;
// More than a processor's caches hold.
constexpr int64_t kTrialBytes = int64_t{512} << 20;

int64_t expert_bytes(const Experts& op) {
  int64_t bytes = 0;
  for (const Weight& weight : op.one_expert()) bytes += weight.bytes();
  return bytes;
}

double fastest_seconds(const auto& work) {
  double fastest = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    work();
    fastest = std::min(fastest, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return fastest;
}

// Both are in bytes of weights a second.
double bus_speed() {
  constexpr size_t kBytes = size_t{32} << 20;
  const PinnedMemory host = allocate_pinned(kBytes);
  const DeviceMemory device = allocate_device(kBytes);
  return kBytes / fastest_seconds([&] {
           check(cudaMemcpy(device.get(), host.get(), kBytes, cudaMemcpyHostToDevice), "timing the bus");
         });
}

double cpu_speed(const Plan& plan, const Offload& offload, const HostExpertsLoader& load) {
  std::map<int, std::vector<int>> sample;
  int64_t bytes = 0;
  size_t at_once = 1;
  int width = 0;
  for (const auto& [index, missing] : offload.experts) {
    const auto& op = std::get<Experts>(plan.ops.at(index));
    const size_t count =
        std::min<size_t>(missing.size(), std::max<int64_t>((kTrialBytes - bytes) / expert_bytes(op), 1));
    sample[index].assign(missing.begin(), missing.begin() + static_cast<ptrdiff_t>(count));
    // As many as a token lacks on average.
    at_once = std::max(at_once, plan[op.routes].width / 2 * missing.size() / op.count());
    width = std::max({width, plan[op.in.value].width, plan[op.out].width});
    bytes += static_cast<int64_t>(count) * expert_bytes(op);
    if (bytes >= kTrialBytes) break;
  }
  const std::unique_ptr<HostExperts> experts = load(plan, sample, static_cast<int>(at_once));
  const std::vector<float> in(width, 1);
  std::vector<float> out(width);
  std::vector<HostExperts::Visit> visits;
  return static_cast<double>(bytes) / fastest_seconds([&] {
           for (const auto& [index, listed] : sample) {
             for (const int expert : listed) {
               visits.push_back({expert, in.data(), out.data()});
               if (visits.size() < at_once && expert != listed.back()) continue;
               experts->run(index, visits);
               visits.clear();
             }
           }
         });
}

// Lines of "cpu" or "gpu", a space, and what was timed. It may be deleted at any time.
std::filesystem::path record_path() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  const char* home = std::getenv("HOME");
  if (cache != nullptr && *cache != 0) return std::filesystem::path(cache) / "sluice/host-experts";
  return home != nullptr ? std::filesystem::path(home) / ".cache/sluice/host-experts" : "";
}

std::optional<bool> recall(const std::string& subject) {
  std::ifstream file(record_path());
  for (std::string line; std::getline(file, line);) {
    if (line == "cpu " + subject || line == "gpu " + subject) return line.starts_with("cpu");
  }
  return std::nullopt;
}

void remember(const std::string& subject, bool cpu) {
  std::error_code ignored;
  std::filesystem::create_directories(record_path().parent_path(), ignored);
  if (!(std::ofstream(record_path(), std::ios::app) << (cpu ? "cpu " : "gpu ") << subject << std::endl)) {
    log::warn("cannot write {}, so the next run may choose otherwise; --host-experts fixes the choice",
              record_path().string());
  }
}

}  // namespace

bool choose_cpu_for_experts(const Plan& plan, const Offload& offload, int64_t offloaded_bytes,
                            const std::string& machine, const HostExpertsLoader& load) {
  const auto say = [](bool cpu, const std::string& reason) {
    log::info("experts in RAM: {} ({})", cpu ? "the CPU computes them" : "the GPU reads them over the bus", reason);
    return cpu;
  };
  // The CPU needs a copy in its own layout.
  const bool has_room = 2 * offloaded_bytes <= usable_memory().free_bytes;
  if (offload.worker != Offload::Worker::Faster) {
    const bool cpu = offload.worker == Offload::Worker::Cpu;
    require(!cpu || has_room, "--host-experts cpu needs {} MiB of RAM, and {} MiB are free; use --host-experts gpu",
            2 * offloaded_bytes >> 20, usable_memory().free_bytes >> 20);
    return say(cpu, "by --host-experts");
  }
  if (!has_room) return say(false, "RAM has no room for the CPU's own copy");

  const auto& op = std::get<Experts>(plan.ops.at(offload.experts.begin()->first));
  const Weight first = op.one_expert().front();
  const std::string subject = fmt::format("{}; {}x{} {}/{}", machine, first.rows, first.columns,
                                          traits(first.format).name, traits(op.down.matrices.front().format).name);
  if (const std::optional<bool> cpu = recall(subject))
    return say(*cpu, fmt::format("as remembered in {}", record_path().string()));
  const double bus = bus_speed();
  const double cpu = cpu_speed(plan, offload, load);
  remember(subject, cpu > bus);
  return say(cpu > bus, fmt::format("measured {:.1f} GB/s on the CPU and {:.1f} over the bus", cpu / 1e9, bus / 1e9));
}

}  // namespace sluice::cuda
