// The keys of a config.json that all families share, and GGUF's for them.

#include "models/folder_settings.h"

#include <algorithm>
#include <array>

namespace sluice::models {
namespace {

constexpr auto kSettings = std::to_array<Rename>({
    {"num_hidden_layers", "block_count"},
    {"max_position_embeddings", "context_length"},
    {"hidden_size", "embedding_length"},
    {"intermediate_size", "feed_forward_length"},
    {"hidden_act", "feed_forward_activation"},
    {"num_experts", "expert_count"},
    {"num_local_experts", "expert_count"},
    {"num_experts_per_tok", "expert_used_count"},
    {"moe_intermediate_size", "expert_feed_forward_length"},
    {"norm_topk_prob", "expert_weights_norm"},
    {"n_routed_experts", "expert_count"},
    {"n_group", "expert_group_count"},
    {"topk_group", "expert_group_used_count"},
    {"routed_scaling_factor", "expert_weights_scale"},
    {"hidden_activation", "feed_forward_activation"},
    {"final_logit_softcapping", "final_logit_softcapping"},
    {"vocab_size", "vocab_size"},
    {"num_attention_heads", "attention.head_count"},
    {"num_key_value_heads", "attention.head_count_kv"},
    {"head_dim", "attention.key_length"},
    {"rms_norm_eps", "attention.layer_norm_rms_epsilon"},
    {"is_causal", "attention.causal"},
    {"sliding_window", "attention.sliding_window"},
    {"rope_theta", "rope.freq_base"},
    {"partial_rotary_factor", "rope.partial_rotary_factor"},
});

// Within rope_scaling or rope_parameters. Any other KEY is rope.scaling.KEY.
constexpr auto kRopeSettings = std::to_array<Rename>({
    {"rope_theta", "rope.freq_base"},
    {"partial_rotary_factor", "rope.partial_rotary_factor"},
    {"rope_type", "rope.scaling.type"},
    {"original_max_position_embeddings", "rope.scaling.original_context_length"},
    {"attn_factor", "rope.scaling.yarn_attn_factor"},
    {"extrapolation_factor", "rope.scaling.yarn_ext_factor"},
    {"beta_fast", "rope.scaling.yarn_beta_fast"},
    {"beta_slow", "rope.scaling.yarn_beta_slow"},
    {"truncate", "rope.scaling.yarn_truncate"},
});

class SettingNamer {
 public:
  SettingNamer(Settings& settings, std::string_view architecture) : settings_(settings), architecture_(architecture) {}

  void copy(std::string_view from, std::string_view to) const {
    const auto found = settings_.entries().find(config_key(from));
    const bool is_given = found != settings_.entries().end();
    if (!is_given && settings_.contains(gguf_key(to))) return;  // it had another name
    settings_.set_source_name(gguf_key(to), fmt::format("{} in config.json", from));
    if (is_given) settings_.set(gguf_key(to), found->second);
  }

  void copy_rope() const {
    // Where each kind of layer has its own parameters, those of full attention are the model's.
    const bool by_layer = !members("rope_parameters.full_attention.").empty();
    const std::string parameters = by_layer ? "rope_parameters.full_attention." : "rope_parameters.";
    const std::string sliding = "rope_parameters.sliding_attention.";
    for (const std::string& name : members(sliding)) {
      if (settings_.entries().at(config_key(sliding + name)) == Settings::Entry{std::string("default")}) continue;
      copy(sliding + name, name == "rope_theta" ? "rope.freq_base_swa" : "rope.swa." + name);
    }
    if (!has("rope_theta") && has(parameters + "rope_theta")) copy(parameters + "rope_theta", "rope.freq_base");

    // transformers 5 writes rope_parameters, but still prefers a rope_scaling that a user has added.
    const std::string object = members("rope_scaling.").empty() ? parameters : "rope_scaling.";
    settings_.set(gguf_key("rope.scaling.type"), std::string("none"));
    for (const std::string& name : members(object)) {
      if (name == "type" && has(object + "rope_type")) continue;
      const auto* known = std::ranges::find(kRopeSettings, name, &Rename::stored);
      copy(object + name, known != kRopeSettings.end() ? std::string(known->read) : "rope.scaling." + name);
    }
  }

  void copy_layer_types() const {
    std::vector<int64_t> slides;
    while (const auto type = settings_.find<std::string>(fmt::format("config.layer_types.{}", slides.size()))) {
      constexpr int kOtherKind = -1;  // which the family refuses, unless it goes by the layer's weights
      slides.push_back(*type == "sliding_attention" ? 1 : *type == "full_attention" ? 0 : kOtherKind);
    }
    if (slides.empty()) return;
    const std::string key = gguf_key("attention.sliding_window_pattern");
    settings_.set_source_name(key, "layer_types in config.json");
    settings_.set(key, std::move(slides));
  }

 private:
  static std::string config_key(std::string_view key) { return fmt::format("config.{}", key); }
  std::string gguf_key(std::string_view key) const { return fmt::format("{}.{}", architecture_, key); }
  bool has(std::string_view key) const { return settings_.contains(config_key(key)); }

  // The names of an object's members that are not null.
  std::vector<std::string> members(std::string_view object) const {
    const std::string prefix = config_key(object);
    const Settings::Entries& entries = settings_.entries();
    std::vector<std::string> names;
    for (auto each = entries.lower_bound(prefix); each != entries.end() && each->first.starts_with(prefix); ++each) {
      if (each->second != Settings::Entry{}) names.push_back(each->first.substr(prefix.size()));
    }
    return names;
  }

  Settings& settings_;
  std::string_view architecture_;
};

}  // namespace

Settings name_folder_settings(const Settings& stored, const FolderLayout& layout, std::string_view architecture) {
  Settings settings = stored;
  const auto given_type = stored.get<std::string>("config.model_type");
  for (const auto& [name, value, model_type] : layout.defaults) {
    const std::string key = fmt::format("config.{}", name);
    if (!settings.contains(key) && (model_type.empty() || model_type == given_type)) settings.set(key, value);
  }
  if (!layout.layer_list.empty() && !settings.contains("config.num_hidden_layers")) {
    int64_t count = 0;
    while (settings.contains(fmt::format("config.{}.{}", layout.layer_list, count))) ++count;
    settings.set("config.num_hidden_layers", count);
  }
  const SettingNamer namer(settings, architecture);
  for (const auto& [from, to] : kSettings) namer.copy(from, to);
  namer.copy_layer_types();
  for (const auto& [from, to] : layout.settings) namer.copy(from, to);
  namer.copy_rope();
  return settings;
}

}  // namespace sluice::models
