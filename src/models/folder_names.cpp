// The names that transformers gives to Llama's weights and to those of the usual mixture of experts, and GGUF's for
// them. Whatever is a family's own is in its file.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>

#include "models/folder_settings.h"
#include "models/names.h"

namespace sluice::models {
namespace {

constexpr auto kWeights = std::to_array<Rename>({
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
});

constexpr auto kLayerWeights = std::to_array<Rename>({
    {"input_layernorm", "attn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.experts.#.gate_proj", "ffn_gate.#"},
    {"mlp.experts.#.up_proj", "ffn_up.#"},
    {"mlp.experts.#.down_proj", "ffn_down.#"},
    {"mlp.experts.gate_up_proj", "ffn_gate_up_exps.weight"},
    {"mlp.experts.down_proj", "ffn_down_exps.weight"},
});

constexpr auto kEncoders = std::to_array<std::string_view>({"vision_tower.", "visual.", "multi_modal_projector."});

// A head that drafts tokens. Its layers follow the model's, and its other weights belong to the first of those.
constexpr std::string_view kHead = "mtp.";
constexpr std::string_view kHeadLayers = "mtp.layers.";

std::string_view without(std::string_view prefix, std::string_view name) {
  return name.starts_with(prefix) ? name.substr(prefix.size()) : name;
}

// A model saved without its head has no "model." before its names, and a multimodal one has "language_model." too.
std::string_view bare(std::string_view name, const FolderLayout& layout) {
  for (const std::string_view wrapper : {"model.", "language_model.", "model."}) name = without(wrapper, name);
  return without(layout.wrapper, name);
}

// A family's own entries come first, so they prevail.
Renames joined(Renames own, std::span<const Rename> usual) {
  own.insert(own.end(), usual.begin(), usual.end());
  return own;
}

struct InLayer {
  int64_t layer = 0;
  std::string_view name;
};

// Takes "layers.3.mlp.gate" apart, given "layers.".
std::optional<InLayer> in_layer(std::string_view prefix, std::string_view name) {
  if (!name.starts_with(prefix)) return std::nullopt;
  uint16_t layer = 0;
  const auto [end, error] = std::from_chars(name.data() + prefix.size(), name.data() + name.size(), layer);
  const std::string_view rest = name.substr(end - name.data());
  if (error != std::errc{} || !rest.starts_with('.')) return std::nullopt;
  return InLayer{layer, rest.substr(1)};
}

// A short list of integers, such as the constants of a hash, which GGUF has among its settings.
bool is_setting(std::string_view name, const Tensor& tensor) {
  constexpr int64_t kLongest = 4096;
  return tensor.type == "I64" && tensor.rows == 1 && tensor.columns <= kLongest && !name.ends_with(".weight") &&
         !name.ends_with(".bias");
}

class WeightNamer {
 public:
  WeightNamer(const FolderLayout& layout, int layers)
      : layout_(layout),
        weights_(joined(layout.weights, kWeights)),
        layer_weights_(joined(layout.layer_weights, kLayerWeights)),
        layers_(layers) {
    for (Rename& entry : weights_) entry.stored = bare(entry.stored, layout);
  }

  // None for a tensor that the text model has no use for.
  std::optional<std::string> operator()(std::string_view stored) {
    const std::string_view name = bare(stored, layout_);
    const auto begins = [&](std::string_view beginning) { return name.starts_with(beginning); };
    if (std::ranges::any_of(kEncoders, begins) || std::ranges::any_of(layout_.unread, begins)) return std::nullopt;
    if (name.ends_with("rotary_emb.inv_freq")) return std::nullopt;  // older files store what transformers recomputes

    if (const auto place = in_layer(bare(layout_.layers, layout_), name)) return of_layer(place->layer, place->name);
    if (!name.starts_with(kHead)) return renamed(name, weights_).value_or(std::string(stored));
    const InLayer place = in_layer(kHeadLayers, name).value_or(InLayer{0, name});
    head_layers_ = std::max(head_layers_, place.layer + 1);
    return of_layer(layers_ + place.layer, place.name);
  }

  int64_t head_layers() const { return head_layers_; }

 private:
  std::string of_layer(int64_t layer, std::string_view name) const {
    return fmt::format("blk.{}.{}", layer, renamed(name, layer_weights_).value_or(std::string(name)));
  }

  const FolderLayout& layout_;
  Renames weights_;
  Renames layer_weights_;
  int layers_;
  int64_t head_layers_ = 0;
};

}  // namespace

NamedContents name_folder(const Checkpoint& checkpoint, const FolderLayout& layout, std::string_view architecture) {
  NamedContents contents{.settings = name_folder_settings(checkpoint.settings(), layout, architecture)};
  Settings& settings = contents.settings;
  const std::string block_count = fmt::format("{}.block_count", architecture);
  const int layers = settings.get<int>(block_count);

  WeightNamer name_of(layout, layers);
  for (const auto& [stored, tensor] : checkpoint.tensors()) {
    std::optional<std::string> name = name_of(stored);
    if (!name) continue;
    if (!is_setting(*name, tensor)) {
      contents.add(*std::move(name), tensor);
      continue;
    }
    std::vector<int64_t> numbers(tensor.columns);
    std::memcpy(numbers.data(), tensor.data, numbers.size() * sizeof(int64_t));
    const std::string key = fmt::format("{}.{}", architecture, *name);
    settings.set(key, std::move(numbers));
    settings.set_source_name(key, stored);
  }
  // Of two tied tensors, a writer may keep either.
  Tensors& tensors = contents.tensors;
  if (settings.get<bool>("config.tie_word_embeddings", false) && !tensors.contains("token_embd.weight")) {
    if (auto head = tensors.extract("output.weight")) tensors.emplace("token_embd.weight", std::move(head.mapped()));
  }

  const int64_t stated = settings.get<int>("config.num_nextn_predict_layers", 0);
  if (const int64_t drafting = std::max(name_of.head_layers(), stated); drafting > 0) {
    settings.set(block_count, layers + drafting);
    settings.set(fmt::format("{}.nextn_predict_layers", architecture), drafting);
  }
  return contents;
}

std::string folder_weight_name(std::string_view name, const FolderLayout& layout) {
  const std::optional<InLayer> place = in_layer("blk.", name);
  Renames reversed = place ? joined(layout.layer_weights, kLayerWeights) : joined(layout.weights, kWeights);
  for (Rename& entry : reversed) std::swap(entry.stored, entry.read);
  const std::optional<std::string> stored = renamed(place ? place->name : name, reversed);
  if (!stored) return std::string(name);
  return place ? fmt::format("{}{}.{}", layout.layers, place->layer, *stored) : *stored;
}

}  // namespace sluice::models
