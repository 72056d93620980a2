#pragma once

// Hopper's asynchronous products: four warps multiply 64 rows by a matrix in shared memory, 16 columns at a time.
// Each warp's registers are laid out as for mma on its own 16 rows.

#include "backend/cuda/device/ptx.cuh"

namespace sluice::cuda::wgmma {

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kCompiled = true;
#define SLUICE_WGMMA_ASM(...) asm volatile(__VA_ARGS__)
#else
constexpr bool kCompiled = false;
#define SLUICE_WGMMA_ASM(...)
#endif

// Names a matrix of swizzled 128-byte rows (see operand.h), in slabs that are aligned to 1024 bytes.
// `slab_bytes` matters only to a transposed matrix of more than one slab.
SLUICE_DEVICE uint64_t describe(const void* start, int slab_bytes = 16) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
  constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
  return kSwizzle128 | kEightRows | static_cast<uint64_t>(slab_bytes / 16) << 16 |
         (shared_address(start) & 0x3ffff) / 16;
}

// Moves registers between the warpgroups of a block.
template <int kCount>
SLUICE_DEVICE void shrink_registers() {
  SLUICE_WGMMA_ASM("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}
template <int kCount>
SLUICE_DEVICE void grow_registers() {
  SLUICE_WGMMA_ASM("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

SLUICE_DEVICE void begin() { SLUICE_WGMMA_ASM("wgmma.fence.sync.aligned;" ::: "memory"); }
SLUICE_DEVICE void commit() { SLUICE_WGMMA_ASM("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int kStillPending = 0>
SLUICE_DEVICE void wait() {
  SLUICE_WGMMA_ASM("wgmma.wait_group.sync.aligned %0;" ::"n"(kStillPending) : "memory");
}

// Stops the compiler from moving work on these registers across a begin or a wait.
template <int kCount>
SLUICE_DEVICE void pin(Sums (&sums)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+f"(sums[i / 4][i % 4])::"memory");
}
template <int kCount>
SLUICE_DEVICE void pin(Fragment (&fragments)[kCount]) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) asm volatile("" : "+r"(fragments[i / 4].pairs[i % 4])::"memory");
}

// clang-format off
#define SLUICE_SUMS_8(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define SLUICE_32_FROM(i) SLUICE_SUMS_8(i), SLUICE_SUMS_8(i + 1), SLUICE_SUMS_8(i + 2), SLUICE_SUMS_8(i + 3)
#define SLUICE_SUMS_32 SLUICE_32_FROM(0)
#define SLUICE_SUMS_64 SLUICE_SUMS_32, SLUICE_32_FROM(4)
#define SLUICE_SUMS_128 SLUICE_SUMS_64, SLUICE_32_FROM(8), SLUICE_32_FROM(12)
#define SLUICE_NAMES_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define SLUICE_NAMES_64 SLUICE_NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define SLUICE_NAMES_128 SLUICE_NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                                         "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SLUICE_TYPED_WGMMA(N, TYPE, OPERANDS, ...)                                                               \
  SLUICE_WGMMA_ASM("wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" SLUICE_NAMES_##N "}, " \
                   OPERANDS ";" : SLUICE_SUMS_##N : __VA_ARGS__)
#define SLUICE_WGMMA(N, OPERANDS, ...)                    \
  if constexpr (std::is_same_v<Element, half>) {          \
    SLUICE_TYPED_WGMMA(N, "f16", OPERANDS, __VA_ARGS__);  \
  } else {                                                \
    SLUICE_TYPED_WGMMA(N, "bf16", OPERANDS, __VA_ARGS__); \
  }
// clang-format on

// sums += a * b over kColumns / 8 sums. A row of b in memory is one column of the result, or, if kTransposed, the
// factors of one column of a.
template <class Element, int kColumns, bool kTransposed>
SLUICE_DEVICE void multiply(Sums* sums, const Fragment& a, uint64_t b) {
#define SLUICE_INPUTS "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "l"(b), "n"(int{kTransposed})
  if constexpr (kColumns == 32) {
    SLUICE_WGMMA(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21", SLUICE_INPUTS)
  } else if constexpr (kColumns == 64) {
    SLUICE_WGMMA(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37", SLUICE_INPUTS)
  } else {
    static_assert(kColumns == 128);
    SLUICE_WGMMA(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69", SLUICE_INPUTS)
  }
#undef SLUICE_INPUTS
}

// The same with a in shared memory too. Unless kAccumulate, it overwrites the sums.
template <class Element, int kColumns, bool kAccumulate>
SLUICE_DEVICE void multiply_shared(Sums* sums, uint64_t a, uint64_t b) {
  if constexpr (kColumns == 32) {
    SLUICE_WGMMA(32, "%16, %17, %18, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAccumulate}))
  } else if constexpr (kColumns == 64) {
    SLUICE_WGMMA(64, "%32, %33, %34, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAccumulate}))
  } else {
    static_assert(kColumns == 128);
    SLUICE_WGMMA(128, "%64, %65, %66, 1, 1, 0, 0", "l"(a), "l"(b), "n"(int{kAccumulate}))
  }
}

}  // namespace sluice::cuda::wgmma
