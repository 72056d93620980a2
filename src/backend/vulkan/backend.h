#pragma once

#include "backend/devices.h"
#include "backend/host_products.h"

namespace sluice::vulkan {

// Each device, or one entry that says why there is none.
std::vector<DeviceListing> list_devices();
std::unique_ptr<Backend> open(int index, const BackendOptions& options, HostProductsMaker make_host_products);

}  // namespace sluice::vulkan
