#include "backend/cpu/memory.h"

#include <algorithm>
#include <string>

#include "base/os/memory.h"

namespace sluice::cpu {

Region::Region(int64_t bytes, Pages pages)
    : bytes_(std::max<int64_t>(bytes, 1)), data_(os::reserve_memory(bytes_, pages == Pages::Huge)) {}

Region::~Region() { os::free_memory(data_, bytes_); }

}  // namespace sluice::cpu
