#pragma once

// For rows that lie too far apart for the processor to foresee, and that another core often has.

#include <cstdint>

namespace sluice::cpu {

constexpr int kLineBytes = 64;

template <class T>
[[gnu::always_inline]] inline void prefetch_to_read(const T* first, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) __builtin_prefetch(first + i, 0, 2);
}

template <class T>
[[gnu::always_inline]] inline void prefetch_to_write(const T* first, int64_t count = 1) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) {
#ifdef __x86_64__
    asm volatile("prefetchw %0" ::"m"(first[i]));  // the builtin needs a compiler flag for it
#else
    __builtin_prefetch(first + i, 1);
#endif
  }
}

}  // namespace sluice::cpu
