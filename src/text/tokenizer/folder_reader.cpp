// Reads a Hugging Face folder's tokenizer.json, and what its other files say about special tokens.

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/json.h"
#include "checkpoint/printable.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

using Json = nlohmann::json;
using namespace text_step;

constexpr int64_t kMaxTokens = 1 << 22;
constexpr size_t kMaxNesting = 32;

Token checked_id(int64_t id) {
  require(id >= 0 && id < kMaxTokens, "the tokenizer has a token with the impossible id {}", id);
  return static_cast<Token>(id);
}

// The library would cast any other number, whatever its size.
Token read_id(const Json& id) {
  require(id.is_number_integer(), "the tokenizer has a token whose id is not an integer");
  return checked_id(id.get<int64_t>());
}

void define_token(TokenizerSpec& spec, Token token, std::string spelling, TokenKind kind) {
  if (token >= std::ssize(spec.spellings)) {
    spec.spellings.resize(token + 1);
    spec.kinds.resize(token + 1, TokenKind::Unused);
  }
  spec.spellings[token] = std::move(spelling);
  spec.kinds[token] = kind;
}

// Builds the document, but sends model.vocab and model.merges straight to the spec, which is several times quicker.
class TokenizerParser final : public nlohmann::json_sax<Json> {
 public:
  TokenizerParser(Json& document, TokenizerSpec& spec) : document_(document), spec_(spec) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(int64_t value) override {
    if (table_ != Table::Vocabulary) return add(value);
    define_token(spec_, checked_id(value), key_, TokenKind::Normal);
    return true;
  }
  bool number_unsigned(uint64_t value) override { return number_integer(static_cast<int64_t>(value)); }
  bool number_float(double value, const std::string& /*text*/) override { return add(value); }
  bool binary(binary_t& /*value*/) override { return false; }

  bool string(std::string& value) override {
    if (table_ == Table::Merges) {
      const size_t space = value.find(' ');
      require(space != std::string::npos, "tokenizer.json has a merge that is not two tokens");
      spec_.merges.emplace_back(value.substr(0, space), value.substr(space + 1));
    } else if (table_ == Table::MergePair) {
      auto& [left, right] = spec_.merges.back();
      (left.empty() ? left : right) = value;
    } else {
      return add(value);
    }
    return true;
  }

  bool key(std::string& name) override {
    key_ = name;
    if (open_.size() == 1) in_model_ = name == "model";
    return true;
  }

  bool start_object(size_t /*size*/) override { return enter("vocab", Table::Vocabulary) || open(Json::object()); }
  bool start_array(size_t /*size*/) override {
    if (table_ != Table::Merges) return enter("merges", Table::Merges) || open(Json::array());
    spec_.merges.emplace_back();
    table_ = Table::MergePair;
    return true;
  }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    if (table_ == Table::None) open_.pop_back();
    table_ = table_ == Table::MergePair ? Table::Merges : Table::None;
    return true;
  }

  bool parse_error(size_t position, const std::string& /*token*/, const Json::exception& /*error*/) override {
    fail("tokenizer.json is not valid JSON at byte {}", position);
  }

 private:
  enum class Table : uint8_t { None, Vocabulary, Merges, MergePair };

  bool enter(std::string_view name, Table table) {
    if (table_ != Table::None || !in_model_ || open_.size() != 2 || key_ != name) return false;
    table_ = table;
    return true;
  }
  Json& next_slot() {
    require(table_ == Table::None, "tokenizer.json has a malformed vocabulary or list of merges");
    if (open_.empty()) return document_;
    return open_.back()->is_array() ? open_.back()->emplace_back() : (*open_.back())[key_];
  }
  bool add(Json value) {
    next_slot() = std::move(value);
    return true;
  }
  bool open(Json container) {
    require(open_.size() < kMaxNesting, "tokenizer.json is nested too deeply");
    open_.push_back(&(next_slot() = std::move(container)));
    return true;
  }

  Json& document_;
  TokenizerSpec& spec_;
  std::vector<Json*> open_;
  std::string key_;
  bool in_model_ = false;
  Table table_ = Table::None;
};

// Null if absent.
const Json& member(const Json& object, const char* name) {
  static const Json absent;
  const auto found = object.find(name);
  return found == object.end() ? absent : *found;
}

bool flag(const Json& object, const char* name, bool fallback = false) {
  const Json& value = member(object, name);
  return value.is_null() ? fallback : value.get<bool>();
}

