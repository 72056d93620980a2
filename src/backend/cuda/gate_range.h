#pragma once

#include "backend/cuda/ops/gate_scales.h"
#include "backend/cuda/product.h"

namespace sluice::cuda {

// Keeps what a product's epilogue gates within F16's range. Most layers have one scale, from a bound that no input can
// exceed. Outlying weights or norms can put that bound so far above ordinary values that they would underflow. Then
// each token has a scale of its own, from the length of its row, which one more kernel finds before the product.
class GateRange {
 public:
  GateRange() = default;
  // `matrix` is interleaved. `room` has two floats for each of the `lines` that the product can have.
  GateRange(Lowering& lowering, const ProductInput& in, const Input& input, const Matrix& matrix, int experts,
            float* room, int64_t lines);

  // Of the whole operand.
  float scale() const { return scale_; }
  // For Epilogue::gated_scales, and what undoes them. Both are null if scale() is all.
  const float* token_scales() const { return args_.scales; }
  float* inverses() const { return args_.inverses; }

  // Before the product. For experts, `lines` has each token's `copies` lines.
  void prepare(const Queue& queue, int tokens, const int32_t* lines = nullptr, int copies = 1) const;

 private:
  float scale_ = 1;
  GateScalesArgs args_;
};

}  // namespace sluice::cuda
