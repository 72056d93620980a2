#pragma once

#include <memory>

#include "backend/cpu/ops.h"

namespace sluice::cpu {

MemoryUse memory_use(const Capacity& capacity);

std::unique_ptr<Program> make_program(const Plan& plan, const Limits& limits, const Kernels& kernels, ThreadPool& pool);

}  // namespace sluice::cpu
