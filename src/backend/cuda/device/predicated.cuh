#pragma once

// Accesses to device memory under a condition. Given an `if`, the compiler branches around each one to save working out
// its address, and a long run of such branches is slower than the accesses.

#include "backend/cuda/device/ptx.cuh"

#define SLUICE_IF(INSTRUCTION, CONDITION) "{.reg .pred p; setp.ne.s32 p, " CONDITION ", 0; @p " INSTRUCTION ";}"

namespace sluice::cuda {

SLUICE_DEVICE float load_or_zero(bool wanted, const float* from) {
  float value = 0;
  asm volatile(SLUICE_IF("ld.global.f32 %0, [%1]", "%2") : "+f"(value) : "l"(from), "r"(int{wanted}) : "memory");
  return value;
}

SLUICE_DEVICE void store_if(bool wanted, float* to, float value) {
  asm volatile(SLUICE_IF("st.global.f32 [%0], %1", "%2")::"l"(to), "f"(value), "r"(int{wanted}) : "memory");
}

SLUICE_DEVICE void add_in_memory_if(bool wanted, float* to, float value) {
  asm volatile(SLUICE_IF("red.global.add.f32 [%0], %1", "%2")::"l"(to), "f"(value), "r"(int{wanted}) : "memory");
}

}  // namespace sluice::cuda

#undef SLUICE_IF