std::string text(const Json& object, const char* name, const char* fallback = "") {
  const Json& value = member(object, name);
  return value.is_null() ? fallback : value.get<std::string>();
}

Json read_side_file(const Checkpoint& checkpoint, std::string_view name) {
  const std::optional<std::string> content = checkpoint.side_file(name);
  return content ? parse_json_object(*content, name) : Json();
}

Regex read_pattern(const Json& step) {
  const Json& pattern = step.at("pattern");
  return pattern.contains("Regex") ? Regex(text(pattern, "Regex")) : Regex::literal(text(pattern, "String"));
}

Split::Behavior read_behavior(const Json& step) {
  const std::string name = text(step, "behavior", "Isolated");
  if (name == "Isolated") return Split::Behavior::Isolated;
  if (name == "Removed") return Split::Behavior::Removed;
  if (name == "MergedWithPrevious") return Split::Behavior::MergedWithPrevious;
  if (name == "MergedWithNext") return Split::Behavior::MergedWithNext;
  if (name == "Contiguous") return Split::Behavior::Contiguous;
  fail("tokenizer.json splits text in the manner '{}', which sluice does not support", printable(name));
}

void read_normalizer(const Json& step, std::vector<TextStep>& steps) {
  if (step.is_null()) return;
  const std::string type = text(step, "type");
  if (type == "Sequence") {
    for (const Json& inner : step.at("normalizers")) read_normalizer(inner, steps);
  } else if (type == "NFC" || type == "NFD") {
    steps.emplace_back(Normalize{type == "NFC" ? NormalForm::Nfc : NormalForm::Nfd});
  } else if (type == "NFKC" || type == "NFKD") {
    steps.emplace_back(Normalize{type == "NFKC" ? NormalForm::Nfkc : NormalForm::Nfkd});
  } else if (type == "Prepend") {
    steps.emplace_back(Prepend{text(step, "prepend")});
  } else if (type == "Replace") {
    steps.emplace_back(Replace{read_pattern(step), text(step, "content")});
  } else if (type == "Lowercase") {
    steps.emplace_back(Lowercase{});
  } else if (type == "BertNormalizer") {
    const bool lowercase = flag(step, "lowercase", true);
    add_bert_normalizer({.clean = flag(step, "clean_text", true),
                         .isolate_chinese = flag(step, "handle_chinese_chars", true),
                         .strip_accents = flag(step, "strip_accents", lowercase),
                         .lowercase = lowercase},
                        steps);
  } else {
    fail("tokenizer.json has the normalizer '{}', which sluice does not support", printable(type));
  }
}

void read_metaspace(const Json& step, std::vector<TextStep>& steps) {
  const std::string mark = text(step, "replacement");
  require(mark == kSpaceMark, "tokenizer.json spells a space '{}', which sluice does not support", printable(mark));
  steps.emplace_back(Replace{Regex(" "), mark});
  const std::string scheme = text(step, "prepend_scheme", flag(step, "add_prefix_space", true) ? "always" : "never");
  if (scheme != "never") {
    steps.emplace_back(
        Prepend{mark, scheme == "first" ? Prepend::When::IfAbsentAtStartOfText : Prepend::When::IfAbsent});
  }
  if (flag(step, "split", true)) steps.emplace_back(Split{Regex(mark), Split::Behavior::MergedWithNext});
}

void read_pre_tokenizer(const Json& step, TokenizerSpec& spec) {
  if (step.is_null()) return;
  std::vector<TextStep>& steps = spec.pre_tokenizer;
  const std::string type = text(step, "type");
  if (type == "Sequence") {
    for (const Json& inner : step.at("pretokenizers")) read_pre_tokenizer(inner, spec);
  } else if (type == "Split") {
    steps.emplace_back(Split{read_pattern(step), read_behavior(step), flag(step, "invert")});
  } else if (type == "Digits") {
    steps.emplace_back(Split{Regex(flag(step, "individual_digits") ? R"(\p{N})" : R"(\p{N}+)")});
  } else if (type == "Punctuation") {
    steps.emplace_back(Split{Regex(kPunctuationPattern), read_behavior(step)});
  } else if (type == "BertPreTokenizer") {
    add_bert_pre_tokenizer(steps);
  } else if (type == "Metaspace") {
    read_metaspace(step, steps);
  } else if (type == "ByteLevel") {
    if (flag(step, "add_prefix_space")) steps.emplace_back(Prepend{" ", Prepend::When::IfAbsent});
    if (flag(step, "use_regex", true)) steps.emplace_back(Split{Regex(kGpt2Pattern)});
    steps.emplace_back(SpellBytes{});
    spec.alphabet = TokenizerSpec::Alphabet::ByteLevel;
  } else {
    fail("tokenizer.json has the pre-tokenizer '{}', which sluice does not support", printable(type));
  }
}

