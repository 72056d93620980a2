#include "backend/cuda/lowering.h"

#include "backend/cuda/ops/convert.h"

namespace sluice::cuda {

OperandResult::OperandResult(Activations& activations, Value value, ElementType element)
    : value_(activations[value]), element_(element) {
  if (!value_.is_operand) scratch_ = activations.scratch_operand(Scratch::Result, value_.width, value_.extent);
}

Stage OperandResult::deliver(Stage stage) const {
  if (value_.is_operand) return stage;
  return {{stage.kernels.prompt + ", to floats", stage.kernels.generated + ", to floats"},
          [compute = std::move(stage.launch), from = scratch_, to = value_, element = element_](const Batch& batch) {
            compute(batch);
            operand_to_floats(batch.queue, {from.view(batch), element, to.floats(), to.rows(batch)});
          }};
}

}  // namespace sluice::cuda
