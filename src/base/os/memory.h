#pragma once

#include <cstddef>

namespace sluice::os {

// Zeroed memory that takes no room until it is written.
std::byte* reserve_memory(size_t bytes, bool huge_pages);
void free_memory(std::byte* data, size_t bytes);

// Gives back to the system what the allocator holds on to after it was freed.
void trim_heap();

}  // namespace sluice::os
