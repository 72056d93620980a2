#pragma once

#include "backend/cpu/simd/float_product.h"
#include "backend/cpu/simd/int_product.h"
#include "backend/cpu/simd/rows.h"

namespace sluice::cpu::simd {

template <class S>
FormatKernels for_format(Format format) {
  return visit_tile(format, []<class Tile>(std::type_identity<Tile>) -> FormatKernels {
    if constexpr (Tile::kColumns == 1) {
      return {.float_product = float_product<S, Tile>, .decode_row = decode_float_row<S, Tile>};
    } else {
      return {.int_product = int_product<S, Tile>, .decode_row = decode_quantized_row<S, Tile>};
    }
  });
}

template <class S>
constexpr Kernels kKernels = {
    .name = S::kName,
    .for_format = for_format<S>,
    .rms_norm = rms_norm<S>,
    .quantize = quantize<S>,
    .activate = activate<S>,
    .apply_gate = apply_gate<S>,
    .delta_rule = recur<S, true>,
    .scan = recur<S, false>,
    .narrow_to_f16 = narrow_to_f16<S>,
    .unpack_nibbles = unpack_nibbles<S>,
    .byte_product = float_product<S, ByteTile>,
    .scale_page = scale_page<S>,
    .weigh_page = weigh_page<S>,
    .checksum = checksum<S>,
};

}  // namespace sluice::cpu::simd