void append_marker(const Json& step, const Json& item, std::vector<Token>& tokens) {
  const std::string name = text(item.at("SpecialToken"), "id");
  for (const Json& id : step.at("special_tokens").at(name).at("ids")) tokens.push_back(read_id(id));
}

// None unless it has A and then B, and token type 1 begins with B or nowhere.
std::optional<PairTemplate> read_pair_template(const Json& step) {
  PairTemplate pair{.second_segment = false};
  std::vector<Token>* side = &pair.before;
  std::string texts;
  for (const Json& item : member(step, "pair")) {
    const bool is_text = item.contains("Sequence");
    const Json& part = item.at(is_text ? "Sequence" : "SpecialToken");
    if (is_text) {
      texts += text(part, "id");
      side = texts == "A" ? &pair.between : &pair.after;
      pair.second_segment = texts == "AB" && member(part, "type_id") == 1;
    } else {
      append_marker(step, item, *side);
    }
    if (member(part, "type_id") != (pair.second_segment ? 1 : 0)) return std::nullopt;
  }
  return texts == "AB" ? std::optional(pair) : std::nullopt;
}

void read_template(const Json& step, TokenizerSpec& spec) {
  std::vector<Token>* side = &spec.prefix;
  for (const Json& item : step.at("single")) {
    if (item.contains("Sequence")) {
      side = &spec.suffix;
    } else {
      append_marker(step, item, *side);
    }
  }
  spec.pair = read_pair_template(step);
}

void read_post_processor(const Json& step, TokenizerSpec& spec) {
  if (step.is_null()) return;
  const std::string type = text(step, "type");
  if (type == "Sequence") {
    for (const Json& inner : step.at("processors")) read_post_processor(inner, spec);
  } else if (type == "TemplateProcessing") {
    read_template(step, spec);
  } else if (type == "BertProcessing") {
    spec.mark_as_bert(read_id(step.at("cls").at(1)), read_id(step.at("sep").at(1)));
  } else if (type != "ByteLevel") {  // which only adjusts offsets
    fail("tokenizer.json has the post-processor '{}', which sluice does not support", printable(type));
  }
}

void read_added_token(const Json& entry, Token token, TokenizerSpec& spec) {
  const bool special = flag(entry, "special");
  define_token(spec, token, text(entry, "content"), special ? TokenKind::Control : TokenKind::UserDefined);
  spec.added.push_back({token, flag(entry, "normalized", !special), flag(entry, "single_word"), flag(entry, "lstrip"),
                        flag(entry, "rstrip")});
}

// A token is named by its spelling, or by an object that holds it.
std::optional<Token> named_token(const TokenizerSpec& spec, const Json& name) {
  if (name.is_null()) return std::nullopt;
  const std::string spelling = name.is_object() ? text(name, "content") : name.get<std::string>();
  const auto found = std::find(spec.spellings.rbegin(), spec.spellings.rend(), spelling);
  if (spelling.empty() || found == spec.spellings.rend()) return std::nullopt;
  return static_cast<Token>(spec.spellings.rend() - found - 1);
}

WordPiece read_word_piece(const Json& model, const TokenizerSpec& spec) {
  const std::optional<Token> unknown = named_token(spec, member(model, "unk_token"));
  if (!unknown) fail("tokenizer.json holds a WordPiece model without a token for unknown words");
  const Json& longest_word = member(model, "max_input_chars_per_word");
  require(longest_word.is_number_integer() && longest_word >= 0,
          "tokenizer.json has no count in max_input_chars_per_word");
  return {text(model, "continuing_subword_prefix"), longest_word.get<size_t>(), *unknown};
}

void read_model(const Json& model, TokenizerSpec& spec) {
  // The oldest files name no type.
  const std::string type = text(model, "type", model.contains("max_input_chars_per_word") ? "WordPiece" : "BPE");
  if (type == "WordPiece") {
    spec.word_piece = read_word_piece(model, spec);
    return;
  }
  require(type == "BPE", "tokenizer.json holds a {} model, and sluice reads only BPE and WordPiece", printable(type));
  for (const char* affix : {"continuing_subword_prefix", "end_of_word_suffix"}) {
    require(text(model, affix).empty(), "tokenizer.json sets {}, which sluice does not support", affix);
  }
  spec.ignore_merges = flag(model, "ignore_merges");
  spec.byte_fallback = flag(model, "byte_fallback");
  spec.fuse_unknown = flag(model, "fuse_unk");
  spec.unknown = named_token(spec, member(model, "unk_token"));
}

