// Reads a GGUF file's tokenizer.ggml.* settings.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/printable.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

using namespace text_step;

PreTokenizer pre_tokenizer_of(const Settings& settings) {
  const auto name = settings.get<std::string>("tokenizer.ggml.pre", "default");
  if (name != "default") return find_pre_tokenizer(name);
  // Ollama's converter does not name it, since all byte-level models of this family have the same.
  if (settings.get<std::string>("general.architecture", "") == "mistral3") return find_pre_tokenizer("tekken");
  log::warn("the model names no pre-tokenizer, so its prompts may be split wrongly");
  return find_pre_tokenizer(name);
}

// Some converters give a tokenizer of Gemma 4's kind only by the name of its pre-tokenizer.
std::string tokenizer_kind(const Settings& settings) {
  const auto pre = settings.get<std::string>("tokenizer.ggml.pre", "");
  const bool is_like_gemma = pre == "gemma4" || pre == "sarvam-moe" || pre == "domyn-small";
  if (is_like_gemma && settings.contains("tokenizer.ggml.merges")) return "gemma4";
  return settings.get<std::string>("tokenizer.ggml.model", "none");
}

TokenKind kind_of(int type) {
  enum Type : uint8_t { Unknown = 2, Control, UserDefined, Unused };
  switch (type) {
    case Unknown:
    case Control: return TokenKind::Control;
    case UserDefined: return TokenKind::UserDefined;
    case Unused: return TokenKind::Unused;
    default: return TokenKind::Normal;
  }
}

void read_tokens(const Settings& settings, TokenizerSpec& spec) {
  const auto spellings = settings.get<std::vector<std::string_view>>("tokenizer.ggml.tokens");
  spec.spellings = {spellings.begin(), spellings.end()};
  for (const int type : settings.get("tokenizer.ggml.token_type", std::vector<int>(spellings.size(), 1))) {
    const TokenKind kind = kind_of(type);
    if (kind == TokenKind::Control || kind == TokenKind::UserDefined) {
      spec.added.push_back({static_cast<Token>(spec.kinds.size())});
    }
    spec.kinds.push_back(kind);
  }
}

void read_merges(const Settings& settings, TokenizerSpec& spec) {
  const auto merges = settings.get<std::vector<std::string_view>>("tokenizer.ggml.merges");
  spec.merges.reserve(merges.size());
  for (const std::string_view merge : merges) {
    const size_t space = merge.find(' ', 1);
    if (space != std::string_view::npos) spec.merges.emplace_back(merge.substr(0, space), merge.substr(space + 1));
  }
}

// Files write "no such token" as -1 or as 2^32 - 1.
std::optional<Token> special_token(const Settings& settings, std::string_view role,
                                   std::optional<Token> fallback = {}) {
  const auto id = settings.find<int64_t>(fmt::format("tokenizer.ggml.{}_token_id", role));
  if (!id) return fallback;
  return *id < 0 || *id > INT32_MAX ? std::nullopt : std::optional(static_cast<Token>(*id));
}

void use_sentencepiece_alphabet(const Settings& settings, bool prefixes_by_default, TokenizerSpec& spec) {
  spec.alphabet = TokenizerSpec::Alphabet::SentencePiece;
  spec.byte_fallback = true;
  spec.fuse_unknown = true;
  spec.unknown = special_token(settings, "unknown");
  if (settings.get("tokenizer.ggml.add_space_prefix", prefixes_by_default)) {
    spec.normalizer.emplace_back(Prepend{std::string(kSpaceMark)});
  }
  spec.normalizer.emplace_back(Replace{Regex(" "), std::string(kSpaceMark)});
}

// Converters mark some of Gemma 4's special tokens as text, so that llama.cpp prints them. A message could then spell
// them.
void restore_gemma_markers(TokenizerSpec& spec) {
  for (const AddedToken& added : spec.added) {
    if (added.token >= std::ssize(spec.spellings)) continue;
    const std::string& spelling = spec.spellings[added.token];
    if (spelling.starts_with("<|") || spelling.ends_with("|>")) spec.kinds[added.token] = TokenKind::Control;
  }
}

