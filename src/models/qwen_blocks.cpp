#include "models/qwen_blocks.h"

#include <cmath>

#include "models/blocks.h"

namespace sluice::models {
namespace {

using Projections = std::vector<Projection>;

// Appends rows [first, first + count) of each of the matrix's `groups` equal runs of rows.
void append_from_each(Projections& parts, const Projection& whole, int groups, int64_t first, int64_t count) {
  const int64_t run = whole.weight.rows / groups;
  for (int group = 0; group < groups; ++group) parts.push_back(rows_of(whole, group * run + first, count));
}

struct DeltaInputs {
  Projections qkv;
  Projections gate;
};

DeltaInputs read_delta_inputs(const Layer& layer, const DeltaHeads& heads) {
  const int keys = heads.keys * heads.key_size;
  const int values = heads.values * heads.value_size;
  if (layer.has("attn_qkv_gate")) {
    const Projection merged = head_projection(layer, "attn_qkv_gate", 2, keys + values);
    return {{rows_of(merged, 0, 2 * keys + values)}, {rows_of(merged, 2 * keys + values, values)}};
  }
  if (!layer.has("ssm_in")) return {{layer.projection("attn_qkv")}, {layer.projection("attn_gate")}};

  // Each key head has its query, its key, its values and their gates together.
  const int size = heads.key_size;
  const int share = values / heads.keys;
  const Projection grouped = head_projection(layer, "ssm_in", heads.keys, 2 * (size + share));
  DeltaInputs inputs;
  append_from_each(inputs.qkv, grouped, heads.keys, 0, size);
  append_from_each(inputs.qkv, grouped, heads.keys, size, size);
  append_from_each(inputs.qkv, grouped, heads.keys, 2 * size, share);
  append_from_each(inputs.gate, grouped, heads.keys, 2 * size + share, share);
  return inputs;
}

// Each value head's alpha with its bias, and then each one's beta.
Projections read_delta_gates(const Layer& layer, const DeltaHeads& heads) {
  const std::vector<float> biases = layer.values("ssm_dt.bias");
  if (layer.has("ssm_alpha")) return {{layer.matrix("ssm_alpha"), biases}, {layer.matrix("ssm_beta")}};
  require(std::ssize(biases) == heads.values, "layer {} has {} time-step biases for {} heads", layer.index,
          biases.size(), heads.values);

  // A merged matrix has the betas first: all of them, or in ssm_ba those of one key head at a time.
  const bool is_grouped = layer.has("ssm_ba");
  const int groups = is_grouped ? heads.keys : 1;
  const int share = heads.values / groups;
  const Projection merged{head_projection(layer, is_grouped ? "ssm_ba" : "ssm_beta_alpha", 2, heads.values).weight};
  Projections gates;
  append_from_each(gates, merged, groups, share, share);
  for (int head = 0; head < groups * share; ++head) gates[head / share].bias.push_back(biases[head]);
  append_from_each(gates, merged, groups, 0, share);
  return gates;
}

}  // namespace

AttentionWeights read_gated_attention(const Layer& layer, const Heads& heads) {
  // Each head's query rows are followed by its gate's.
  const Projections stored = qkv_projections(layer, {2 * heads.queries, heads.kv, heads.size});
  AttentionWeights weights;
  append_from_each(weights.qkv, stored[0], heads.queries, 0, heads.size);
  append_from_each(weights.gates, stored[0], heads.queries, heads.size, heads.size);
  weights.qkv.insert(weights.qkv.end(), {stored[1], stored[2]});
  return weights;
}

Value delta_net(PlanBuilder& plan, const Layer& layer, const Input& in, Activation gate_activation) {
  Reader& model = layer.model();
  // The converters of Qwen3.5 reorder its value heads, and those of Qwen3-Next do not.
  const bool usually_tiled = !model.is_folder() && model.architecture() != "qwen3next";
  Norm norm{layer.vector("ssm_norm"), model.epsilon()};  // the one norm that folders store as it is
  const DeltaHeads heads{.keys = model.count("ssm.group_count", kMaxHeads),
                         .values = model.count("ssm.time_step_rank", kMaxHeads),
                         .key_size = model.count("ssm.state_size", kMaxHeadSize),
                         .value_size = static_cast<int>(norm.weight.size()),
                         .tiled = model.get<bool>("ssm.v_head_reordered", usually_tiled)};
  require(heads.value_size <= kMaxHeadSize, "layer {} has value heads of {}; the limit is {}", layer.index,
          heads.value_size, kMaxHeadSize);
  model.expect("ssm.inner_size", int64_t{heads.values} * heads.value_size, "the value heads");
  std::vector<float> rates = layer.values("ssm_a");
  if (model.is_folder()) {
    for (float& rate : rates) rate = -std::exp(rate);
  }

  DeltaInputs inputs = read_delta_inputs(layer, heads);
  const Value qkv = plan.linear(in, std::move(inputs.qkv));  // [tokens, 2 * keys * key_size + values * value_size]
  const Value gates = plan.linear(in, read_delta_gates(layer, heads));  // [tokens, 2 * values]
  const Value gate = plan.linear(in, std::move(inputs.gate));           // [tokens, values * value_size]
  const Value convolved = plan.short_convolution(qkv, read_taps(layer, "ssm_conv1d", "ssm.conv_kernel"));
  const Value mixed = plan.gated_delta(convolved, gates, heads, std::move(rates));  // [tokens, values * value_size]
  return plan.combine(mixed, {.norm = std::move(norm), .gate = gate, .gating = {gate_activation}});
}

FolderLayout qwen35_folder() {
  return {.layer_weights = {{"post_attention_layernorm", "post_attention_norm"},
                            {"linear_attn.in_proj_qkv", "attn_qkv"},
                            {"linear_attn.in_proj_z", "attn_gate"},
                            {"linear_attn.in_proj_qkvz", "ssm_in"},
                            {"linear_attn.in_proj_a", "ssm_alpha"},
                            {"linear_attn.in_proj_b", "ssm_beta"},
                            {"linear_attn.in_proj_ba", "ssm_ba"},
                            {"linear_attn.conv1d", "ssm_conv1d"},
                            {"linear_attn.dt_bias", "ssm_dt.bias"},
                            {"linear_attn.A_log", "ssm_a"},
                            {"linear_attn.norm", "ssm_norm"},
                            {"linear_attn.out_proj", "ssm_out"},
                            {"mlp.shared_expert.gate_proj", "ffn_gate_shexp"},
                            {"mlp.shared_expert.up_proj", "ffn_up_shexp"},
                            {"mlp.shared_expert.down_proj", "ffn_down_shexp"},
                            {"mlp.shared_expert_gate", "ffn_gate_inp_shexp"},
                            {"mtp.fc", "nextn.eh_proj"},
                            {"mtp.pre_fc_norm_embedding", "nextn.enorm"},
                            {"mtp.pre_fc_norm_hidden", "nextn.hnorm"},
                            {"mtp.norm", "nextn.shared_head_norm"}},
          .settings = {{"linear_num_key_heads", "ssm.group_count"},
                       {"linear_num_value_heads", "ssm.time_step_rank"},
                       {"linear_key_head_dim", "ssm.state_size"}},
          .defaults = {{"partial_rotary_factor", 0.25}, {"head_dim", 256}},
          .stores_norms_less_one = true};
}

}  // namespace sluice::models
