#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/cuda/device/card.h"
#include "backend/host_products.h"

namespace sluice::cuda {

Assessment assess_program(const Card& card, const BackendOptions& options, const Plan& plan, const Limits& limits);
std::unique_ptr<Program> compile_program(const Card& card, const BackendOptions& options, const Plan& plan,
                                         const Limits& limits, const HostProductsMaker& make_products);

}  // namespace sluice::cuda
