#include "checkpoint/hub/selection.h"

#include <algorithm>

#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <set>
#include <tuple>
#include "base/error.h"
#include "base/strings.h"

namespace sluice::hub {
namespace {

constexpr std::string_view kSplitShape = "-00000-of-00000.gguf";  // a 0 stands for any digit
constexpr size_t kNone = std::string_view::npos;

bool is_split(std::string_view name) {
  const auto fits = [](char shape, char c) { return shape == '0' ? c >= '0' && c <= '9' : shape == c; };
  return name.size() > kSplitShape.size() && std::equal(kSplitShape.rbegin(), kSplitShape.rend(), name.rbegin(), fits);
}

// Without the folder, the shard's number and the extension.
std::string_view stem(std::string_view name) {
  name.remove_suffix(is_split(name) ? kSplitShape.size() : std::string_view(".gguf").size());
  return name.substr(name.rfind('/') + 1);
}

std::string_view folder_of(std::string_view name) { return name.substr(0, name.rfind('/') + 1); }

// Whether a part of the text, between separators, is the word, in any case and with or without a version's digits.
bool has_word(std::string_view text, std::string_view word) {
  std::string parts = to_lower_ascii(text);
  std::ranges::replace_if(
      parts, [](char c) { return c == '_' || c == '.' || c == '/'; }, '-');
  return std::ranges::any_of(split_list(parts, '-'), [&](const std::string& part) {
    return part.starts_with(word) && part.find_first_not_of("0123456789", word.size()) == kNone;
  });
}

// Those of a weight, roughly, as its name says: 4 for Q4_K_M or MXFP4.
int bits_of(std::string_view name) {
  const std::string quant = quant_of(name);
  int bits = 8;
  std::from_chars(quant.data() + std::min(quant.find_first_of("123456789"), quant.size()), quant.data() + quant.size(),
                  bits);
  return bits;
}

bool is_head(std::string_view name) {
  return name.ends_with(".gguf") &&
         (to_lower_ascii(stem(name)).starts_with("mtp-") || to_lower_ascii(folder_of(name)) == "mtp/");
}

bool is_block_drafter(std::string_view name) { return name.ends_with(".gguf") && has_word(name, "dflash"); }

bool is_mmproj(std::string_view name) {
  return name.ends_with(".gguf") && to_lower_ascii(stem(name)).find("mmproj") != kNone;
}

// A name such as x-MTP-Q8_0 is as likely a whole model with its head as a head alone.
bool may_be_head(std::string_view name) { return has_word(stem(name), "mtp"); }

// Of several, the one with the fewest qualifiers in its name.
std::optional<std::string> find_quant(const std::vector<std::string>& models, std::string_view quant) {
  std::optional<std::string> best;
  for (const std::string& name : models) {
    if (name == quant) return name;
    if (has_quant(name, quant) && (!best || stem(name).size() < stem(*best).size())) best = name;
  }
  return best;
}

std::string list_quants(const std::vector<std::string>& models) {
  std::set<std::string> quants;
  for (const std::string& name : models) quants.insert(quant_of(name));
  std::string list;
  for (const std::string& quant : quants) list.append(list.empty() ? "" : ", ").append(quant);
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

// In the same units for every file of one model, whatever their quantizations.
uint64_t count_weights(const std::string& name, const FileSizes& files) {
  uint64_t bytes = 0;
  for (const std::string& shard : shards_of(name)) bytes += files.contains(shard) ? files.at(shard) : 0;
  return bytes / bits_of(name);
}

// How much of the model's name, less its quantization, a companion's name lacks after its prefix.
int64_t unshared_letters(std::string_view model, std::string_view companion) {
  const auto family_of = [](std::string_view name) {
    const std::string base = to_lower_ascii(stem(name));
    return base.substr(0, base.size() - quant_of(name).size());
  };
  const std::string wanted = family_of(model);
  std::string own = family_of(companion);
  if (own.starts_with("mtp-") || own.starts_with("dflash") || own.starts_with("mmproj"))
    own.erase(0, own.find('-') + 1);
  return wanted.end() - std::ranges::mismatch(wanted, own).in1;
}

// The head whose name has most in common with the model's, and then the nearest quantization.
std::string find_head(const std::string& model, const FileSizes& files, bool (*is_of_kind)(std::string_view)) {
  const auto distance = [&](const std::string& head) {
    return std::tuple(unshared_letters(model, head), quant_of(head) != quant_of(model),
                      std::abs(bits_of(head) - bits_of(model)));
  };
  std::string best;
  for (const auto& [name, size] : files) {
    if (is_of_kind(name) && !is_split(name) && name != model && (best.empty() || distance(name) < distance(best)))
      best = name;
  }
  return best;
}

// The nearest to the model's folder, then by its name, and then at 16 bits: an encoder is small, and suffers
// from rounding more than a language model does.
std::string find_mmproj(const std::string& model, const FileSizes& files) {
  const auto distance = [&](const std::string& name) {
    return std::tuple(folder_of(name) != folder_of(model), folder_of(name).size(), unshared_letters(model, name),
                      bits_of(name) != 16, -bits_of(name), !has_quant(name, "F16"));
  };
  std::string best;
  for (const auto& [name, size] : files) {
    const bool is_near = model.starts_with(folder_of(name)) || to_lower_ascii(folder_of(name)) == "mmproj/";
    if (is_mmproj(name) && is_near && name != model && (best.empty() || distance(name) < distance(best))) best = name;
  }
  return best;
}

// In lower case. An underscore stays within its word, as in Q4_K_M.
std::vector<std::string> words_of(std::string_view name) {
  std::string text = to_lower_ascii(stem(name));
  std::ranges::replace(text, '.', '-');
  return split_list(text, '-');
}

bool is_format_word(const std::string& word) {
  constexpr std::array kFormats = {"q", "iq", "tq", "f", "bf", "fp", "mxfp", "nvfp"};
  const size_t digit = word.find_first_of("0123456789");
  return digit != kNone && std::ranges::count(kFormats, word.substr(0, digit)) > 0;
}

// The words of a file's name that say which model it is of, and not how it is stored.
std::vector<std::string> model_words(std::string_view name) {
  std::vector<std::string> words = words_of(name);
  std::erase_if(words,
                [](const std::string& word) { return word == "mmproj" || word == "ud" || is_format_word(word); });
  return words;
}

// x-Q4_K_M-imatrix is a model that was quantized with one.
bool is_importance_matrix(std::string_view name) {
  const std::vector<std::string> words = words_of(name);
  if (words.empty()) return false;
  return words.front().starts_with("imatrix") || (words.back() == "imatrix" && !names_format(stem(name)));
}

Selection select_gguf(const std::string& name, const FileSizes& files) {
  const std::vector<std::string> shards = shards_of(name);
  return {.files = shards,
          .gguf = shards.front(),
          .head = find_head(name, files, is_head),
          .block_drafter = find_head(name, files, is_block_drafter),
          .mmproj = find_mmproj(name, files)};
}

std::string choose_gguf(const Reference& reference, const std::vector<std::string>& models) {
  if (reference.quant.empty()) {
    return find_quant(models, "Q4_K_M").value_or(find_quant(models, "Q8_0").value_or(models.front()));
  }
  const std::optional<std::string> chosen = find_quant(models, reference.quant);
  if (!chosen) fail("{} has no {}; it has {}", reference.repository, reference.quant, list_quants(models));
  return *chosen;
}

Selection select_safetensors(const Reference& reference, const FileSizes& names) {
  const bool has_only_tiktoken = names.contains("tiktoken.model") && !names.contains("tokenizer.json");
  Selection selection{.files = {"config.json", has_only_tiktoken ? "tiktoken.model" : "tokenizer.json"},
                      .sharded = !names.contains("model.safetensors")};
  require(!selection.sharded || names.contains(std::string(kShardIndex)),
          "{} has neither a GGUF model nor safetensors weights", reference.repository);
  require(reference.quant.empty(), "{} has no GGUF files, so leave out :{}", reference.repository, reference.quant);
  for (const char* name : {"generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
                           "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
                           "modules.json", "sentence_bert_config.json", "config_sentence_transformers.json",
                           "1_Pooling/config.json", "preprocessor_config.json", "processor_config.json"}) {
    if (names.contains(name)) selection.files.emplace_back(name);
  }
  selection.files.emplace_back(selection.sharded ? kShardIndex : "model.safetensors");
  return selection;
}

}  // namespace

std::string quant_of(std::string_view name) {
  return std::string(stem(name).substr(stem(name).find_last_of("-.") + 1));
}

bool has_quant(std::string_view name, std::string_view quant) {
  const std::string text = "/" + to_lower_ascii(name) + "/";
  const std::string word = to_lower_ascii(quant);
  for (size_t at = text.find(word, 1); at != kNone; at = text.find(word, at + 1)) {
    if (std::string_view("-._/").find(text[at - 1]) != kNone &&
        std::string_view("-./").find(text[at + word.size()]) != kNone) {
      return true;
    }
  }
  return false;
}

bool names_format(std::string_view text) {
  std::string words = to_lower_ascii(text);
  std::ranges::replace_if(
      words, [](char c) { return c == '_' || c == '.'; }, '-');
  return std::ranges::any_of(split_list(words, '-'),
                             [](const std::string& word) { return is_format_word(word) || word.ends_with("bit"); });
}

bool is_companion(std::string_view name) {
  return is_mmproj(name) || is_importance_matrix(name) || is_head(name) || is_block_drafter(name) ||
         has_word(name, "eagle3") || has_word(name, "dspark");
}

std::string find_own_mmproj(const std::string& model, const FileSizes& files) {
  const std::string name = find_mmproj(model, files);
  const auto is_akin = [&](const std::string& other) { return model_words(other) == model_words(model); };
  if (name.empty() || is_akin(name)) return name;
  return std::ranges::all_of(gguf_models(files), is_akin) ? name : "";
}

std::vector<std::string> gguf_models(const FileSizes& files) {
  std::set<std::string> names;
  for (const auto& [name, size] : files) {
    if (name.ends_with(".gguf") && !is_companion(name)) names.insert(shards_of(name).front());
  }
  uint64_t whole = 0;
  for (const std::string& name : names) {
    if (!may_be_head(name)) whole = std::max(whole, count_weights(name, files));
  }
  std::erase_if(names,
                [&](const std::string& name) { return may_be_head(name) && count_weights(name, files) < whole / 4; });
  return {names.begin(), names.end()};
}

Selection select_files(const Reference& reference, const FileSizes& files) {
  if (!reference.file.empty()) {
    require(reference.file.ends_with(".gguf") && files.contains(reference.file), "{} has no GGUF file {}",
            reference.repository, reference.file);
    return select_gguf(reference.file, files);
  }
  const std::vector<std::string> models = gguf_models(files);
  return models.empty() ? select_safetensors(reference, files) : select_gguf(choose_gguf(reference, models), files);
}

}  // namespace sluice::hub
