#include "base/os/memory.h"

#include <malloc.h>
#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "base/error.h"

namespace sluice::os {

std::byte* reserve_memory(size_t bytes, bool huge_pages) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    fail("cannot reserve {} MiB of memory: {}", bytes >> 20, std::generic_category().message(errno));
  }
  madvise(address, bytes, huge_pages ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  return static_cast<std::byte*>(address);
}

void free_memory(std::byte* data, size_t bytes) { munmap(data, bytes); }

void trim_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace sluice::os
