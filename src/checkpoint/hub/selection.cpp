#include "checkpoint/hub/selection.h"

#include <algorithm>
#include <cctype>

#include "base/error.h"

namespace sluice::hub {
namespace {

constexpr std::string_view kSplitShape = "-00000-of-00000.gguf";  // a 0 stands for any digit
constexpr size_t kNone = std::string_view::npos;

std::string lower(std::string_view text) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return result;
}

bool is_split(std::string_view name) {
  const auto fits = [](char shape, char c) { return shape == '0' ? c >= '0' && c <= '9' : shape == c; };
  return name.size() > kSplitShape.size() && std::equal(kSplitShape.rbegin(), kSplitShape.rend(), name.rbegin(), fits);
}

// Without the folder, the shard's number and the extension.
std::string_view stem(std::string_view name) {
  name.remove_suffix(is_split(name) ? kSplitShape.size() : std::string_view(".gguf").size());
  return name.substr(name.rfind('/') + 1);
}

// Projectors, importance matrices and drafting heads share a model's repository and its quantization's name.
bool is_model(std::string_view name) {
  if (!name.ends_with(".gguf")) return false;
  const std::string base = lower(stem(name));
  return base.find("mmproj") == kNone && !base.starts_with("imatrix") && !base.starts_with("mtp-");
}

// Q4_K is not in Q4_K_M, nor F16 in BF16.
bool has_quant(std::string_view name, std::string_view quant) {
  const std::string text = "/" + lower(name) + "/";
  const std::string word = lower(quant);
  for (size_t at = text.find(word, 1); at != kNone; at = text.find(word, at + 1)) {
    if (std::string_view("-._/").find(text[at - 1]) != kNone &&
        std::string_view("-./").find(text[at + word.size()]) != kNone) {
      return true;
    }
  }
  return false;
}

// Of several, the one with the fewest qualifiers in its name.
std::optional<std::string> find_quant(const std::vector<std::string>& models, std::string_view quant) {
  std::optional<std::string> best;
  for (const std::string& name : models) {
    if (has_quant(name, quant) && (!best || stem(name).size() < stem(*best).size())) best = name;
  }
  return best;
}

std::string list_quants(const std::vector<std::string>& models) {
  std::set<std::string_view> quants;
  for (const std::string& name : models) quants.insert(stem(name).substr(stem(name).find_last_of("-.") + 1));
  std::string list;
  for (const std::string_view quant : quants) list.append(list.empty() ? "" : ", ").append(quant);
  return list;
}

std::vector<std::string> shards_of(const std::string& name) {
  if (!is_split(name)) return {name};
  const std::string prefix = name.substr(0, name.size() - kSplitShape.size());
  const int count = std::max(1, std::stoi(name.substr(name.rfind('-') + 1)));
  std::vector<std::string> shards;
  for (int shard = 1; shard <= count; ++shard)
    shards.push_back(fmt::format("{}-{:05}-of-{:05}.gguf", prefix, shard, count));
  return shards;
}

Selection select_gguf(const Reference& reference, const std::vector<std::string>& models) {
  std::optional<std::string> chosen;
  if (reference.quant.empty()) {
    chosen = find_quant(models, "Q4_K_M").value_or(find_quant(models, "Q8_0").value_or(models.front()));
  } else {
    chosen = find_quant(models, reference.quant);
  }
  if (!chosen) fail("{} has no {}; it has {}", reference.repository, reference.quant, list_quants(models));
  const std::vector<std::string> shards = shards_of(*chosen);
  return {.files = shards, .gguf = shards.front()};
}

Selection select_safetensors(const Reference& reference, const std::set<std::string>& names) {
  Selection selection{.files = {"config.json", "tokenizer.json"}, .sharded = !names.contains("model.safetensors")};
  require(!selection.sharded || names.contains(std::string(kShardIndex)), "{} has neither GGUF nor safetensors weights",
          reference.repository);
  require(reference.quant.empty(), "{} has no GGUF files, so leave out :{}", reference.repository, reference.quant);
  for (const char* name : {"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja"}) {
    if (names.contains(name)) selection.files.emplace_back(name);
  }
  selection.files.emplace_back(selection.sharded ? kShardIndex : "model.safetensors");
  return selection;
}

}  // namespace

Reference Reference::parse(std::string_view text) {
  const size_t colon = text.find(':');
  Reference result{std::string(text.substr(0, colon)), std::string(colon == kNone ? "" : text.substr(colon + 1))};
  if (result.quant == "latest") result.quant.clear();
  const std::string& name = result.repository;
  const auto allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.' || c == '/';
  };
  // The cache spells the slash "--", so a name holding that could pass for another.
  const bool valid = is_safe_name(name) && std::all_of(name.begin(), name.end(), allowed) &&
                     name.find('/') == name.rfind('/') && name.find("--") == kNone;
  require(valid, "'{}' does not name a model on the hub; the form is OWNER/NAME or OWNER/NAME:QUANT", text);
  return result;
}

Selection select_files(const Reference& reference, const std::set<std::string>& names) {
  std::vector<std::string> models;
  std::copy_if(names.begin(), names.end(), std::back_inserter(models), is_model);
  return models.empty() ? select_safetensors(reference, names) : select_gguf(reference, models);
}

bool is_safe_name(std::string_view name) {
  const std::string path = fmt::format("/{}/", name);
  const auto forbidden = [](unsigned char c) { return c < ' ' || c == 0x7f || c == '\\'; };
  return std::none_of(name.begin(), name.end(), forbidden) && path.find("//") == kNone && path.find("/./") == kNone &&
         path.find("/../") == kNone;
}

}  // namespace sluice::hub
