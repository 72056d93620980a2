#pragma once

#include <memory>
#include <vector>

#include "backend/devices.h"
#include "backend/host_products.h"

namespace sluice::cuda {

// When no card can be seen at all, one entry named "cuda" says why.
std::vector<DeviceListing> list_devices();
std::unique_ptr<Backend> open(int index, const BackendOptions& options, HostProductsMaker make_products);

}  // namespace sluice::cuda
