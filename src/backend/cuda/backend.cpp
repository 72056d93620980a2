#include "backend/cuda/backend.h"

#include <algorithm>

#include "backend/common/card_memory.h"
#include "backend/cuda/program.h"
#include "base/error.h"

namespace sluice::cuda {
namespace {

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading the device's properties");
  return properties;
}

std::string describe(const cudaDeviceProp& properties) {
  return fmt::format("{}, sm_{}{}, {} MiB", properties.name, properties.major, properties.minor,
                     properties.totalGlobalMem >> 20);
}

// SLUICE_CUDA_ARCHITECTURES lists what was compiled. Code runs on later cards of its generation, and its PTX on all
// later ones, but Hopper's runs on Hopper alone.
std::string problem_with(const cudaDeviceProp& properties) {
  const int own = properties.major * 10 + properties.minor;
  if (own < 80) return fmt::format("sm_{} is older than sm_80, the first with the tensor cores that sluice uses", own);
  const auto runs = [&](int built) { return built == 90 ? own == 90 : built <= own; };
  if (std::ranges::any_of(std::array{SLUICE_CUDA_ARCHITECTURES}, runs)) return "";
  return fmt::format("this build has no kernels for sm_{0}; build with -DCMAKE_CUDA_ARCHITECTURES={0}", own);
}

std::string pci_address(const cudaDeviceProp& properties) {
  return fmt::format("{:04x}:{:02x}:{:02x}.0", properties.pciDomainID, properties.pciBusID, properties.pciDeviceID);
}

// Of the current card.
CardFacts facts_of(int index, const cudaDeviceProp& properties) {
  size_t free_bytes = 0;
  size_t total_bytes = 0;
  check(cudaMemGetInfo(&free_bytes, &total_bytes), "reading free memory");
  int has_watchdog = 0;
  check(cudaDeviceGetAttribute(&has_watchdog, cudaDevAttrKernelExecTimeout, index), "reading the device's limits");
  return {.total_bytes = static_cast<int64_t>(total_bytes),
          .free_bytes = static_cast<int64_t>(free_bytes),
          .is_integrated = properties.integrated != 0,
          .has_watchdog = has_watchdog != 0,
          .pci_address = pci_address(properties)};
}

std::string why_no_card(cudaError_t status) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return "no NVIDIA driver is installed";
  if (status == cudaErrorInsufficientDriver) {
    return fmt::format("the NVIDIA driver supports CUDA {}, and this build needs {}; update the driver", driver / 1000,
                       CUDART_VERSION / 1000);
  }
  if (status == cudaErrorNoDevice) return "no NVIDIA card is visible; check CUDA_VISIBLE_DEVICES";
  return cudaGetErrorString(status);
}

class CudaBackend final : public Backend {
 public:
  CudaBackend(int index, const BackendOptions& options, HostProductsMaker make_products)
      : options_(options), make_products_(std::move(make_products)) {
    Card{.index = index}.select();
    card_ = Card::current(options);
    // The driver sets aside 1 KiB of stack for every thread that the card can hold, and adds to it as kernels need.
    check(cudaDeviceSetLimit(cudaLimitStackSize, 0), "freeing the threads' stacks");
    const cudaDeviceProp properties = properties_of(index);
    int driver = 0;
    check(cudaDriverGetVersion(&driver), "reading the driver's version");
    info_ = {.name = fmt::format("cuda:{}", index),
             .description = describe(properties),
             .identity = fmt::format("{}, driver {}", describe(properties), driver),
             .roles_agree = false,
             // Enough tokens to fill the card for several waves, and no more: a chunk stalls other streams.
             .preferred_prompt_rows = card_.gpu.multiprocessors >= 100 ? 4096 : 1024};
    describe_memory(facts_of(index, properties), info_);
  }

  const DeviceInfo& device() const override { return info_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override {
    return assess_program(card_, options_, plan, limits);
  }
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    return compile_program(card_, options_, plan, limits, make_products_);
  }
  double measure_bandwidth() override { return card_.measure_bandwidth(); }

 private:
  BackendOptions options_;
  HostProductsMaker make_products_;
  Card card_;
  DeviceInfo info_;
};

}  // namespace

std::vector<DeviceListing> list_devices() {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess || count == 0) {
    cudaGetLastError();
    return {{.name = "cuda", .problem = why_no_card(status == cudaSuccess ? cudaErrorNoDevice : status)}};
  }
  std::vector<DeviceListing> cards;
  for (int index = 0; index < count; ++index) {
    const cudaDeviceProp properties = properties_of(index);
    cards.push_back({.name = fmt::format("cuda:{}", index),
                     .description = describe(properties),
                     .problem = problem_with(properties),
                     .card = properties.integrated != 0 ? "" : pci_address(properties)});
  }
  return cards;
}

std::unique_ptr<Backend> open(int index, const BackendOptions& options, HostProductsMaker make_products) {
  return std::make_unique<CudaBackend>(index, options, std::move(make_products));
}

}  // namespace sluice::cuda
