#pragma once

// A generated step waits for each kernel's start and end, so some runs of ops share kernels there. Each op is lowered
// on its own first, and leaves in its stage what a fusion needs of it. A prompt keeps the ops' own kernels.

#include <functional>
#include <vector>

#include "backend/cuda/ops/head_linear.h"
#include "backend/cuda/product.h"

namespace sluice::cuda {

// A Linear, several of one input, or a GatedLinear with its gate in the epilogue.
struct DenseProduct {
  ProductInput in;
  ProductKernel kernel;
  Matrix matrix;
  Epilogue epilogue;
  DeviceValue gated;  // where a gate's results go, in a layout that depends on the step

  ProductArgs args(const Batch& batch) const { return in.product(batch, matrix, epilogue_for(batch)); }
  void launch(const Batch& batch) const { in.multiply(batch, kernel, matrix, epilogue_for(batch)); }

  Epilogue epilogue_for(const Batch& batch) const {
    Epilogue own = epilogue;
    if (gated.is_operand) own.gated = gated.operand(batch);
    return own;
  }
};

// A HeadLinear that is one kernel for generated tokens.
struct ProductByHead {
  Matrix matrix;
  HeadLines fixed;
  DeviceValue in;

  HeadLines lines(const Batch& batch) const {
    HeadLines step = fixed;
    step.in = in.view(batch);
    step.tokens = in.rows(batch);
    return step;
  }
};

// Gives a step's arguments of an op that keeps a state.
template <class Args>
using StatefulArgs = std::function<Args(const Batch&)>;

// An Attention with split keys.
struct SplitAttention {
  StatefulArgs<AttentionArgs> args;
  DecodeWorkspace workspace;
  const float* gates = nullptr;  // whose sigmoids multiply the result
  StatefulArgs<RopeArgs> rope;   // if it turns the heads of a step's only token

  void launch(const Batch& batch) const;
};

// How many ops read each value.
std::vector<int> count_readers(const Plan& plan);

// Changes what a stage launches for generated tokens, and the name that `inspect` gives that.
using Launch = std::function<void(const Batch&)>;
void replace_generated(Stage& stage, std::string name, Launch generated);

// Rewrites what `stages` launch for generated tokens.
void fuse_generated_steps(Lowering& lowering, std::vector<Stage>& stages);

}  // namespace sluice::cuda
