#include "models/embedding.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <nlohmann/json.hpp>
#include <vector>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "checkpoint/printable.h"

namespace sluice {
namespace {

using Json = nlohmann::json;

// In the order of Pooling, which is that of GGUF's pooling_type from 1 on.
constexpr auto kPoolingNames = std::to_array<std::string_view>({"mean", "cls", "last", "rank"});

std::optional<EmbeddingInfo> read_gguf(const Checkpoint& checkpoint, std::optional<Pooling> pooling) {
  const Settings& settings = checkpoint.settings();
  const std::string key = settings.get<std::string>("general.architecture") + ".pooling_type";
  if (const int type = settings.get(key, 0); type != 0 && !pooling) {
    require(type > 0 && type <= std::ssize(kPoolingNames), "the model's setting {} is {}, which sluice does not know",
            key, type);
    pooling = static_cast<Pooling>(type - 1);
  }
  // The converter writes no pooling for a cross-encoder.
  if (!pooling && checkpoint.has_weight("cls.output.weight")) pooling = Pooling::Rank;
  if (!pooling) return std::nullopt;
  return EmbeddingInfo{.pooling = *pooling,
                       .pair_template = settings.get<std::string>("tokenizer.chat_template.rerank", "")};
}

Json read_object(const Checkpoint& checkpoint, const std::string& name) {
  return parse_json_object(checkpoint.side_file(name).value_or("{}"), name);
}

// Null counts as absent.
template <class T>
std::optional<T> find(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? std::nullopt : std::optional(found->get<T>());
}

// A step of sentence-transformers' pipeline.
struct Module {
  std::string type;  // the last part of its class's name
  std::filesystem::path folder;
};

std::vector<Module> read_modules(const Checkpoint& checkpoint) {
  std::vector<Module> modules;
  for (const Json& entry : Json::parse(checkpoint.side_file("modules.json").value_or("[]"))) {
    const auto type = entry.at("type").get<std::string>();
    modules.push_back({type.substr(type.rfind('.') + 1), entry.at("path").get<std::string>()});
  }
  return modules;
}

Json read_module_config(const Checkpoint& checkpoint, const Module& module) {
  require(module.folder == module.folder.filename() && module.folder != "..",
          "modules.json names {}, which is not a folder of the model's", printable(module.folder.string()));
  const std::string name = (module.folder / "config.json").string();
  const std::optional<std::string> text = checkpoint.side_file(name);
  if (!text) fail("{} lacks {}, which says how to pool", checkpoint.path().string(), printable(name));
  return parse_json_object(*text, name);
}

// Version 6 names the mode. Earlier ones have a flag for each.
Pooling read_pooling(const Json& config) {
  constexpr std::string_view kFlag = "pooling_mode_";
  std::vector<std::string> modes;
  if (config.contains("pooling_mode")) {
    for (const Json& mode : config.at("pooling_mode")) modes.push_back(mode.get<std::string>());
  } else {
    for (const auto& entry : config.items()) {
      if (entry.key().starts_with(kFlag) && entry.value() == true) modes.push_back(entry.key().substr(kFlag.size()));
    }
  }
  require(modes.size() <= 1, "the model joins {} kinds of pooling, which sluice does not implement", modes.size());
  const std::string mode = modes.empty() ? "mean" : modes.front();
  if (mode == "mean" || mode == "mean_tokens") return Pooling::Mean;
  if (mode == "cls" || mode == "cls_token") return Pooling::First;
  require(mode == "lasttoken", "the model pools by {}, and sluice only by mean, cls or lasttoken", printable(mode));
  return Pooling::Last;
}

// Version 6 keeps it with the tokenizer, where a number beyond any int means no limit.
std::optional<int> read_max_tokens(const Checkpoint& checkpoint) {
  constexpr double kNoLimit = 1e9;
  auto length = find<double>(read_object(checkpoint, "sentence_bert_config.json"), "max_seq_length");
  if (!length) length = find<double>(read_object(checkpoint, "tokenizer_config.json"), "model_max_length");
  if (!length || *length < 1 || *length > kNoLimit) return std::nullopt;
  return static_cast<int>(*length);
}

std::string read_default_prompt(const Checkpoint& checkpoint) {
  const Json config = read_object(checkpoint, "config_sentence_transformers.json");
  const auto name = find<std::string>(config, "default_prompt_name");
  return name ? config.at("prompts").at(*name).get<std::string>() : "";
}

bool is_classifier(const Settings& settings) {
  return settings.get<std::string>("config.architectures.0", "").ends_with("ForSequenceClassification");
}

std::optional<EmbeddingInfo> read_folder(const Checkpoint& checkpoint, std::optional<Pooling> pooling) try {
  const std::vector<Module> modules = read_modules(checkpoint);
  const auto pooler = std::ranges::find(modules, "Pooling", &Module::type);
  if (!pooling && is_classifier(checkpoint.settings())) pooling = Pooling::Rank;
  if (!pooling && pooler == modules.end()) return std::nullopt;

  for (const Module& module : modules) {
    require(module.type == "Transformer" || module.type == "Pooling" || module.type == "Normalize",
            "modules.json has a {} module, which sluice does not implement", printable(module.type));
  }
  EmbeddingInfo info{.max_tokens = read_max_tokens(checkpoint), .prefix = read_default_prompt(checkpoint)};
  if (pooler != modules.end()) {
    const Json config = read_module_config(checkpoint, *pooler);
    if (!pooling) pooling = read_pooling(config);
    require(info.prefix.empty() || find<bool>(config, "include_prompt") != false,
            "the model leaves its prompt out of the pooling, which sluice does not implement");
    info.normalize = std::ranges::count(modules, "Normalize", &Module::type) > 0;
  }
  info.pooling = *pooling;
  return info;
} catch (const Json::exception& error) {
  fail("the sentence-transformers files in {} are malformed: {}", checkpoint.path().string(),
       printable(error.what(), 300));
}

}  // namespace

std::string_view pooling_name(Pooling pooling) { return kPoolingNames.at(static_cast<size_t>(pooling)); }

std::optional<EmbeddingInfo> read_embedding_info(const Checkpoint& checkpoint, const EmbeddingOptions& options) {
  std::optional<EmbeddingInfo> info =
      checkpoint.is_folder() ? read_folder(checkpoint, options.pooling) : read_gguf(checkpoint, options.pooling);
  require(info || !options.required,
          "--embeddings needs an embedding model, and this one's files name no pooling; if it is one, give --pooling");
  if (info) info->normalize = options.normalize.value_or(info->normalize);
  return info;
}

}  // namespace sluice
