#pragma once

// A file for AVX-512 includes this first, in place of target.h.

// GCC 12 takes the deliberately undefined vectors in its own header for mistakes.
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <immintrin.h>

#include "backend/cpu/simd/target.h"

#define SLUICE_AVX512_BEGIN SLUICE_TARGET_BEGIN("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")
