#pragma once

// Which plans the CPU runs, and with what.

#include <string>
#include <vector>

#include "backend/backend.h"
#include "backend/cpu/kernels.h"
#include "plan/plan.h"

namespace sluice::cpu {

// Empty if the plan can run.
void add_refusals(const Plan& plan, Assessment& assessment);

// As `sluice inspect` prints it.
std::string kernel_name(const Kernels& kernels, const Op& op);

}  // namespace sluice::cpu
