#include "backend/cpu/memory.h"

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>

#include "base/os/file.h"
#include "base/os/memory.h"

namespace sluice::cpu {

Region::Region(int64_t bytes, Pages pages)
    : bytes_(std::max<int64_t>(bytes, 1)), data_(os::reserve_memory(bytes_, pages == Pages::Huge)) {}

Region::~Region() { os::free_memory(data_, bytes_); }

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
  const auto address = reinterpret_cast<uintptr_t>(data);
  for (const auto& [begin, end] : ranges_) {
    if (address < begin || address >= end) continue;
    os::release_pages({data - (address - begin), end - begin}, {data, static_cast<size_t>(bytes)});
  }
}

void FileMappings::release_file(const std::byte* data) const {
  const auto address = reinterpret_cast<uintptr_t>(data);
  for (const auto& [begin, end] : ranges_) {
    if (address >= begin && address < end) release(data - (address - begin), static_cast<int64_t>(end - begin));
  }
}

}  // namespace sluice::cpu
