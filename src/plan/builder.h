#pragma once

#include <functional>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "plan/plan.h"

namespace sluice {

// Where one layer's keys and values live.
struct KvViews {
  CacheView keys;
  CacheView values;
};

// Queries that are ready to attend, with what they attend to.
struct Queries {
  Value value;
  Heads heads;
  KvViews cache;
};

struct LinearOptions {
  std::optional<Value> residual;
  Activation activation = Activation::Identity;  // before the residual
};

struct ExpertOptions {
  std::optional<Value> residual;
  Gating gating;
};

struct SpreadOptions {
  std::optional<Value> gates;
  float gain = 1;
  std::optional<Value> residual;
};

struct HeadNorms {
  std::optional<Norm> query;
  std::optional<Norm> key;
  std::optional<Norm> value;
};

struct AttentionOptions {
  float scale = 0;  // 0: 1 / sqrt(head size)
  float softcap = 0;
  std::vector<float> sinks;
  Visibility visibility = Visibility::Causal;
  std::optional<ChosenBlocks> blocks;
};

struct ConvolutionOptions {
  std::vector<float> bias;
  Activation activation = Activation::Silu;
};

// Appends ops to a plan. Shapes come from downloaded files, so a mismatch is an Error that names the weight.
class PlanBuilder {
 public:
  explicit PlanBuilder(Format key_format = Format::F16, Format value_format = Format::F16)
      : key_format_(key_format), value_format_(value_format) {}

  // Declares a slot for keys and one for values.
  KvViews kv_cache(const Heads& heads, Retention retention = {});
  // Declares its slot.
  Indexer indexer(int heads, int size, int block);

  // Gives a rearranged weight bytes that live as long as the plan.
  Weight own(Weight weight, std::vector<std::byte> bytes);
  // A copy of those columns. Where the cut would go through a block, they become F32.
  Weight columns_of(const Weight& weight, int64_t first, int64_t count);
  int width(Value value) const { return plan_[value].width; }

  Value embed(Weight table, float scale = 1);
  Value add_embedding(Value residual, Weight table, Embed::Index index);
  // Declares its slot.
  Value ngram_embed(NgramHash hash, std::vector<Weight> table);
  // The product that takes the result applies a plain norm. Any other becomes a Combine.
  Input norm(Value in, Norm norm);
  Value linear(Input in, std::vector<Projection> parts, LinearOptions options = {});
  // weight * the two inputs side by side
  Value linear_of_joined(Input first, Input second, const Weight& weight);
  Value gated_linear(Input in, Weight gate, Weight up, Gating gating = {});
  Value head_linear(Value in, std::vector<Weight> matrices);
  // `columns` is the width of the result; 0: that of `in`.
  Value combine(Value in, Combination combination, int columns = 0);
  Value mix_streams(Value in, Value gates, int streams);
  Value spread_streams(Value in, int streams, SpreadOptions options = {});
  Value match_streams(Value first, Value second, int streams);
  Value route(Value logits, Routing routing);
  // `gate` may be empty.
  Value experts(Input in, Value routes, ExpertWeights gate, ExpertWeights up, ExpertWeights down,
                ExpertOptions options = {});
  Queries rope_and_store(Value qkv, const Heads& heads, Rope rope, KvViews cache, HeadNorms norms = {});
  // For a layer that attends to an earlier one's cache.
  Queries rope_queries(Value queries, const Heads& heads, Rope rope, KvViews cache, std::optional<Norm> norm);
  // Declares its slot. The values are the normalised part of the latent.
  Queries rope_and_store_latent(Value queries, Value latent, Norm norm, Rope rope);
  Value store_block_keys(Value in, const Indexer& indexer, Norm query_norm, Norm key_norm, Rope rope);
  ChosenBlocks select_blocks(Value queries, const Indexer& indexer, int count);
  // The window is that of the cache's retention.
  Value attention(const Queries& queries, AttentionOptions options = {});
  // These four declare their slots.
  Value short_convolution(Value in, std::vector<std::vector<float>> taps, ConvolutionOptions options = {});
  // Each token gets the row of the token before it, and the first gets zeros.
  Value previous_row(Value in);
  Value gated_delta(Value qkv, Value gates, const DeltaHeads& heads, std::vector<float> decay_rates);
  Value selective_scan(Value in, Value steps, const ScanHeads& heads, std::vector<float> decay_rates,
                       std::vector<float> skips);
  // Its `out` is set here.
  Value block_convolution(BlockConvolution op);
  Value candidates(Value logits, int count, std::optional<Value> extra = {});
  Value select_rows(Value in);
  Value pool(Value in, Pool::Kind kind);

  // The ops between these two calls are one of the model's layers.
  void begin_layer();
  void end_layer();
  // For a drafter that reads a finished text pass. The ops that `add` appends go to the end of that layer, whose result
  // it is given, or else to where the pass still has the rows of all tokens.
  void extend_layer(int layer, const std::function<void(Value)>& add);
  void insert_before_selection(const std::function<void()>& add);
  // Lets Draft steps leave out rare tokens, if the vocabulary is large. `logits` is the result of a Linear of one part.
  void allow_shortlists(Value logits);

  // Declares a port, for rows that one pass emits and another is fed.
  int port(int width);
  Value feed(int port);
  void emit(Value in, int port);

  // Gives the rows of the text's images their `part`: the first replaces `x`, and a later one is added to it. In any
  // other pass this is `x`.
  Value splice(Value x, int part = 0);
  // Goes on from a finished plan. The rest are for that pass.
  static PlanBuilder begin_image_pass(Plan plan);
  // Some of the columns that the host brings for each patch.
  Value patches(int first_column, int columns);
  // All layers take turns with the same two slots.
  KvViews tile_cache(const Heads& heads);
  // Overwrites `in`.
  Value activate(Value in, Activation activation);
  Value merge(Value in, int group);
  Value clamp(Value in, Bounds bounds);
  // The values side by side, each within its bounds.
  Value join(const std::vector<std::pair<Value, Bounds>>& parts);
  void deliver(Value in, int part = 0);

  // Ends the pass with a Sample op, and begins a drafting head's.
  void begin_draft_pass(Value logits);
  // Ends the plan with a Sample op.
  Plan finish(Value logits) &&;
  // Ends the plan by giving the host each output's row.
  Plan finish_with_vectors(Value vectors) &&;
  // Ends the plan, whose last pass has delivered rows for each of the text's splices.
  Plan finish_with_image(int most_rows, bool bidirectional) &&;

 private:
  // Far above any model's vocabulary, and low enough that sums of widths fit an int.
  static constexpr int64_t kMaxWidth = 1 << 24;

  int next_op() const { return static_cast<int>(plan_.ops.size()); }
  void end_pass(Op ending, Value in);
  Plan checked_plan();
  Value add_value(int64_t width, ValueInfo::Rows rows);
  CacheView add_slot(const Heads& heads, Format format, Retention retention);
  void move_ops(int first, int to);
  Queries add_rope(RopeAndStore op);
  void check_columns(const Weight& weight, Value in) const;
  void check_residual(const Weight& weight, int64_t width, std::optional<Value> residual) const;

  Format key_format_;
  Format value_format_;
  std::map<std::pair<const std::byte*, int64_t>, Weight> cut_weights_;  // by the whole and the first column
  std::optional<KvViews> tile_cache_;
  Pass pass_;
  Plan plan_;
};

}  // namespace sluice
