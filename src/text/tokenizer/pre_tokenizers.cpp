#include "text/tokenizer/pre_tokenizers.h"

#include <algorithm>

#include "base/error.h"
#include "checkpoint/printable.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

constexpr const char* kContraction = "(?i:'s|'t|'re|'ve|'m|'ll|'d)";
constexpr const char* kLead = R"([^\r\n\p{L}\p{N}]?)";
constexpr const char* kDigit = R"(\p{N})";
constexpr const char* kDigits = R"(\p{N}+)";
constexpr const char* kThreeDigits = R"(\p{N}{1,3})";
constexpr const char* kSigns = R"( ?[^\s\p{L}\p{N}]+[\r\n]*)";
constexpr const char* kSignsAndSlashes = R"( ?[^\s\p{L}\p{N}]+[\r\n/]*)";
constexpr const char* kSpaces = R"(\s*[\r\n]+|\s+(?!\S)|\s+)";
constexpr const char* kHanAndKana = R"([\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+)";

std::string any_of(const std::vector<std::string>& patterns) {
  std::string joined;
  for (const std::string& pattern : patterns) joined += (joined.empty() ? "" : "|") + pattern;
  return joined;
}

std::string words(std::string_view letters = R"(\p{L}+)") { return fmt::format("{}{}", kLead, letters); }

// A word ends where a capital follows a small letter.
std::string cased_words(bool with_contraction, std::string_view restriction = "") {
  const std::string upper = fmt::format(R"([\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{}])", restriction);
  const std::string lower = fmt::format(R"([\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{}])", restriction);
  const std::string ending = with_contraction ? std::string(kContraction) + "?" : "";
  return any_of({words(upper + "*" + lower + "+" + ending), words(upper + "+" + lower + "*" + ending)});
}

// Threes of digits, counted back from the run's `end`. Only a run's first group looks ahead, so time stays linear.
std::string thousands(std::string_view digit, std::string_view end) {
  return fmt::format(R"((?<!{0}){0}{{1,3}}(?=(?:{0}{{3}})*+{1})|\G(?<={0}){0}{{3}})", digit, end);
}

std::string gpt4(const char* digits) { return any_of({kContraction, words(), digits, kSigns, kSpaces}); }

std::vector<PreTokenizer> like_gpt2() {
  const std::string gpt2(kGpt2Pattern);
  const std::string bloom = R"( ?[^(\s|.,!?\x{2026}\x{3002}\x{ff0c}\x{3001}\x{964}\x{6d4}\x{60c})]+)";
  return {
      {{"gpt-2", "phi-2", "gigachat", "a.x-4.0", "mellum", "jais", "trillion", "granite-docling", "exaone4", "jina-es",
        "jina-de", "jina-v2-es", "jina-v2-de", "jina-v1-en", "jina-v2-code", "roberta-bpe"},
       {gpt2}},
      {.names = {"mpt", "olmo", "modern-bert"}, .patterns = {gpt2}, .nfc = true},
      {{"smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"}, {kDigit, gpt2}},
      {{"falcon"}, {std::string(kPunctuationPattern) + "+", gpt2, "[0-9]{3}"}},
      {{"bloom", "poro-chat", "gpt3-finnish"}, {bloom}},
      {{"viking"}, {bloom, kDigit}},
      {{"superbpe"}, {kDigits, thousands(R"(\d)", R"((?!\d))")}},
      {{"default"}, {R"([\p{P}$+<=>^~|]+)", gpt2, kDigits, "[0-9]{3}"}},
  };
}

std::vector<PreTokenizer> like_gpt4() {
  const std::string marked_words = words(R"([\p{L}\p{M}]+)");
  const std::string phrases = words(R"(\p{L}[\p{L}\p{M}]*(?: \p{L}[\p{L}\p{M}]*)*)");
  std::string halving_spaces = R"(\s*[\r\n]+)";
  for (int count = 512; count >= 4; count /= 2) halving_spaces += fmt::format(R"(|\s{{{}}}(?!\S))", count);
  return {
      {.names = {"llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"},
       .patterns = {gpt4(kThreeDigits)},
       .ignore_merges = true,
       .adds_bos = true},
      {{"dbrx", "smaug-bpe", "chatglm-bpe"}, {gpt4(kThreeDigits)}},
      {.names = {"glm4", "glm5"}, .patterns = {gpt4(kThreeDigits)}, .ignore_merges = true},
      {.names = {"qwen2", "deepseek-r1-qwen"}, .patterns = {gpt4(kDigit)}, .nfc = true},
      {{"stablelm2", "hunyuan", "megrez", "solar-open", "grok-2", "kormo", "f2llmv2", "domyn-edge", "bailingmoe",
        "bailingmoe2", "llada-moe"},
       {gpt4(kDigit)}},
      {.names = {"qwen35"},
       .patterns = {any_of({kContraction, marked_words, kDigit, R"( ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*)", kSpaces})},
       .nfc = true},
      {.names = {"minicpm5"}, .patterns = {kThreeDigits, gpt4(kDigits)}, .ignore_merges = true},
      {{"laguna"}, {R"([^\n]+|\n+)", gpt4(kDigit)}},
      {{"ufakzeka"}, {any_of({words(), kDigit, kSigns, kSpaces})}},
      {{"seed-coder"}, {any_of({kContraction, words(), kDigit, R"( ?[^\s\p{L}\p{N}]+)", kSpaces})}},
      {{"exaone-moe"}, {any_of({kContraction, phrases, kDigit, R"( ?[^\s\p{L}\p{N}]+[\r\n/]?)", kSpaces})}},
      {{"k2-horizon"},
       {any_of({kContraction, words(R"([\p{L}\p{M}\x{200c}\x{200d}]+)"), kThreeDigits, kSigns, kSpaces})}},
      {{"jais-2"}, {any_of({kContraction, words(), kThreeDigits, kSigns, halving_spaces, R"(\s{1,2}(?!\S)|\s)"})}},
  };
}

