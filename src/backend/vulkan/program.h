#pragma once

#include "backend/host_products.h"
#include "backend/vulkan/device/pipelines.h"
#include "backend/vulkan/tuning.h"

namespace sluice::vulkan {

// An open device. It must outlive its programs.
struct Gpu {
  explicit Gpu(const Adapter& adapter) : device(adapter), pipelines(device) {}

  Device device;
  Pipelines pipelines;
  HostProductsMaker make_host_products;  // needed only if the CPU computes experts
};

Assessment assess_program(const Tuning& tuning, const Plan& plan, const Limits& limits);
std::unique_ptr<Program> compile_program(Gpu& gpu, const Tuning& tuning, const Plan& plan, const Limits& limits);

}  // namespace sluice::vulkan
