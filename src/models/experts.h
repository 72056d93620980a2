#pragma once

// The feed-forward layers of mixtures of experts.

#include <string_view>

#include "models/reader.h"
#include "plan/builder.h"

namespace sluice::models {

struct ExpertLayer {
  ExpertWeights gate;
  ExpertWeights up;
  ExpertWeights down;
};

int expert_count(Reader& model);

// Whether the layer has experts in place of a dense feed-forward.
bool has_experts(const Layer& layer);

// One matrix of every expert, such as ffn_up: from one tensor each, or from one for all of them.
ExpertWeights read_expert_matrices(const Layer& layer, std::string_view name);

// All three. One tensor may also have each expert's gate and then its up.
ExpertLayer read_experts(PlanBuilder& plan, const Layer& layer);

// The experts that a token uses. `renormalize` stands in if the model does not say.
Routing read_routing(Reader& model, bool renormalize);

// The same with the settings of DeepSeek's routers: a scoring function, groups of experts and a scale.
Routing read_grouped_routing(Reader& model, bool renormalize);

// [tokens, 2 * used]: the experts that the layer's router chooses for `in`, and their weights.
Value choose_experts(PlanBuilder& plan, const Layer& layer, const Input& in, Routing routing);

// x + the chosen experts + any shared one, all of norm(x). For a layer without experts, its dense feed-forward.
Value mixed_feed_forward(PlanBuilder& plan, const Layer& layer, Value x, const Routing& routing,
                         std::string_view norm = "ffn_norm");
// The same of any input, with any residual.
Value mixed_feed_forward(PlanBuilder& plan, const Layer& layer, const Input& in, const Routing& routing,
                         std::optional<Value> residual);

}  // namespace sluice::models