std::vector<PreTokenizer> like_gpt4o() {
  const std::string gpt4o = any_of({cased_words(true), kThreeDigits, kSignsAndSlashes, kSpaces});
  // \b as the source's Oniguruma has it, which unlike PCRE2 counts marks as part of a word.
  const std::string word_end = R"((?![\p{Alphabetic}\p{M}\d\p{Pc}\xb2\xb3\xb9\xbc-\xbe]))";
  const std::string east_asian =
      R"([\x{ac00}-\x{d7a3}\x{3131}-\x{318e}]+|[\x{ff01}\x{2026}\x{201c}\x{201d}\x{2018}\x{2019}\x{2014}\x{ff1a})"
      R"(\x{ff1b}\x{ff0c}\x{3001}-\x{303f}\x{fe30}-\x{fe4f}]+|[\x{3105}-\x{312f}]+)";
  return {
      {{"gpt-4o", "llama4", "minimax-m2", "kanana2", "talkie"}, {gpt4o}},
      {.names = {"inkling2", "granite-embed-multi-97m"}, .patterns = {gpt4o}, .ignore_merges = true},
      {{"tiny_aya", "cohere2moe"}, {thousands(R"(\d)", word_end), gpt4o}},
      {.names = {"tekken", "pixtral", "nemotron-3.5-embed"},
       .patterns = {any_of({cased_words(false), kDigit, kSignsAndSlashes, kSpaces})},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"tekken-num3"},
       .patterns = {any_of({cased_words(false), thousands(kDigit, R"((?!\p{N}))"), kSignsAndSlashes, kSpaces})},
       .ignore_merges = true,
       .adds_bos = true},
      {.names = {"kimi-k2"},
       .patterns = {any_of({R"(\p{Han}+)", cased_words(true, R"(&&[^\p{Han}])"), kThreeDigits, kSigns, kSpaces})},
       .ignore_merges = true},
      {.names = {"youtu"},
       .patterns = {any_of({east_asian, kHanAndKana}), any_of({cased_words(true), kDigit, kSignsAndSlashes, kSpaces})},
       .ignore_merges = true},
      {{"flint"}, {kThreeDigits, kHanAndKana, any_of({cased_words(true), R"( ?[\p{P}\p{S}]+[\r\n]*)", kSpaces})}},
  };
}

std::vector<PreTokenizer> like_deepseek() {
  const std::string v3_words = R"([!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)";
  const std::string east_asian = R"([\x{800}-\x{9fa5}\x{ac00}-\x{d7ff}]+)";
  // Cased letters, less the blocks that DeepSeek's long list of them leaves out.
  const std::string letters =
      R"(\s?[^\P{L&}\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7fa})"
      R"(\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{16e40}-\x{1df2a}]+)";
  const std::string signs = R"(\s?[!-/:-~\x{ff01}-\x{ff0f}\x{ff1a}-\x{ff5e}\x{2018}-\x{201f}\x{3000}-\x{3002}]+)";
  return {
      {{"deepseek-llm"}, {R"([\r\n])", letters, signs, R"(\s+$)", east_asian, kDigits}},
      {{"deepseek-coder"}, {R"([\r\n])", R"(\s?\p{L}+)", R"(\s?\p{P}+)", east_asian, kDigit}},
      {{"deepseek-v3", "hunyuan-dense", "hy_v4", "joyai-llm"},
       {kThreeDigits, kHanAndKana, any_of({v3_words, R"( ?[\p{P}\p{S}]+[\r\n]*)", kSpaces})}},
      {{"spark2_5"},
       {kThreeDigits, kHanAndKana, any_of({v3_words, R"( ?[\p{P}\p{S}]+|[\r\n]|\s+(?!\S)|\s+)"}), kDigit}},
  };
}

}  // namespace

PreTokenizer find_pre_tokenizer(std::string_view name) {
  for (const auto group : {like_gpt2, like_gpt4, like_gpt4o, like_deepseek}) {
    for (PreTokenizer& each : group()) {
      if (std::ranges::count(each.names, name) > 0) return std::move(each);
    }
  }
  fail("the model uses the pre-tokenizer '{}', which sluice does not know", printable(name));
}

void use_pre_tokenizer(const PreTokenizer& pre, TokenizerSpec& spec) {
  using namespace text_step;
  if (pre.nfc) spec.normalizer.emplace_back(Normalize{NormalForm::Nfc});
  for (const std::string& pattern : pre.patterns) spec.pre_tokenizer.emplace_back(Split{Regex(pattern)});
  spec.pre_tokenizer.emplace_back(SpellBytes{});
  spec.ignore_merges = pre.ignore_merges;
}

}  // namespace sluice
