#pragma once

#include <memory>

#include "backend/devices.h"
#include "backend/host_products.h"

namespace sluice::cpu {

DeviceListing listing();
std::unique_ptr<Backend> open(const BackendOptions& options);
// For a GPU that keeps weights in the host's memory.
HostProductsMaker products_maker(const BackendOptions& options);

}  // namespace sluice::cpu
