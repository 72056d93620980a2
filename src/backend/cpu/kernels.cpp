#include "backend/cpu/kernels.h"

#include "backend/cpu/settings.h"
#include "base/os/process.h"

namespace sluice::cpu {

const Kernels& best_kernels(const BackendOptions& options) {
  if (!options.enabled(Feature::IntDot)) return portable_kernels();
#if defined(__x86_64__)
  if (options.enabled(Feature::Avx512) && __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq")) {
    return avx512_kernels();
  }
  // Every processor with these two has F16C.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
    return options.enabled(Feature::AvxVnni) && os::has_avx_vnni() ? avx_vnni_kernels() : avx2_kernels();
#elif defined(__aarch64__)
  if (os::has_arm_dot_product()) return neon_kernels();
#endif
  return portable_kernels();
}

}  // namespace sluice::cpu
