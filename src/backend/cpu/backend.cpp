#include "backend/cpu/backend.h"

#include <algorithm>
#include <chrono>

#include "backend/common/assessing.h"
#include "backend/cpu/host_products.h"
#include "backend/cpu/program.h"
#include "backend/cpu/settings.h"
#include "backend/cpu/stored/kernels.h"
#include "backend/cpu/support.h"
#include "base/error.h"
#include "base/machine.h"

namespace sluice::cpu {
namespace {

// A step's loops are too short to share among more threads, unless the user knows better.
constexpr int kMaxDefaultThreads = 64;
constexpr int kMaxThreads = 1024;
// Fewer threads than this cannot keep memory busy, so up to here a core's second processor is worth using.
constexpr int kFewThreads = 4;
// A weight serves this many tokens for one read from memory, which is plenty; more would only lengthen a step.
constexpr int kPromptRows = 256;

// Two threads on a core share its multipliers and its path to memory, and both must be waited for.
int default_threads() {
  return std::clamp(usable_cores(), std::min(usable_processors(), kFewThreads), kMaxDefaultThreads);
}

int threads_for(const BackendOptions& options) {
  require(options.threads >= 0 && options.threads <= kMaxThreads, "cannot run {} threads; -t takes 1 to {}",
          options.threads, kMaxThreads);
  return options.threads > 0 ? options.threads : default_threads();
}

std::string describe(const Kernels& kernels, int threads) {
  return fmt::format("{}, {} thread{}, {}", processor_name(), threads, threads == 1 ? "" : "s", kernels.name);
}

class CpuBackend final : public Backend {
 public:
  CpuBackend(const Kernels& kernels, int threads) : kernels_(kernels), pool_(threads) {
    const HostMemory memory = usable_memory();
    device_ = {.name = "cpu",
               .description = describe(kernels, threads),
               .identity = fmt::format("{}, {}", processor_name(), kernels.name),
               .total_bytes = memory.total_bytes,
               .free_bytes = memory.free_bytes,
               .roles_agree = true,
               .preferred_prompt_rows = kPromptRows};
  }

  const DeviceInfo& device() const override { return device_; }

  Assessment assess(const Plan& plan, const Limits& limits) const override {
    require(limits.pages.size() == plan.pools.size(), "the limits cover {} pools, but the plan has {}",
            limits.pages.size(), plan.pools.size());
    Assessment assessment{.memory = memory_use({plan, limits, pool_.size()})};
    add_refusals(plan, assessment);
    for (const Op& op : plan.ops) {
      const std::string kernel = kernel_name(kernels_, op);
      assessment.kernels.push_back({kernel, kernel});
    }
    return assessment;
  }

  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    require_no_refusal(assess(plan, limits));
    return make_program(plan, limits, kernels_, pool_);
  }

  double measure_bandwidth() override {
    constexpr int64_t kGrain = 1 << 20;
    constexpr int kPasses = 4;
    // Far more than the caches hold, where there is room.
    const int64_t wanted = std::max(512, 64 * pool_.size()) * kGrain;
    const int64_t bytes = round_up(std::clamp(usable_memory().free_bytes / 4, kGrain, wanted), kGrain);
    const Region region(bytes, Region::Pages::Huge);
    pool_.for_ranges(bytes, kGrain, [&](int64_t begin, int64_t end, int /*thread*/) {
      std::fill(region.data() + begin, region.data() + end, std::byte{1});
    });
    double best = 0;
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto start = std::chrono::steady_clock::now();
      pool_.for_ranges(bytes, kGrain, [&](int64_t begin, int64_t end, int /*thread*/) {
        kernels_.checksum(region.data() + begin, end - begin);
      });
      const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
      best = std::max(best, static_cast<double>(bytes) / seconds.count());
    }
    return best;
  }

 private:
  const Kernels& kernels_;
  ThreadPool pool_;
  DeviceInfo device_;
};

}  // namespace

DeviceListing listing() { return {.name = "cpu", .description = describe(best_kernels({}), default_threads())}; }

std::unique_ptr<Backend> open(const BackendOptions& options) {
  return std::make_unique<CpuBackend>(best_kernels(options), threads_for(options));
}

HostProductsMaker products_maker(const BackendOptions& options) {
  const StoredKernels& kernels = best_stored_kernels(options);
  return [&kernels, threads = threads_for(options)] { return make_host_products(kernels, threads); };
}

}  // namespace sluice::cpu
