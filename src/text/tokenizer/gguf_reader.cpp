// Reads a GGUF file's tokenizer.ggml.* settings.

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/printable.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

using namespace text_step;

// A GGUF file only names its pre-tokenizer. This is what the source tokenizers of those names do.
struct Family {
  std::vector<std::string_view> names;
  std::vector<std::string> patterns;  // each splits the pieces of the one before
  bool nfc = false;
  bool ignore_merges = false;
  bool adds_bos = false;  // where the file does not say
};

std::vector<Family> families() {
  const std::string contraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
  const std::string spaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::string lead = R"([^\r\n\p{L}\p{N}]?)";
  const auto gpt4 = [&](const char* digits) {
    return contraction + "|" + lead + R"(\p{L}+|)" + digits + R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|)" + spaces;
  };
  const auto by_case = [&](const std::string& ending, const char* digits) {
    const std::string upper = R"([\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}])";
    const std::string lower = R"([\p{Ll}\p{Lm}\p{Lo}\p{M}])";
    return lead + upper + "*" + lower + "+" + ending + "|" + lead + upper + "+" + lower + "*" + ending + "|" + digits +
           R"(| ?[^\s\p{L}\p{N}]+[\r\n/]*|)" + spaces;
  };
  const std::string gpt2(kGpt2Pattern);
  const char* const digit = R"(\p{N})";
  const char* const three_digits = R"(\p{N}{1,3})";
  const std::string qwen35 =
      contraction + "|" + lead + R"([\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|)" + spaces;
  const std::string deepseek_v3 =
      R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|)" + spaces;
  const std::string deepseek_east_asian = R"([\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+)";
  // Cased letters, less the blocks that DeepSeek's long list of them leaves out.
  const std::string deepseek_letters =
      R"(\s?[^\P{L&}\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7fa})"
      R"(\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]+)";
  const std::string deepseek_signs =
      R"(\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+)";
  return {
      {{"gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "jais", "trillion", "granite-docling", "exaone4"}, {gpt2}},
      {{"mpt", "olmo"}, {gpt2}, /*nfc=*/true},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"}, {digit, gpt2}},
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2"},
       .patterns = {gpt4(three_digits)},
       .ignore_merges = true,
       .adds_bos = true},
      {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {gpt4(three_digits)}},
      {.names = {"glm4"}, .patterns = {gpt4(three_digits)}, .ignore_merges = true},
      {{"qwen2", "deepseek-r1-qwen"}, {gpt4(digit)}, /*nfc=*/true},
      {{"stablelm2", "hunyuan", "megrez", "solar-open"}, {gpt4(digit)}},
      {{"qwen35"}, {qwen35}, /*nfc=*/true},
      {.names = {"tekken", "pixtral"}, .patterns = {by_case("", digit)}, .ignore_merges = true, .adds_bos = true},
      {{"gpt-4o", "llama4", "minimax-m2"}, {by_case(contraction + "?", three_digits)}},
      {{"deepseek-llm"}, {R"([\r\n])", deepseek_letters, deepseek_signs, R"(\s+$)", deepseek_east_asian, R"(\p{N}+)"}},
      {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", deepseek_east_asian, digit}},
      {{"deepseek-v3", "hunyuan-dense"}, {three_digits, R"([\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+)", deepseek_v3}},
      {{"falcon"}, {std::string(kPunctuationPattern) + "+", gpt2, "[0-9]{3}"}},
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, R"(\p{N}+)", "[0-9]{3}"}},
  };
}

Family find_family(const Settings& settings) {
  const auto name = settings.get<std::string>("tokenizer.ggml.pre", "default");
  if (name == "default") log::warn("the model names no pre-tokenizer, so its prompts may be split wrongly");
  for (Family& family : families()) {
    if (std::find(family.names.begin(), family.names.end(), name) != family.names.end()) return std::move(family);
  }
  fail("the model uses the pre-tokenizer '{}', which sluice does not know", printable(name));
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
  const auto model = settings.get<std::string>("tokenizer.ggml.model", "none");
  require(model != "none" && model != "no_vocab", "{} holds no tokenizer", checkpoint.path().string());
  if (model == "bert") return read_word_piece(settings);
  TokenizerSpec spec;
  bool adds_bos = true;
  if (model == "gpt2") {
    const Family family = find_family(settings);
    if (family.nfc) spec.normalizer.emplace_back(Normalize{NormalForm::Nfc});
    for (const std::string& pattern : family.patterns) spec.pre_tokenizer.emplace_back(Split{Regex(pattern)});
    spec.pre_tokenizer.emplace_back(SpellBytes{});
    spec.ignore_merges = family.ignore_merges;
    adds_bos = family.adds_bos;
    read_merges(settings, spec);
  } else if (model == "llama") {
    use_sentencepiece_alphabet(settings, /*prefixes_by_default=*/true, spec);
    spec.scores = settings.get<std::vector<float>>("tokenizer.ggml.scores");
    spec.bos = 1;
    spec.eos = 2;
  } else if (model == "gemma4") {
    use_sentencepiece_alphabet(settings, /*prefixes_by_default=*/false, spec);
    read_merges(settings, spec);
  } else {
    fail("the model has a tokenizer of the kind '{}', which sluice does not support", printable(model));
  }
  read_tokens(settings, spec);
  if (model == "gemma4") restore_gemma_markers(spec);

  spec.bos = special_token(settings, "bos", spec.bos);
  spec.eos = special_token(settings, "eos", spec.eos);
  if (spec.bos && settings.get("tokenizer.ggml.add_bos_token", adds_bos)) spec.prefix = {*spec.bos};
  if (spec.eos && settings.get("tokenizer.ggml.add_eos_token", false)) spec.suffix = {*spec.eos};
  for (const char* role : {"eot", "eom"}) {
    if (const std::optional<Token> token = special_token(settings, role)) spec.end_tokens.push_back(*token);
  }
  return spec;
}

}  // namespace sluice