TokenizerSpec read_word_piece(const Settings& settings) {
  const auto marker = [&](std::string_view role, Token usual) { return special_token(settings, role).value_or(usual); };
  TokenizerSpec spec;
  spec.word_piece = WordPiece{.unknown = marker("unknown", 100)};
  spec.alphabet = TokenizerSpec::Alphabet::SentencePiece;
  read_tokens(settings, spec);
  // The converter marks the tokens that start a word, where the source marks those that continue one.
  for (size_t token = 0; token < std::min(spec.spellings.size(), spec.kinds.size()); ++token) {
    std::string& spelling = spec.spellings[token];
    if (spelling.starts_with(kSpaceMark) && spelling != kSpaceMark) {
      spelling.erase(0, kSpaceMark.size());
    } else if (spec.kinds[token] == TokenKind::Normal) {
      spelling.insert(0, spec.word_piece->continuation);
    }
  }
  for (AddedToken& added : spec.added) added.normalized = true;

  const bool lowercase = settings.get("tokenizer.ggml.normalizer.lowercase", true);
  const bool strip_accents = settings.get("tokenizer.ggml.normalizer.strip_accents", lowercase);
  add_bert_normalizer({.strip_accents = strip_accents, .lowercase = lowercase}, spec.normalizer);
  add_bert_pre_tokenizer(spec.pre_tokenizer);
  // "seperator" is the key's spelling.
  spec.mark_as_bert(marker("cls", marker("bos", 101)), marker("seperator", 102));
  return spec;
}

}  // namespace

TokenizerSpec read_gguf_tokenizer(const Checkpoint& checkpoint) {
  const Settings& settings = checkpoint.settings();
  const std::string model = tokenizer_kind(settings);
  require(model != "none" && model != "no_vocab", "{} holds no tokenizer", checkpoint.path().string());
  if (model == "bert") return read_word_piece(settings);
  TokenizerSpec spec;
  bool adds_bos = true;
  if (model == "gpt2") {
    PreTokenizer pre = pre_tokenizer_of(settings);
    pre.nfc = settings.get("tokenizer.ggml.normalizer.nfc", pre.nfc);
    use_pre_tokenizer(pre, spec);
    adds_bos = pre.adds_bos;
    read_merges(settings, spec);
  } else if (model == "llama") {
    use_sentencepiece_alphabet(settings, /*prefixes_by_default=*/true, spec);
    spec.scores = settings.get<std::vector<float>>("tokenizer.ggml.scores");
    spec.bos = 1;
    spec.eos = 2;
  } else if (model == "gemma4") {
    use_sentencepiece_alphabet(settings, /*prefixes_by_default=*/false, spec);
    if (settings.get<std::string>("tokenizer.ggml.metaspace.prepend_scheme", "never") == "first") {
      spec.pre_tokenizer.emplace_back(Prepend{std::string(kSpaceMark), Prepend::When::IfAbsentAtStartOfText});
    }
    read_merges(settings, spec);
  } else {
    fail("the model has a tokenizer of the kind '{}', which sluice does not support", printable(model));
  }
  read_tokens(settings, spec);
  if (model == "gemma4") restore_gemma_markers(spec);

  spec.bos = special_token(settings, "bos", spec.bos);
  spec.eos = special_token(settings, "eos", spec.eos);
  // Gemma 4's first files say that it takes no BOS, without which it babbles.
  const bool is_gemma4 = settings.get<std::string>("general.architecture", "") == "gemma4";
  if (spec.bos && (is_gemma4 || settings.get("tokenizer.ggml.add_bos_token", adds_bos))) spec.prefix = {*spec.bos};
  if (spec.eos && settings.get("tokenizer.ggml.add_eos_token", false)) spec.suffix = {*spec.eos};
  spec.end_tokens = settings.get<std::vector<int>>("tokenizer.ggml.eos_token_ids", {});  // Ollama's
  for (const char* role : {"eot", "eom"}) {
    if (const std::optional<Token> token = special_token(settings, role)) spec.end_tokens.push_back(*token);
  }
  return spec;
}

}  // namespace sluice
