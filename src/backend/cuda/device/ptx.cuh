#pragma once

// The inline PTX that kernels use, apart from Hopper's warpgroup products (wgmma.cuh).

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define SLUICE_DEVICE __device__ __forceinline__

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define SLUICE_SM90_ASM(...) asm volatile(__VA_ARGS__)
#else
#define SLUICE_SM90_ASM(...)
#endif

namespace sluice::cuda {

using bfloat16 = __nv_bfloat16;
constexpr unsigned kAllLanes = 0xffffffff;

SLUICE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % 32); }
// The shuffle tells the compiler that the value is the same across the warp.
SLUICE_DEVICE int warp_index() { return __shfl_sync(kAllLanes, static_cast<int>(threadIdx.x / 32), 0); }

template <class To, class From>
SLUICE_DEVICE To bits_as(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SLUICE_DEVICE T load(const void* address) {
  return *static_cast<const T*>(address);
}

template <class T>
SLUICE_DEVICE void store(void* address, const T& value) {
  *static_cast<T*>(address) = value;
}

// Two floats as a pair of 16-bit elements, and back.
template <class Element>
SLUICE_DEVICE uint32_t pack(float low, float high) {
  if constexpr (std::is_same_v<Element, half>) return bits_as<uint32_t>(__floats2half2_rn(low, high));
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

template <class Element>
SLUICE_DEVICE float2 unpack(uint32_t pair) {
  if constexpr (std::is_same_v<Element, half>) return __half22float2(bits_as<half2>(pair));
  return __bfloat1622float2(bits_as<__nv_bfloat162>(pair));
}

// (bits & mask) | base. Given two constants, the compiler would spend two instructions.
SLUICE_DEVICE uint32_t mask_into(uint32_t bits, uint32_t mask, uint32_t base) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(bits), "r"(mask), "r"(base));
  return result;
}

// Unlike __byte_perm, a selector with its top bit set gives eight copies of the top bit of the byte.
SLUICE_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
  return result;
}

SLUICE_DEVICE float fast_exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Integers that sort as the floats do.
SLUICE_DEVICE uint32_t ordered(float value) {
  const auto bits = bits_as<uint32_t>(value + 0.0F);  // minus zero becomes zero
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
}
SLUICE_DEVICE float unordered(uint32_t key) { return bits_as<float>(key >> 31 != 0 ? key & 0x7fffffff : ~key); }

// Combines the values of lanes whose indices differ only in the bits from `first` up to, and without, `end`.
template <class T, class Combine>
SLUICE_DEVICE T across_lanes(T value, Combine combine, int first = 1, int end = 32) {
#pragma unroll
  for (int bit = first; bit < end; bit *= 2) value = combine(value, __shfl_xor_sync(kAllLanes, value, bit));
  return value;
}

struct Plus {
  template <class T>
  SLUICE_DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  SLUICE_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  SLUICE_DEVICE uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// ---- Tensor cores. Lane 4g + t holds row g and columns 2t and 2t + 1 of each 8 x 8 matrix.

// 16 x 16 elements: top left, bottom left, top right, bottom right.
struct Fragment {
  uint32_t pairs[4];
};

// 16 x 8 sums: two of row g, then two of row g + 8.
using Sums = float[4];

// sums += a * b, where b0 and b1 are the halves of the 8 x 16 matrix b transposed.
template <class Element = half>
SLUICE_DEVICE void mma(Sums& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
#define SLUICE_MMA(TYPE)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a.pairs[0]), "r"(a.pairs[1]), "r"(a.pairs[2]), "r"(a.pairs[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<Element, half>) {
    SLUICE_MMA("f16");
  } else {
    SLUICE_MMA("bf16");
  }
#undef SLUICE_MMA
}

// start + a * b in int8, over 16 or 32 columns. For each 16, `a` has four bytes of row g and then of row g + 8, and `b`
// the same four columns of token g.
template <int kColumns>
SLUICE_DEVICE void mma_int8(int (&sums)[4], const uint32_t* a, const uint32_t* b, int start) {
  if constexpr (kColumns == 16) {
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%7,%7,%7,%7};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(b[0]), "r"(start));
  } else {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%10,%10,%10};"
        : "=r"(sums[0]), "=r"(sums[1]), "=r"(sums[2]), "=r"(sums[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "r"(start));
  }
}

SLUICE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

template <class T = std::byte>
SLUICE_DEVICE T* shared_pointer(uint32_t address) {
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The shared address at which the launch's dynamic memory ends.
SLUICE_DEVICE uint32_t end_of_shared_memory() {
  extern __shared__ __align__(128) std::byte dynamic_memory[];
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return shared_address(dynamic_memory) + bytes;
}

// Hides where a value came from. Left alone, the compiler saves a register by deriving it anew in every turn of a loop.
SLUICE_DEVICE uint32_t kept(uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); }
SLUICE_DEVICE uint32_t kept_uniform(uint32_t value) { return __shfl_sync(kAllLanes, value, 0); }

