#include "models/reader.h"

#include <algorithm>
#include <cmath>

#include "base/overloaded.h"
#include "checkpoint/printable.h"

namespace sluice::models {
namespace {

constexpr int kMaxLayers = 4096;
constexpr int kMaxVectorLength = 1 << 20;
// transformers' default; GGUF files always give it.
constexpr float kDefaultEpsilon = 1e-6F;

std::string shown(const Settings::Entry& entry) {
  return std::visit(Overloaded{
                        [](std::monostate) { return std::string("null"); },
                        [](bool value) { return fmt::format("{}", value); },
                        [](int64_t value) { return fmt::format("{}", value); },
                        [](double value) { return fmt::format("{:g}", value); },
                        [](const std::string& value) { return fmt::format("\"{}\"", printable(value)); },
                        [](const auto& values) { return fmt::format("an array of {}", values.size()); },
                    },
                    entry);
}

// Converters write a feature that a model lacks as 0, false or null.
bool is_off(const Settings::Entry& entry) {
  using Entry = Settings::Entry;
  return entry == Entry{} || entry == Entry{false} || entry == Entry{int64_t{0}} || entry == Entry{0.0};
}

}  // namespace

bool Weights::has(std::string_view name) const {
  return model_->tensors().contains(fmt::format("{}{}.weight", prefix_, name));
}

Weight Weights::matrix(std::string_view name) const {
  Weight weight = model_->take(fmt::format("{}{}.weight", prefix_, name));
  const auto scale = model_->tensors().find(fmt::format("{}{}.scale", prefix_, name));
  const bool has_one_scale = scale != model_->tensors().end() && scale->second.rows * scale->second.columns == 1;
  if (has_one_scale) weight.scale = scales(name).front();
  return weight;
}

Projection Weights::projection(std::string_view name) const {
  const std::string bias = fmt::format("{}{}.bias", prefix_, name);
  return {matrix(name), model_->tensors().contains(bias) ? decoded(bias) : std::vector<float>{}};
}

std::vector<float> Weights::vector(std::string_view name) const {
  return decoded(fmt::format("{}{}.weight", prefix_, name));
}

std::vector<float> Weights::values(std::string_view name) const {
  const Weight tensor = model_->take(fmt::format("{}{}", prefix_, name));
  std::vector<float> values(tensor.rows * tensor.columns);
  decode(tensor.format, tensor.data, values);
  return values;
}

const Tensor* Weights::bytes(std::string_view name) const {
  return model_->take_bytes(fmt::format("{}{}", prefix_, name));
}

std::vector<float> Weights::biases(std::string_view name) const {
  const std::string bias = fmt::format("{}.bias", name);
  return model_->tensors().contains(prefix_ + bias) ? values(bias) : std::vector<float>{};
}

std::vector<float> Weights::scales(std::string_view name) const {
  const std::string scale = fmt::format("{}.scale", name);
  if (!model_->tensors().contains(prefix_ + scale)) return {};
  std::vector<float> factors = values(scale);
  require(std::ranges::all_of(factors, [](float factor) { return std::isfinite(factor); }), "weight {}{} is not finite",
          prefix_, scale);
  return factors;
}

Norm Weights::norm(std::string_view name) const {
  Norm norm{vector(name), model_->epsilon()};
  if (model_->is_folder() && model_->family().folder.stores_norms_less_one) {
    for (float& weight : norm.weight) weight += 1;
  }
  return norm;
}

void Weights::ignore(std::string_view name) const {
  if (has(name)) projection(name);
}

std::vector<float> Weights::decoded(const std::string& full_name) const {
  const Weight weight = model_->take(full_name);
  require(weight.rows == 1 && weight.columns <= kMaxVectorLength, "weight {} is {} x {}, but should be a vector",
          weight.name, weight.rows, weight.columns);
  std::vector<float> values(weight.columns);
  decode(weight.format, weight.data, values);
  return values;
}

Reader::Reader(const Checkpoint& checkpoint, const Family& family, std::string_view architecture)
    : checkpoint_(checkpoint),
      family_(family),
      architecture_(architecture),
      contents_(checkpoint.is_folder() ? name_folder(checkpoint, family.folder, architecture)
                                       : name_gguf(checkpoint, family.gguf)) {
  const SettingOverrides& overrides = checkpoint.overrides();
  for (const auto& [key, entry] : overrides.by_key) {
    require(key.starts_with(full_key("")) || checkpoint.settings().contains(key),
            "--override-kv names {}, which the model does not have; its own keys begin with {}", key, full_key(""));
    contents_.settings.set(key, entry);
  }
  // A factor alone stretches an unscaled RoPE linearly, as in llama.cpp.
  const auto scaling = settings().get<std::string>(full_key("rope.scaling.type"), "");
  if (overrides.of_family.contains("rope.scaling.factor") && (scaling == "none" || scaling == "default")) {
    set("rope.scaling.type", std::string("linear"));
  }
  for (const auto& [key, entry] : overrides.of_family) set(key, entry);
}

std::string Reader::full_key(std::string_view key) const { return fmt::format("{}.{}", architecture_, key); }

bool Reader::mentions(std::string_view key) const { return settings().contains(full_key(key)); }

std::set<int> Reader::distinct_values(std::string_view key) {
  const auto found = settings().entries().find(note_setting(key));
  if (found == settings().entries().end() || found->second == Settings::Entry{}) return {};
  if (is_folder() || !std::holds_alternative<std::vector<int64_t>>(found->second)) return {get<int>(key)};
  std::set<int> values;
  for (const int value : get<std::vector<int>>(key)) {
    if (value != 0) values.insert(value);
  }
  return values;
}

int Reader::count(std::string_view key, int limit, std::optional<int> fallback) {
  const std::set<int> values = distinct_values(key);
  if (values.size() > 1) refuse(key, "it must be the same in all layers that have it");
  if (values.empty() && !fallback) {
    require(!is_folder() && mentions(key), "the model lacks the setting {}", settings().source_name(full_key(key)));
    fail("the model's {0} is 0 in every layer; --override-kv {0}=int:N gives the true value", full_key(key));
  }
  const int value = values.empty() ? *fallback : *values.begin();
  if (value < 1 || value > limit) refuse(key, fmt::format("it must be from 1 to {}", limit));
  return value;
}

float Reader::positive(std::string_view key, std::optional<float> fallback) {
  const float value = fallback ? get<float>(key, *fallback) : get<float>(key);
  if (value <= 0) refuse(key, "it must be above 0");
  return value;
}

float Reader::positive_or_none(std::string_view key) { return get<float>(key, 0) == 0 ? 0 : positive(key); }

std::optional<std::vector<int>> Reader::layer_flags(std::string_view key) {
  auto flags = find<std::vector<int>>(key);
  if (!flags) return std::nullopt;
  const int count = layer_count();
  // Some converters count the layers that draft.
  if (std::ssize(*flags) == get<int>("block_count")) flags->resize(count);
  if (std::ssize(*flags) != count || !std::ranges::all_of(*flags, [](int flag) { return flag == 0 || flag == 1; })) {
    refuse(key, fmt::format("it must give one of this family's two kinds for each of {} layers", count));
  }
  return flags;
}

void Reader::expect(std::string_view key, int64_t implied, std::string_view by) {
  const std::set<int> values = distinct_values(key);
  const bool agrees = values.empty() || std::ranges::find(values, implied) != values.end();
  if (!agrees) refuse(key, fmt::format("by {} it should be {}", by, implied));
}

void Reader::refuse(std::string_view key, std::string_view reason) const {
  const Settings& settings = contents_.settings;
  const auto found = settings.entries().find(full_key(key));
  fail("the model's setting {} is {}; {}", settings.source_name(full_key(key)),
       found == settings.entries().end() ? "absent" : shown(found->second), reason);
}

int Reader::width() { return count("embedding_length", kMaxVectorLength); }

float Reader::epsilon() {
  ignore("attention.layer_norm_epsilon");  // converters copy it from any config that has one
  return positive("attention.layer_norm_rms_epsilon", is_folder() ? std::optional(kDefaultEpsilon) : std::nullopt);
}

int Reader::layer_count() {
  const int blocks = count("block_count", kMaxLayers);
  const int drafting = get<int>("nextn_predict_layers", 0);
  if (drafting < 0 || drafting >= blocks) refuse("nextn_predict_layers", "it must be below the number of layers");
  return blocks - drafting;
}

std::vector<Layer> Reader::layers_between(int first, int end) {
  std::vector<Layer> layers;
  for (int index = first; index < end; ++index) layers.push_back(layer(index));
  return layers;
}

LayerLoop Reader::layers(PlanBuilder& plan) {
  for (const Layer& layer : drafting_layers()) {
    const std::string prefix = fmt::format("blk.{}.", layer.index);
    for (auto each = tensors().lower_bound(prefix); each != tensors().end() && each->first.starts_with(prefix);
         ++each) {
      used_tensors_.insert(each->first);
    }
  }
  return {plan, layers_between(0, layer_count())};
}

std::vector<Layer> Reader::drafting_layers() {
  const int first = layer_count();
  return layers_between(first, get<int>("block_count"));
}

Weight Reader::take(const std::string& full_name) {
  const auto found = tensors().find(full_name);
  if (found == tensors().end()) {
    fail("{} lacks the weight {}", checkpoint_.path().string(),
         is_folder() ? folder_weight_name(full_name, family_.folder) : full_name);
  }
  used_tensors_.insert(full_name);
  return as_weight(found->second);
}

const Tensor* Reader::take_bytes(const std::string& full_name, std::string_view type) {
  const auto found = tensors().find(full_name);
  if (found == tensors().end()) return nullptr;
  require(found->second.type == type, "weight {} is {}, but should be {}", found->second.source_name,
          found->second.type, type);
  used_tensors_.insert(full_name);
  return &found->second;
}

void Reader::require_all_used() const {
  const std::string prefix = full_key("");
  for (const auto& [key, entry] : settings().entries()) {
    if (key.starts_with(prefix) && !used_settings_.contains(key) && !is_off(entry)) {
      refuse(key.substr(prefix.size()), fmt::format("sluice does not implement that for {} models", architecture_));
    }
  }
  for (const auto& [name, tensor] : tensors()) {
    require(used_tensors_.contains(name),
            "the model has the weight {}, which sluice's {} does not use; running without it would give wrong results",
            tensor.source_name, architecture_);
  }
}

}  // namespace sluice::models
