#include "backend/cpu/memory.h"

#include <sys/mman.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <string>
#include <system_error>

#include "base/error.h"

namespace sluice::cpu {

Region::Region(int64_t bytes, Pages pages) : bytes_(std::max<int64_t>(bytes, 1)) {
  void* address = mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) {
    fail("cannot reserve {} MiB of memory: {}", bytes >> 20, std::generic_category().message(errno));
  }
  madvise(address, bytes_, pages == Pages::Huge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  data_ = static_cast<std::byte*>(address);
}

Region::~Region() { munmap(data_, bytes_); }

FileMappings::FileMappings() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    uintptr_t begin = 0;
    uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::string ignored;
    uint64_t inode = 0;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions >> ignored >> ignored >> std::dec >>
        inode;
    if (inode != 0 && permissions.starts_with("r--")) ranges_.emplace_back(begin, end);
  }
}

void FileMappings::release(const std::byte* data, int64_t bytes) const {
  // Reading one page of a file may map this much around it.
  constexpr uintptr_t kFaultAround = 2 << 20;
  const auto address = reinterpret_cast<uintptr_t>(data);
  for (const auto& [begin, end] : ranges_) {
    if (address < begin || address >= end) continue;
    const uintptr_t first = std::max(begin, round_down(address, kFaultAround));
    const uintptr_t last = std::min(end, round_up(address + bytes, kFaultAround));
    madvise(const_cast<std::byte*>(data) - (address - first), last - first, MADV_DONTNEED);
  }
}

void FileMappings::release_file(const std::byte* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  for (const auto& [begin, end] : ranges_) {
    if (address >= begin && address < end) release(data - (address - begin), static_cast<int64_t>(end - begin));
  }
}

}  // namespace sluice::cpu