// One id or a list of them. Those outside the vocabulary are placeholders, such as -1.
std::vector<Token> listed_tokens(const TokenizerSpec& spec, const Settings& settings, const std::string& key) {
  const auto found = settings.entries().find(key);
  if (found == settings.entries().end()) return {};
  std::vector<int64_t> ids;
  if (const auto* one = std::get_if<int64_t>(&found->second)) ids = {*one};
  if (const auto* several = std::get_if<std::vector<int64_t>>(&found->second)) ids = *several;
  std::erase_if(ids, [&](int64_t id) { return id < 0 || id >= std::ssize(spec.spellings); });
  return {ids.begin(), ids.end()};
}

void read_special_tokens(const Checkpoint& checkpoint, TokenizerSpec& spec) {
  const Json config = read_side_file(checkpoint, "tokenizer_config.json");
  const Json names = read_side_file(checkpoint, "special_tokens_map.json");
  const Settings& settings = checkpoint.settings();

  for (const auto& entry : member(config, "added_tokens_decoder").items()) {
    const Token token = read_id(Json::parse(entry.key()));
    const bool known = token < std::ssize(spec.kinds) && spec.kinds[token] != TokenKind::Unused;
    if (!known) read_added_token(entry.value(), token, spec);
  }

  const auto special_token = [&](const char* name, const char* id) -> std::optional<Token> {
    if (config.contains(name)) return named_token(spec, member(config, name));
    if (names.contains(name)) return named_token(spec, member(names, name));
    const std::vector<Token> ids = listed_tokens(spec, settings, fmt::format("config.{}", id));
    return ids.empty() ? std::nullopt : std::optional(ids.front());
  };
  spec.bos = special_token("bos_token", "bos_token_id");
  spec.eos = special_token("eos_token", "eos_token_id");
  const std::string ends = "generation_config.eos_token_id";
  spec.end_tokens = listed_tokens(spec, settings, settings.contains(ends) ? ends : "config.eos_token_id");

  const auto override_template = [&](const char* name, std::optional<Token> token, std::vector<Token>& side) {
    if (token && !member(config, name).is_null()) side.assign(flag(config, name) ? 1 : 0, *token);
  };
  override_template("add_bos_token", spec.bos, spec.prefix);
  override_template("add_eos_token", spec.eos, spec.suffix);
}

TokenizerSpec read_ranked_tokens(const Checkpoint& checkpoint) {
  const std::optional<std::string> ranks = checkpoint.side_file("tiktoken.model");
  const bool is_known =
      member(read_side_file(checkpoint, "tokenizer_config.json"), "tokenizer_class") == "TikTokenTokenizer";
  require(ranks && is_known, "{} has no tokenizer.json", checkpoint.path().string());
  TokenizerSpec spec = read_tiktoken(*ranks);
  read_special_tokens(checkpoint, spec);
  spec.scores.resize(spec.spellings.size(), NAN);  // no merge makes an added token
  return spec;
}

}  // namespace

TokenizerSpec read_folder_tokenizer(const Checkpoint& checkpoint) try {
  const std::optional<std::string> content = checkpoint.side_file("tokenizer.json");
  if (!content) return read_ranked_tokens(checkpoint);
  TokenizerSpec spec{.alphabet = TokenizerSpec::Alphabet::SentencePiece};
  Json document;
  TokenizerParser parser(document, spec);
  Json::sax_parse(*content, &parser);

  for (const Json& entry : member(document, "added_tokens")) read_added_token(entry, read_id(entry.at("id")), spec);
  read_model(document.at("model"), spec);
  if (flag(read_side_file(checkpoint, "sentence_bert_config.json"), "do_lower_case")) {
    spec.normalizer.emplace_back(Lowercase{});
  }
  read_normalizer(member(document, "normalizer"), spec.normalizer);
  read_pre_tokenizer(member(document, "pre_tokenizer"), spec);
  read_post_processor(member(document, "post_processor"), spec);
  read_special_tokens(checkpoint, spec);
  return spec;
} catch (const Json::exception& error) {
  fail("the tokenizer files in {} are malformed: {}", checkpoint.path().string(), error.what());
}

}  // namespace sluice
