#ifdef __aarch64__

#include <arm_neon.h>

#include "backend/cpu/simd/target.h"

#ifdef __clang__
SLUICE_TARGET_BEGIN("dotprod")
#else
SLUICE_TARGET_BEGIN("arch=armv8.2-a+dotprod")
#endif

#include "backend/cpu/simd/table.h"

namespace sluice::cpu::simd {
namespace {

struct Neon {
  using Floats = float32x4_t;
  using Ints = int32x4_t;
  using Words = uint32x4_t;
  using Bytes = int8x16_t;
  static constexpr std::string_view kName = "NEON";
  static constexpr int kLanes = 4, kProductRows = 6, kSums = 24, kTileTokens = 2, kTilePanels = 1;
  static constexpr bool kSignedBytes = true;
  static constexpr bool kPrefetchesBytes = true;

  static Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
  static Ints widen(const int8_t* from) {
    return vmovl_s16(vget_low_s16(vmovl_s8(vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(from))))));
  }
  static Words widen(const uint16_t* from) { return vmovl_u16(vld1_u16(from)); }
  static Floats load_f16(const uint16_t* from) { return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
  static void store_f16(Floats values, uint16_t* to) { vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(values))); }
  static void store_low_bytes(Ints values, int8_t* to) {
    const int16x4_t halves = vmovn_s32(values);
    store(vget_lane_u32(vreinterpret_u32_s8(vmovn_s16(vcombine_s16(halves, halves))), 0), to);
  }

  static Words pick_bytes(const int8_t* table, Words at) {
    return vreinterpretq_u32_s8(vqtbl1q_s8(vld1q_s8(table), vreinterpretq_u8_u32(at)));
  }
  static Words load_lanes(const auto& address) { return Words{*address(0), *address(1), *address(2), *address(3)}; }

  static constexpr int partial_quads(int /*bits*/) { return 8; }

  template <bool kSigned>
  static Ints add_products(Ints partial, Words codes, Words values) {
    return vdotq_s32(partial, vreinterpretq_s8_u32(codes), vreinterpretq_s8_u32(values));
  }
  static Ints add_partial(Ints total, Ints partial) { return total + partial; }
};

}  // namespace
}  // namespace sluice::cpu::simd

SLUICE_TARGET_END

const sluice::cpu::Kernels& sluice::cpu::neon_kernels() { return simd::kKernels<simd::Neon>; }

#endif
