#include "backend/cpu/kernels.h"

#include "backend/cpu/settings.h"
#include "backend/cpu/stored/kernels.h"
#include "base/os/process.h"

namespace sluice::cpu {

#if defined(__x86_64__)
namespace {

bool may_use_avx512(const BackendOptions& options) {
  return options.enabled(Feature::Avx512) && __builtin_cpu_supports("avx512vnni") &&
         __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
}

// Every processor with these two has F16C.
bool has_avx2() { return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"); }

}  // namespace
#endif

const Kernels& best_kernels(const BackendOptions& options) {
  if (!options.enabled(Feature::IntDot)) return portable_kernels();
#if defined(__x86_64__)
  if (may_use_avx512(options))
    return options.enabled(Feature::Amx) && os::obtain_amx() ? amx_kernels() : avx512_kernels();
  if (has_avx2()) return options.enabled(Feature::AvxVnni) && os::has_avx_vnni() ? avx_vnni_kernels() : avx2_kernels();
#elif defined(__aarch64__)
  if (os::has_arm_dot_product()) return neon_kernels();
#endif
  return portable_kernels();
}

const StoredKernels& best_stored_kernels(const BackendOptions& options) {
  if (!options.enabled(Feature::IntDot)) return portable_stored_kernels();
#if defined(__x86_64__)
  if (may_use_avx512(options)) return avx512_stored_kernels();
  if (has_avx2()) return avx2_stored_kernels();
#endif
  return portable_stored_kernels();
}

}  // namespace sluice::cpu
