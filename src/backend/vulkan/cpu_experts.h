#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "backend/host_products.h"
#include "backend/vulkan/device/arena.h"
#include "backend/vulkan/tuning.h"

namespace sluice::vulkan {

// Whether the CPU computes generated tokens' experts in the host's memory. If not, the GPU reads them over the bus.
bool cpu_computes_experts(const Tuning& tuning, const Plan& plan, const Offload& offload);

// The CPU's share of the Experts ops, and the memory through which it meets the device. One op uses that at a time.
class CpuExperts {
 public:
  CpuExperts(const Plan& plan, const Limits& limits, Arena& host);

  // It must be given before any work is done.
  void compute_with(std::unique_ptr<HostProducts> products) { products_ = std::move(products); }

  Address inputs() const { return inputs_.address; }    // [tokens, width], before the norm
  Address routes() const { return routes_.address; }    // [tokens, 2 * used]
  Address results() const { return results_.address; }  // [tokens * used, width], of the missing experts alone

  // What fills the results, for so many tokens. The op must outlive it.
  std::function<void(int tokens)> work_for(const Experts& op, int used, std::span<const int> missing);

 private:
  Place inputs_;
  Place routes_;
  Place results_;
  std::unique_ptr<HostProducts> products_;
  std::vector<HostProducts::Visit> visits_;
};

}  // namespace sluice::vulkan
