#pragma once

#include "backend/backend.h"
#include "backend/vulkan/device/adapter.h"
#include "backend/vulkan/settings.h"

namespace sluice::vulkan {

// Everything that picks a kernel or its shape. A test that wants another variant changes this, so it goes through the
// same code as a device that would choose it.
struct Tuning {
  std::optional<CoopmatShape> coopmat;
  int subgroup_size = 0;
  bool half_operands = true;
  bool integer_dots = false;
  bool fuses = true;
  bool fixes_groups = true;  // whether a quantization group's size is a constant of the shaders
  bool fixes_shapes = true;  // likewise a matrix's rows and columns
  bool splits_keys = true;
  bool replays = true;
  bool textures = false;  // whether matrices are kept in them
  // Few, small workgroups and few variants: a software device pays for each barrier, and compiles slowly.
  bool frugal = false;
  int most_slices = 32;           // of a matrix-vector product; a multiple of 2
  bool many_registers = true;     // whether a thread may keep some 200 registers of cooperative matrices
  bool large_workgroups = false;  // whether one may have 512 threads and 32 KiB
  bool shares_memory = false;     // with the host
  int shared_bytes = 0;
  int64_t largest_buffer = 0;
  int64_t largest_texture = 0;
  int64_t most_work = 0;  // multiplications in a submission
  int host_threads = 1;
  int64_t host_bytes = 0;

  // Of a shader that spreads a row over its workgroup.
  int row_threads() const { return frugal ? 32 : 256; }
  // How `inspect` shows a kernel that reads a matrix.
  std::string label(const std::string& kernel) const { return textures ? kernel + " (texture)" : kernel; }
};

Tuning tuning_for(const Adapter& adapter, const BackendOptions& options);

}  // namespace sluice::vulkan
