#pragma once

// The parts that families share.

#include <vector>

#include "models/reader.h"
#include "plan/builder.h"

namespace sluice::models {

constexpr int kMaxHeads = 4096;
constexpr int kMaxHeadSize = 4096;
// The sliding window that transformers gives Mistral and Qwen if their config.json names none.
constexpr int kUsualWindow = 4096;

Heads read_heads(Reader& model);
void require_causal(Reader& model);

// What each layer's cache keeps. The window covers the layers that the model's pattern marks, or else those from
// `first_layer` on. `default_window` stands in if the model does not mention one.
std::vector<Retention> sliding_windows(Reader& model, int default_window = 0, int first_layer = 0);

// The same, for models whose config.json has a window that use_sliding_window must switch on.
std::vector<Retention> switched_sliding_windows(Reader& model);

// The same, for models in which by default all but every `period`th layer slide.
std::vector<Retention> periodic_sliding_windows(Reader& model, int period);

// [tokens, width], with the rows of any images in their places.
Value embed_tokens(PlanBuilder& plan, Reader& model, float scale = 1);

// Visibility::Image, if the model has a tower that asks for it.
Visibility image_visibility(const Reader& model);

Projection head_projection(const Layer& layer, std::string_view name, int heads, int size);

// The Q, K and V projections, from three matrices or from one that has them in that order.
std::vector<Projection> qkv_projections(const Layer& layer, const Heads& heads);

// A view of `count` rows from `first` on.
Projection rows_of(const Projection& whole, int64_t first, int64_t count);

// The matrix as `parts` of equal height.
std::vector<Weight> split_rows(const Weight& weight, int parts);

// A copy whose rows are the columns first, first + step and so on. That of a quantized weight is F32.
Weight transposed(PlanBuilder& plan, const Weight& weight, int first = 0, int step = 1);

void require_silu(Reader& model);

// x + output(attention(qkv(norm(x)))), which is all of a Llama layer's first half.
struct AttentionLayer {
  Heads heads;
  Rope rope;
  Retention retention;
  HeadNorms norms;
  float scale = 0;  // of the scores; 0: 1 / sqrt(head size)
};
Value self_attention(PlanBuilder& plan, const Layer& layer, Value x, AttentionLayer attention);

// The layer's norms of each query head and each key head.
HeadNorms head_norms(const Layer& layer);

Norm unweighted_norm(Reader& model, int size);

// Llama's converter to GGUF reorders the rows of Q and K, which brings each of RoPE's pairs together.
Rope::Pairing reordered_pairing(const Reader& model);

// A convolution's weights as [taps][channels].
std::vector<std::vector<float>> read_taps(const Layer& layer, std::string_view name, std::string_view count_key);

// x + down(silu(gate(norm(x))) * up(norm(x)))
Value gated_feed_forward(PlanBuilder& plan, const Layer& layer, Value x, std::string_view norm = "ffn_norm");
// residual + down(silu(gate(in)) * up(in))
Value gated_feed_forward(PlanBuilder& plan, const Layer& layer, const Input& in, std::optional<Value> residual);

// A model with no output matrix uses its embeddings.
Projection output_projection(Reader& model);

// [outputs, vocabulary]
Value output_head(PlanBuilder& plan, Reader& model, Value x);
Value output_head(PlanBuilder& plan, Reader& model, Value x, Norm norm);

}  // namespace sluice::models
