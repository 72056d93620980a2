// gpt-oss (arXiv 2508.10925): attention with sinks that slides in every other layer, and experts with a clamped gate.

#include <cstring>

#include "checkpoint/level_blocks.h"
#include "models/blocks.h"
#include "models/experts.h"
#include "models/family.h"
#include "models/rope.h"

namespace sluice::models {
namespace {

// Rows first, first + step and so on of a folder's MXFP4 matrix, which keeps its blocks' exponents apart and has
// neighbouring weights in each byte.
Weight joined_mxfp4(PlanBuilder& plan, const Tensor& codes, const Tensor& exponents, int first, int step) {
  using Block = blocks::MXFP4;
  constexpr int kBytes = Block::kWeights / 2;
  require(codes.columns == kBytes && codes.rows == exponents.rows * exponents.columns && exponents.rows % step == 0,
          "weight {} does not fit {}", codes.source_name, exponents.source_name);
  const Weight weight{codes.source_name, Format::MXFP4, exponents.rows / step, exponents.columns * Block::kWeights};
  std::vector<std::byte> bytes(weight.bytes());
  for (int64_t index = 0; index < weight.rows * exponents.columns; ++index) {
    const int64_t source = (first + index / exponents.columns * step) * exponents.columns + index % exponents.columns;
    const auto code = [&](int i) {
      return std::to_integer<int>(codes.data[source * kBytes + i / 2]) >> (i % 2 * 4) & 15;
    };
    Block block{.exponent = std::to_integer<uint8_t>(exponents.data[source])};
    for (int i = 0; i < kBytes; ++i) block.low[i] = static_cast<uint8_t>(code(i) | code(i + kBytes) << 4);
    std::memcpy(&bytes[index * sizeof block], &block, sizeof block);
  }
  return plan.own(weight, std::move(bytes));
}

// Outputs first, first + step and so on of each expert. Unless they are packed, a folder stores them as columns.
std::vector<Weight> folder_matrices(PlanBuilder& plan, const Layer& layer, const std::string& name, int first,
                                    int step) {
  const int count = expert_count(layer.model());
  const Tensor* codes = layer.bytes(name + ".blocks");
  const Tensor* exponents = layer.bytes(name + ".scales");
  if (codes != nullptr && exponents != nullptr)
    return split_rows(joined_mxfp4(plan, *codes, *exponents, first, step), count);
  std::vector<Weight> matrices = split_rows(layer.matrix(name), count);
  for (Weight& matrix : matrices) matrix = transposed(plan, matrix, first, step);
  return matrices;
}

// The gate's outputs and the up's take turns.
ExpertLayer read_folder_experts(PlanBuilder& plan, const Layer& layer) {
  layer.model().ignore("feed_forward_length");
  ExpertLayer experts{.gate = {folder_matrices(plan, layer, "ffn_gate_up_exps", 0, 2)},
                      .up = {folder_matrices(plan, layer, "ffn_gate_up_exps", 1, 2)},
                      .down = {folder_matrices(plan, layer, "ffn_down_exps", 0, 1), layer.biases("ffn_down_exps")}};
  const std::vector<float> biases = layer.biases("ffn_gate_up_exps");
  for (size_t i = 0; i < biases.size(); ++i) (i % 2 == 0 ? experts.gate : experts.up).bias.push_back(biases[i]);
  return experts;
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_silu(model);
  const Heads heads = read_heads(model);
  const Rope rope = read_rope(model, heads, Rope::Pairing::HalfSplit, {.base = 150000, .rounds_yarn_ramp = false});
  const std::vector<Retention> windows = periodic_sliding_windows(model, 2);
  const Routing routing = read_routing(model, true);
  const Gating gating = Gating::clamped_silu(model.config("swiglu_alpha", 1.702F), model.config("swiglu_limit", 7.0F));

  Value x = embed_tokens(plan, model);  // [tokens, width]
  for (const Layer& layer : model.layers(plan)) {
    const Input normed = plan.norm(x, layer.norm("attn_norm"));
    const Value qkv = plan.linear(normed, qkv_projections(layer, heads));  // [tokens, (queries + 2 * kv) * size]
    const Queries queries = plan.rope_and_store(qkv, heads, rope, plan.kv_cache(heads, windows[layer.index]));
    const Value mixed = plan.attention(queries, {.sinks = layer.vector("attn_sinks")});  // [tokens, queries * size]
    x = plan.linear({mixed}, {layer.projection("attn_output")}, {.residual = x});        // [tokens, width]

    const Input in = plan.norm(x, layer.norm("post_attention_norm"));
    const Value routes = choose_experts(plan, layer, in, routing);  // [tokens, 2 * used]
    auto [gate, up, down] = model.is_folder() ? read_folder_experts(plan, layer) : read_experts(plan, layer);
    x = plan.experts(in, routes, std::move(gate), std::move(up), std::move(down), {.residual = x, .gating = gating});
  }
  return output_head(plan, model, x);  // [outputs, vocabulary]
}

}  // namespace

Family gpt_oss() {
  return {
      .architectures = {{"gpt-oss", {"gpt_oss"}}},
      .forward = forward,
      .may_have_experts = true,
      .folder = {.layer_weights = {{"post_attention_layernorm", "post_attention_norm"},
                                   {"self_attn.sinks", "attn_sinks.weight"},
                                   {"mlp.router", "ffn_gate_inp"},
                                   {"mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias"},
                                   {"mlp.experts.gate_up_proj_blocks", "ffn_gate_up_exps.blocks"},
                                   {"mlp.experts.gate_up_proj_scales", "ffn_gate_up_exps.scales"},
                                   {"mlp.experts.down_proj_bias", "ffn_down_exps.bias"},
                                   {"mlp.experts.down_proj_blocks", "ffn_down_exps.blocks"},
                                   {"mlp.experts.down_proj_scales", "ffn_down_exps.scales"}},
                 .defaults = {{"rms_norm_eps", 1e-5}, {"sliding_window", 128}},
                 .quantization = "mxfp4"},
  };
}

}  // namespace sluice::models
