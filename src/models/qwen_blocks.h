#pragma once

// What Qwen's families have in common from Qwen3-Next on.

#include <vector>

#include "models/reader.h"
#include "plan/builder.h"

namespace sluice::models {

struct AttentionWeights {
  std::vector<Projection> qkv;
  std::vector<Projection> gates;  // of each head's result
};

AttentionWeights read_gated_attention(const Layer& layer, const Heads& heads);

// A Gated DeltaNet layer (arXiv 2412.06464), up to its output matrix.
Value delta_net(PlanBuilder& plan, const Layer& layer, const Input& in, Activation gate_activation = Activation::Silu);

FolderLayout qwen35_folder();

}  // namespace sluice::models