// Four 8 x 8 matrices from shared memory. Lane 8m + r names row r of matrix m.
SLUICE_DEVICE Fragment load_matrices(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
               : "r"(shared_address(row)));
  return f;
}

SLUICE_DEVICE Fragment load_matrices_transposed(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f.pairs[0]), "=r"(f.pairs[1]), "=r"(f.pairs[2]), "=r"(f.pairs[3])
               : "r"(shared_address(row)));
  return f;
}

SLUICE_DEVICE uint32_t transpose(uint32_t matrix) {
  uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(matrix));
  return result;
}

SLUICE_DEVICE void add_in_memory(float* to, float value) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(value) : "memory");
}

SLUICE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// ---- Dependent launch. Both do nothing in a kernel that was launched plainly.

SLUICE_DEVICE void let_next_kernel_start() { SLUICE_SM90_ASM("griddepcontrol.launch_dependents;"); }
// Some thread of every kernel calls this, so that waiting for one kernel waits for all before it.
SLUICE_DEVICE void wait_for_previous_kernel() { SLUICE_SM90_ASM("griddepcontrol.wait;" ::: "memory"); }

// ---- Barriers and asynchronous copies into shared memory.

// Counts this block in, and tells whether it is the last of `blocks`, in which case the ticket is zero again and the
// others' writes are visible. One thread calls it, between two barriers of its block.
SLUICE_DEVICE bool draw_ticket(unsigned* ticket, unsigned blocks) {
  unsigned before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(ticket), "r"(blocks - 1)
               : "memory");
  return before == blocks - 1;
}

// Among the first kThreads threads of the block, a multiple of 128. Each count has a barrier of its own.
template <int kThreads>
SLUICE_DEVICE void sync_first() {
  asm volatile("bar.sync %0, %1;" ::"n"(kThreads / 128), "n"(kThreads) : "memory");
}

// Orders this thread's writes to shared memory before its use by the copy engine or by wgmma.
SLUICE_DEVICE void publish_shared_writes() { SLUICE_SM90_ASM("fence.proxy.async.shared::cta;" ::: "memory"); }

SLUICE_DEVICE void prefetch_to_l2(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// One thread asks for the whole run. Cards before Hopper ignore it.
SLUICE_DEVICE void prefetch_bulk(const void* address, int bytes) {
  SLUICE_SM90_ASM("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(address), "r"(bytes));
}

// Sixteen bytes, or zeros if not `present`.
SLUICE_DEVICE void copy_async(void* to, const void* from, bool present = true) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(present ? 16 : 0)
               : "memory");
}
SLUICE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kStillPending>
SLUICE_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kStillPending) : "memory");
}

// A barrier in shared memory that completes a phase after a set number of arrivals.
class Barrier {
 public:
  SLUICE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
  }
  SLUICE_DEVICE void arrive() {
    asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(address()) : "memory");
  }
  // Arrives once this thread's copy_async calls have landed.
  SLUICE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }
  // Arrives, and holds the phase open until copy_bulk has delivered that many bytes.
  SLUICE_DEVICE void arrive_expecting(int bytes) {
    SLUICE_SM90_ASM("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }
  // Data that is `read_once` is the first to leave L2.
  SLUICE_DEVICE void copy_bulk(void* to, const void* from, int bytes, bool read_once) {
    [[maybe_unused]] uint64_t policy = 0;
    if (read_once) {
      SLUICE_SM90_ASM("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    } else {
      SLUICE_SM90_ASM("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    }
    // On sm_120 a copy to a cluster is a call into the driver. The other spelling needs CUDA 12.8, as that card does.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 1000
#define SLUICE_SHARED "shared::cta"
#else
#define SLUICE_SHARED "shared::cluster"
#endif
    SLUICE_SM90_ASM(
        "cp.async.bulk." SLUICE_SHARED
        ".global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
        "l"(from), "r"(bytes), "r"(address()), "l"(policy)
        : "memory");
#undef SLUICE_SHARED
  }
  // Until the phase of that parity has completed. A new barrier counts as having completed parity 1.
  SLUICE_DEVICE void wait(int parity) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
#define SLUICE_WAIT "try_wait"
#else
#define SLUICE_WAIT "test_wait"
#endif
    asm volatile("{.reg .pred done; again: mbarrier." SLUICE_WAIT
                 ".parity.shared.b64 done, [%0], %1; @!done bra again;}" ::"r"(address()),
                 "r"(parity)
                 : "memory");
#undef SLUICE_WAIT
  }

 private:
  SLUICE_DEVICE uint32_t address() const { return shared_address(&state_); }
  uint64_t state_;
};

}  // namespace sluice::cuda
