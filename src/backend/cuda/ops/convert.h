#pragma once

// Between floats and 16-bit operands, for a value whose op computes it in one and whose readers need the other.

#include "backend/cuda/device/runtime.h"
#include "backend/cuda/ops/kv.h"
#include "backend/cuda/ops/view.h"

namespace sluice::cuda {

struct ConvertArgs {
  View operand;
  ElementType element = ElementType::F16;
  float* floats = nullptr;  // [tokens][operand.width]
  int tokens = 0;
};

// Undoes the operand's scales.
void operand_to_floats(const Queue& queue, const ConvertArgs& args);
// For an operand without scales.
void floats_to_operand(const Queue& queue, const ConvertArgs& args);

}  // namespace sluice::cuda
