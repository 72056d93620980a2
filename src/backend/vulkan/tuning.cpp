#include "backend/vulkan/tuning.h"

#include <algorithm>

#include "backend/vulkan/device/shaders.h"
#include "backend/vulkan/device/texture.h"
#include "base/machine.h"

namespace sluice::vulkan {
namespace {

// At most 1 GiB, and half of what one allocation may have, since a driver pads an image.
int64_t largest_texture(const Adapter& adapter) {
  return Texture::kSliceBytes * std::min<int64_t>({adapter.properties.limits.maxImageDimension3D, 1024,
                                                   adapter.largest_buffer / 2 / Texture::kSliceBytes});
}

}  // namespace

Tuning tuning_for(const Adapter& adapter, const BackendOptions& options) {
  const VkPhysicalDeviceLimits& limits = adapter.properties.limits;
  Tuning tuning{
      .subgroup_size = adapter.subgroup_size,
      .half_operands = options.enabled(Feature::Fp16),
      .integer_dots = adapter.has_integer_dots && options.enabled(Feature::IntDot),
      .fuses = options.enabled(Feature::Fusion),
      .fixes_groups = options.enabled(Feature::Specialization),
      .fixes_shapes = options.enabled(Feature::Specialization) && !adapter.is_software(),
      .splits_keys = options.enabled(Feature::FlashDecode),
      .replays = options.enabled(Feature::Graphs),
      .textures = options.is_on(kTextureWeights),
      .frugal = adapter.is_software(),
      .most_slices = adapter.is_software() ? 2 : 32,
      // RDNA3 keeps a copy of a matrix's left factor for every 16 threads, and Intel has fewer registers.
      .many_registers = adapter.is_nvidia(),
      .large_workgroups = std::min(limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0]) >= 512 &&
                          limits.maxComputeSharedMemorySize >= 32 << 10,
      .shares_memory = !adapter.is_discrete(),
      .shared_bytes = static_cast<int>(limits.maxComputeSharedMemorySize),
      .largest_buffer = adapter.largest_buffer,
      .largest_texture = largest_texture(adapter),
      // Tenths of a second on the slowest of each kind, where watchdogs allow two seconds.
      .most_work = int64_t{1} << (adapter.is_discrete() ? 37 : 33),
      .host_threads = options.threads > 0 ? options.threads : usable_processors(),
      .host_bytes = usable_memory().total_bytes};
  // The smallest block of a product must have a matrix for every subgroup.
  if (adapter.coopmat && 16 * adapter.subgroup_size >= adapter.coopmat->m * adapter.coopmat->n &&
      options.enabled(Feature::Coopmat) && tuning.half_operands && !shader_code("matmul_coopmat").empty()) {
    tuning.coopmat = adapter.coopmat;
  }
  return tuning;
}

}  // namespace sluice::vulkan
