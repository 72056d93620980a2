#pragma once

#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "models/embedding.h"
#include "models/family.h"
#include "models/names.h"
#include "plan/ops.h"

namespace sluice {
class Tower;
}

namespace sluice::models {

class Reader;

// The weights whose names share a prefix: a layer's, or with no prefix the model's own. "attn_q" is attn_q.weight.
class Weights {
 public:
  Weights(Reader& model, std::string prefix) : model_(&model), prefix_(std::move(prefix)) {}

  Reader& model() const { return *model_; }
  bool has(std::string_view name) const;
  // With its factor, if there is a NAME.scale of one value.
  Weight matrix(std::string_view name) const;
  // With the bias, if there is one.
  Projection projection(std::string_view name) const;
  std::vector<float> vector(std::string_view name) const;
  // All of a tensor, whatever its shape, by its name with any ending: "ssm_dt.bias".
  std::vector<float> values(std::string_view name) const;
  // A folder's U8 tensor, named likewise. Null if it is absent.
  const Tensor* bytes(std::string_view name) const;
  // All of the bias, whatever its shape. Empty if there is none.
  std::vector<float> biases(std::string_view name) const;
  // All of NAME.scale, likewise.
  std::vector<float> scales(std::string_view name) const;
  Norm norm(std::string_view name) const;
  // Marks a weight, if it is there, as having no effect on this model.
  void ignore(std::string_view name) const;

 private:
  std::vector<float> decoded(const std::string& full_name) const;

  Reader* model_;
  std::string prefix_;
};

struct Layer : Weights {
  int index = 0;
};

// A loop over the model's layers, which tells the plan where each one's ops begin and end.
class LayerLoop {
 public:
  class Iterator {
   public:
    explicit Iterator(const LayerLoop& loop) : loop_(loop) { loop_.plan_.begin_layer(); }

    const Layer& operator*() const { return loop_.layers_[index_]; }
    bool operator==(std::default_sentinel_t /*end*/) const { return index_ == loop_.layers_.size(); }
    void operator++() {
      loop_.plan_.end_layer();
      if (++index_ < loop_.layers_.size()) loop_.plan_.begin_layer();
    }

   private:
    const LayerLoop& loop_;
    size_t index_ = 0;
  };

  // There is at least one layer.
  LayerLoop(PlanBuilder& plan, std::vector<Layer> layers) : plan_(plan), layers_(std::move(layers)) {}

  Iterator begin() const { return Iterator(*this); }
  static std::default_sentinel_t end() { return {}; }

 private:
  PlanBuilder& plan_;
  std::vector<Layer> layers_;
};

// A family's view of a checkpoint, under llama.cpp's names for weights and settings. It notes what was read, so that
// whatever the family passed over can be refused.
class Reader {
 public:
  // `architecture` is one of the family's.
  Reader(const Checkpoint& checkpoint, const Family& family, std::string_view architecture);

  const Checkpoint& checkpoint() const { return checkpoint_; }
  const Family& family() const { return family_; }
  const std::string& architecture() const { return architecture_; }
  bool is_folder() const { return checkpoint_.is_folder(); }
  // None for a model that generates text.
  const std::optional<EmbeddingInfo>& embedding() const { return embedding_; }
  void set_embedding(std::optional<EmbeddingInfo> embedding) { embedding_ = std::move(embedding); }
  // The reader of the checkpoint that has the drafting head, which may be this one. Null if there is to be none.
  Reader* head() const { return head_; }
  void set_head(Reader* head) { head_ = head; }
  // Null if the model is to take no images.
  const Tower* tower() const { return tower_; }
  void set_tower(const Tower* tower) { tower_ = tower; }
  const Settings& settings() const { return contents_.settings; }
  const Tensors& tensors() const { return contents_.tensors; }

  // A key of config.json that GGUF has nothing for. A GGUF file gets the fallback.
  template <class T>
  T config(std::string_view key, T fallback) const {
    return settings().get<T>(fmt::format("config.{}", key), std::move(fallback));
  }

  // Keys leave out the architecture: "block_count" is llama.block_count.
  template <class T>
  std::optional<T> find(std::string_view key) {
    return settings().find<T>(note_setting(key));
  }
  template <class T>
  T get(std::string_view key) {
    return settings().get<T>(note_setting(key));
  }
  template <class T>
  T get(std::string_view key, T fallback) {
    return find<T>(key).value_or(std::move(fallback));
  }
  bool mentions(std::string_view key) const;  // even as null

  // Corrects what a file is known to have wrong.
  void set(std::string_view key, Settings::Entry entry) { contents_.settings.set(full_key(key), std::move(entry)); }

  // From 1 to `limit`. It may be given for each layer, with 0 for the layers that have no use for it.
  int count(std::string_view key, int limit, std::optional<int> fallback = std::nullopt);
  // Above 0.
  float positive(std::string_view key, std::optional<float> fallback = std::nullopt);
  // Above 0, or 0 if the model has none.
  float positive_or_none(std::string_view key);
  // A flag for each layer. None if the setting is absent.
  std::optional<std::vector<int>> layer_flags(std::string_view key);
  // Fails if the setting is there, and no layer has what the weights or the other settings imply.
  void expect(std::string_view key, int64_t implied, std::string_view by);
  // Marks a setting as having no effect on this model.
  void ignore(std::string_view key) { note_setting(key); }
  // Fails with "the model's setting KEY is VALUE; REASON".
  [[noreturn]] void refuse(std::string_view key, std::string_view reason) const;

  Weights top() { return {*this, ""}; }
  int width();
  float epsilon();
  // Both leave out the layers at the end that only draft further tokens.
  int layer_count();
  LayerLoop layers(PlanBuilder& plan);
  // Those layers. Nothing of theirs need be read, and a file may lack their weights.
  std::vector<Layer> drafting_layers();
  Layer layer(int index) { return {{*this, fmt::format("blk.{}.", index)}, index}; }
  Weight take(const std::string& full_name);
  const Tensor* take_bytes(const std::string& full_name, std::string_view type = "U8");

  void require_all_used() const;

 private:
  std::string full_key(std::string_view key) const;
  // An integer as one value, or an array's values other than 0.
  std::set<int> distinct_values(std::string_view key);
  std::vector<Layer> layers_between(int first, int end);
  const std::string& note_setting(std::string_view key) { return *used_settings_.insert(full_key(key)).first; }

  const Checkpoint& checkpoint_;
  const Family& family_;
  std::string architecture_;
  NamedContents contents_;
  std::optional<EmbeddingInfo> embedding_;
  Reader* head_ = nullptr;
  const Tower* tower_ = nullptr;
  std::set<std::string> used_settings_;
  std::set<std::string> used_tensors_;
};

}  // namespace sluice::models
