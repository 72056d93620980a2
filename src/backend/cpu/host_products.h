#pragma once

#include <memory>

#include "backend/host_products.h"

namespace sluice::cpu {

struct StoredKernels;

std::unique_ptr<HostProducts> make_host_products(const StoredKernels& kernels, int threads);

}  // namespace sluice::cpu
