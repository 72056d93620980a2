#pragma once

// An instruction set's file includes this first, and the kernels between SLUICE_TARGET_BEGIN and SLUICE_TARGET_END.
// A compiler flag would not do: it would also apply to the file's copies of shared inline functions, which the linker
// may then pick for everyone. So all that the kernels need is included here, and they are all templates over the set.
//
// A set `S` has
//   Floats, Ints, Words      vectors of kLanes float, int32_t and uint32_t, with the compiler's operators
//   Bytes                    the same size of vector, of int8_t
//   kProductRows, kSums      how many rows and vectors of sums a float product keeps in registers
//   fma(a, b, c)             a * b + c
//   widen(address)           Ints from int8_t, and Words from uint16_t
//   load_f16, store_f16, store_low_bytes
// and for the integer product
//   kSignedBytes             whether 8-bit codes are taken as signed or as unsigned
//   kPrefetchesBytes         whether one token's product asks ahead for 8-bit codes too
//   pick_bytes(table, at)    for each byte of `at`, that one of a table of 16
//   load_lanes(address)      the words at address(lane), unless the set reads codebooks in its own way
//   kTileTokens, kTilePanels for how many tokens and panels it keeps sums in registers
//   add_products<kSigned>    adds four codes times four activations to each lane of a partial sum
//   partial_quads(bits)      how often that may be done before add_partial adds it to a 32-bit total
//   in_both_halves(factors)  only for centred_product.h: readies factors by which add_partial then multiplies

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "backend/cpu/kernels.h"
#include "backend/cpu/prefetch.h"
#include "base/half.h"

#define SLUICE_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define SLUICE_TARGET_BEGIN(features) \
  SLUICE_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define SLUICE_TARGET_END SLUICE_PRAGMA(clang attribute pop)
#else
#define SLUICE_TARGET_BEGIN(features) SLUICE_PRAGMA(GCC push_options) SLUICE_PRAGMA(GCC target(features))
#define SLUICE_TARGET_END SLUICE_PRAGMA(GCC pop_options)
#endif
