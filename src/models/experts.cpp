#include "models/experts.h"

#include <algorithm>

#include "models/blocks.h"

namespace sluice::models {
namespace {

constexpr int kMaxExperts = 4096;

// Each expert's share of a tensor, with its factor if the tensor has one for each.
std::vector<Weight> split_experts(const Layer& layer, const std::string& name) {
  std::vector<Weight> matrices = split_rows(layer.matrix(name), expert_count(layer.model()));
  const std::vector<float> scales = layer.scales(name);
  if (scales.size() <= 1) return matrices;
  require(scales.size() == matrices.size(), "weight {} has {} experts, but {} scales", matrices.front().name,
          matrices.size(), scales.size());
  for (size_t expert = 0; expert < matrices.size(); ++expert) matrices[expert].scale = scales[expert];
  return matrices;
}

Value shared_hidden_layer(PlanBuilder& plan, const Layer& layer, const Input& in, std::optional<Value> share) {
  const Weight gate = layer.matrix("ffn_gate_shexp");
  layer.model().expect("expert_shared_feed_forward_length", gate.rows, gate.name);
  layer.model().ignore("expert_shared_count");                                     // they are stored as one
  const Value hidden = plan.gated_linear(in, gate, layer.matrix("ffn_up_shexp"));  // [tokens, shared length]
  return share ? plan.combine(hidden, {.gate = share, .gating = {Activation::Sigmoid}}) : hidden;
}

}  // namespace

int expert_count(Reader& model) { return model.count("expert_count", kMaxExperts); }

bool has_experts(const Layer& layer) { return layer.has("ffn_gate_inp"); }

ExpertWeights read_expert_matrices(const Layer& layer, std::string_view name) {
  const std::string stacked = fmt::format("{}_exps", name);
  if (!layer.has(fmt::format("{}.0", name))) return {split_experts(layer, stacked), layer.biases(stacked)};
  ExpertWeights weights;
  for (int expert = 0, count = expert_count(layer.model()); expert < count; ++expert) {
    weights.matrices.push_back(layer.matrix(fmt::format("{}.{}", name, expert)));
  }
  return weights;
}

ExpertLayer read_experts(PlanBuilder& plan, const Layer& layer) {
  Reader& model = layer.model();
  ExpertLayer experts{.down = read_expert_matrices(layer, "ffn_down")};
  if (layer.has("ffn_gate_up_exps")) {
    // Qwen3-VL's published folders have each expert's outputs as columns. As in transformers, the shapes tell.
    const auto upright = [&](const Weight& matrix, int64_t side_of_the_stream) {
      return model.is_folder() && side_of_the_stream != model.width() ? transposed(plan, matrix) : matrix;
    };
    for (Weight& down : experts.down.matrices) down = upright(down, down.rows);
    for (const Weight& both : split_experts(layer, "ffn_gate_up_exps")) {
      const std::vector<Weight> halves = split_rows(upright(both, both.columns), 2);
      experts.gate.matrices.push_back(halves[0]);
      experts.up.matrices.push_back(halves[1]);
    }
  } else {
    experts.gate = read_expert_matrices(layer, "ffn_gate");
    experts.up = read_expert_matrices(layer, "ffn_up");
  }
  const Weight& gate = experts.gate.matrices.front();
  model.expect("expert_feed_forward_length", gate.rows, gate.name);
  model.ignore("feed_forward_length");  // of the dense layers, which there may be none of
  return experts;
}

Routing read_routing(Reader& model, bool renormalize) {
  return {.used = model.count("expert_used_count", expert_count(model)),
          .renormalize = model.get<bool>("expert_weights_norm", renormalize)};
}

Routing read_grouped_routing(Reader& model, bool renormalize) {
  constexpr int kSoftmax = 1;
  constexpr int kSigmoid = 2;
  // Not all files name the function. A selection bias is trained only with the sigmoid.
  const auto is_bias = [](const auto& named) { return named.first.ends_with(".exp_probs_b.bias"); };
  const int scoring = model.get<int>("expert_gating_func", 0);
  if (scoring < 0 || scoring > kSigmoid) {
    model.refuse("expert_gating_func", "sluice implements softmax (1) and sigmoid (2)");
  }
  const bool is_sigmoid = scoring == kSigmoid || (scoring != kSoftmax && std::ranges::any_of(model.tensors(), is_bias));

  Routing routing = read_routing(model, renormalize);
  routing.scoring = is_sigmoid ? Routing::Scoring::Sigmoid : Routing::Scoring::Softmax;
  routing.scale = model.positive("expert_weights_scale", 1);
  const int groups = model.get<int>("expert_group_count", 1);
  const int groups_used = model.get<int>("expert_group_used_count", groups);
  if (groups > 1) {
    routing.groups = groups;
    routing.groups_used = groups_used;
    routing.group_best = is_sigmoid ? 2 : 1;
  }
  return routing;
}

Value choose_experts(PlanBuilder& plan, const Layer& layer, const Input& in, Routing routing) {
  routing.selection_bias = layer.biases("exp_probs_b");
  const Value logits = plan.linear(in, {layer.projection("ffn_gate_inp")});  // [tokens, experts]
  return plan.route(logits, std::move(routing));
}

Value mixed_feed_forward(PlanBuilder& plan, const Layer& layer, Value x, const Routing& routing,
                         std::string_view norm) {
  return mixed_feed_forward(plan, layer, plan.norm(x, layer.norm(norm)), routing, x);
}

Value mixed_feed_forward(PlanBuilder& plan, const Layer& layer, const Input& in, const Routing& routing,
                         std::optional<Value> residual) {
  if (!has_experts(layer)) return gated_feed_forward(plan, layer, in, residual);
  require_silu(layer.model());
  std::optional<Value> share;
  if (layer.has("ffn_gate_inp_shexp")) share = plan.linear(in, {{layer.matrix("ffn_gate_inp_shexp")}});  // [tokens, 1]
  const Value routes = choose_experts(plan, layer, in, routing);
  // The shared expert reads the stream before the others add to it.
  const auto shared =
      layer.has("ffn_gate_shexp") ? std::optional(shared_hidden_layer(plan, layer, in, share)) : std::nullopt;
  auto [gate, up, down] = read_experts(plan, layer);
  const Value x = plan.experts(in, routes, std::move(gate), std::move(up), std::move(down), {.residual = residual});
  return shared ? plan.linear({*shared}, {{layer.matrix("ffn_down_shexp")}}, {.residual = x}) : x;
}

}  // namespace sluice::models
