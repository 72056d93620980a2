// BERT (arXiv 1810.04805): an encoder, in which every token sees the whole text. Positions are learned, each norm
// follows its residual, and the feed-forward has no gate.

#include "models/blocks.h"
#include "models/family.h"

namespace sluice::models {
namespace {

void require_plain_encoder(Reader& model) {
  model.ignore("rope.scaling.type");  // every folder gets one
  if (model.get("attention.causal", false)) model.refuse("attention.causal", "sluice runs bert only as an encoder");
  if (model.get<std::string>("position_embedding_type", "absolute") != "absolute") {
    model.refuse("position_embedding_type", "sluice's bert has only absolute positions");
  }
}

Activation read_activation(Reader& model) {
  const auto name = model.get<std::string>("feed_forward_activation", "gelu");
  if (name == "gelu") return Activation::GeluErf;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh") return Activation::Gelu;
  model.refuse("feed_forward_activation", "sluice's bert has only GELU");
}

Value layer_norm(PlanBuilder& plan, const Weights& weights, std::string_view name, Value x) {
  const float epsilon = weights.model().positive("attention.layer_norm_epsilon");
  return plan.combine(x, {.norm = Norm{weights.vector(name), epsilon, Norm::Kind::Layer, weights.biases(name)}});
}

// [tokens, width]
Value embed(PlanBuilder& plan, Reader& model) {
  const Weights top = model.top();
  const Weight positions = top.matrix("position_embd");
  model.expect("context_length", positions.rows, positions.name);
  Value x = embed_tokens(plan, model);
  x = plan.add_embedding(x, top.matrix("token_types"), Embed::Index::Segment);
  x = plan.add_embedding(x, positions, Embed::Index::Position);
  return layer_norm(plan, top, "token_embd_norm", x);
}

// [outputs, 1]
Value score(PlanBuilder& plan, Reader& model, Value x) {
  const Weights top = model.top();
  require(top.has("cls.output"), "the model has no classifier, so it cannot rerank");
  require(top.has("cls"),
          "the model lacks its pooler, which llama.cpp's converter leaves out, and its scores would be wrong without "
          "it; load the cross-encoder's own folder or repository");
  const Projection classifier = top.projection("cls.output");
  require(classifier.weight.rows == 1, "the model is a classifier with {} labels, and a reranker has one",
          classifier.weight.rows);
  require(top.matrix("token_types").rows >= 2, "the model has one token type, and a pair of texts needs two");
  model.ignore("classifier.output_labels");
  const Value first = plan.pool(x, Pool::Kind::First);  // [outputs, width]
  return plan.linear({plan.linear({first}, {top.projection("cls")}, {.activation = Activation::Tanh})}, {classifier});
}

Value forward(PlanBuilder& plan, Reader& model) {
  require_plain_encoder(model);
  require(model.embedding().has_value(),
          "the model is an encoder whose files do not say how to pool a text; give --pooling mean or --pooling cls");
  const int head_count = model.count("attention.head_count", kMaxHeads);
  const Heads heads{head_count, head_count, model.width() / head_count};
  const Activation activation = read_activation(model);

  Value x = embed(plan, model);
  for (const Layer& layer : model.layers(plan)) {
    const Value qkv = plan.linear({x}, qkv_projections(layer, heads));  // [tokens, 3 * width]
    const Queries queries = plan.rope_and_store(qkv, heads, Rope{}, plan.kv_cache(heads));
    const Value attended = plan.attention(queries, {.visibility = Visibility::Run});
    x = plan.linear({attended}, {layer.projection("attn_output")}, {.residual = x});
    x = layer_norm(plan, layer, "attn_output_norm", x);

    const Value hidden = plan.linear({x}, {layer.projection("ffn_up")}, {.activation = activation});
    model.expect("feed_forward_length", plan.width(hidden), "the weights");
    x = plan.linear({hidden}, {layer.projection("ffn_down")}, {.residual = x});
    x = layer_norm(plan, layer, "layer_output_norm", x);
  }

  const Pooling pooling = model.embedding()->pooling;
  if (pooling == Pooling::Rank) return score(plan, model, x);
  model.top().ignore("cls");                                            // sentence-transformers does not use the pooler
  if (pooling == Pooling::Mean) return plan.pool(x, Pool::Kind::Mean);  // [outputs, width]
  return plan.pool(x, pooling == Pooling::First ? Pool::Kind::First : Pool::Kind::Last);
}

}  // namespace

Family bert() {
  return {
      .architectures = {{"bert", {"bert"}}},
      .forward = forward,
      .may_embed = true,
      .folder = {.wrapper = "bert.",
                 .layers = "encoder.layer.",
                 .weights = {{"embeddings.word_embeddings", "token_embd"},
                             {"embeddings.position_embeddings", "position_embd"},
                             {"embeddings.token_type_embeddings", "token_types"},
                             {"embeddings.LayerNorm", "token_embd_norm"},
                             {"embeddings.LayerNorm.gamma", "token_embd_norm.weight"},
                             {"embeddings.LayerNorm.beta", "token_embd_norm.bias"},
                             {"pooler.dense", "cls"},
                             {"classifier", "cls.output"}},
                 .layer_weights = {{"attention.self.query", "attn_q"},
                                   {"attention.self.key", "attn_k"},
                                   {"attention.self.value", "attn_v"},
                                   {"attention.output.dense", "attn_output"},
                                   {"attention.output.LayerNorm", "attn_output_norm"},
                                   {"attention.output.LayerNorm.gamma", "attn_output_norm.weight"},
                                   {"attention.output.LayerNorm.beta", "attn_output_norm.bias"},
                                   {"intermediate.dense", "ffn_up"},
                                   {"output.dense", "ffn_down"},
                                   {"output.LayerNorm", "layer_output_norm"},
                                   {"output.LayerNorm.gamma", "layer_output_norm.weight"},
                                   {"output.LayerNorm.beta", "layer_output_norm.bias"}},
                 // Two buffers that older files store, and the heads that only pre-training uses.
                 .unread = {"embeddings.position_ids", "embeddings.token_type_ids", "cls.predictions.",
                            "cls.seq_relationship."},
                 .settings = {{"layer_norm_eps", "attention.layer_norm_epsilon"},
                              {"is_decoder", "attention.causal"},
                              {"position_embedding_type", "position_embedding_type"}},
                 .defaults = {{"layer_norm_eps", 1e-12}, {"max_position_embeddings", int64_t{512}}}},
  };
}

}  // namespace sluice::models
