#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <array>
#include <map>

#include "base/error.h"
#include "base/os/memory.h"
#include "base/strings.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/model_file.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/merger.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

constexpr size_t kMaxTextBytes = size_t{1} << 29;  // a word's symbols are counted in an int
constexpr size_t kMaxSteps = 64;                   // each is a level of recursion

// Many files name only one of the tokens with which their model ends a reply.
constexpr auto kEndSpellings = std::to_array<std::string_view>(
    {"<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<|return|>", "<|call|>",
     "<end_of_turn>", "<turn|>", "<|tool_response>", "<eos>", "<EOT>", "<|EOT|>", "<|eot|>", "[EOT]", "[EOS]",
     "<｜end▁of▁sentence｜>"});

std::string normalize(const TokenizerSpec& spec, std::string_view text) {
  std::string result;
  run_steps(spec.normalizer, text, false, [&](std::string_view piece) { result += piece; });
  return result;
}

std::string spelling_of(const TokenizerSpec& spec, std::string_view bytes) {
  if (spec.word_piece) return spec.word_piece->spelling_of(bytes);
  return spec.alphabet == TokenizerSpec::Alphabet::ByteLevel ? spell_bytes(bytes) : replace_all(bytes, " ", kSpaceMark);
}

bool prepends_space(const std::vector<TextStep>& steps) {
  return std::any_of(steps.begin(), steps.end(), [](const TextStep& step) {
    const auto* prepend = std::get_if<text_step::Prepend>(&step);
    return prepend != nullptr && prepend->prefix == kSpaceMark;
  });
}

TokenizerSpec checked(TokenizerSpec spec) {
  const size_t size = spec.spellings.size();
  require(size > 0, "the tokenizer has no tokens");
  require(spec.kinds.size() == size, "the tokenizer has {} tokens but {} token types", size, spec.kinds.size());
  require(spec.scores.empty() || spec.scores.size() == size, "the tokenizer has {} tokens but {} scores", size,
          spec.scores.size());
  require(spec.normalizer.size() + spec.pre_tokenizer.size() <= kMaxSteps, "the tokenizer has more than {} steps",
          kMaxSteps);
  const auto check = [&](Token token) {
    require(static_cast<size_t>(token) < size, "the tokenizer names token {} but has only {}", token, size);
  };
  for (const AddedToken& added : spec.added) check(added.token);
  for (const Token token : spec.prefix) check(token);
  for (const Token token : spec.suffix) check(token);
  if (spec.pair) {
    for (const auto* markers : {&spec.pair->before, &spec.pair->between, &spec.pair->after}) {
      std::for_each(markers->begin(), markers->end(), check);
    }
  }
  if (spec.word_piece) check(spec.word_piece->unknown);
  for (const std::optional<Token>& token : {spec.bos, spec.eos, spec.unknown}) check(token.value_or(0));
  return spec;
}

// Unlike clear(), frees the memory.
template <class T>
void discard(std::vector<T>& list) {
  list = std::vector<T>();
}

}  // namespace

struct Tokenizer::Parts {
  TokenizerSpec spec;  // less its spellings, merges and scores, which the merger keeps in less room
  Merger merger;
  std::map<std::string, Token, std::less<>> added_by_spelling;
  AddedTokens raw_added;
  AddedTokens normalized_added;
  StringTable bytes;

  explicit Parts(TokenizerSpec source) : spec(checked(std::move(source))), merger(spec) {
    for (const AddedToken& added : spec.added) added_by_spelling.emplace(spec.spellings[added.token], added.token);
    gather_end_tokens();
    index_added_tokens();
    spell_out_bytes();
    discard(spec.spellings);
    discard(spec.merges);
    discard(spec.scores);
  }

  void gather_end_tokens() {
    std::vector<Token>& ends = spec.end_tokens;
    if (spec.eos) ends.push_back(*spec.eos);
    // In the Harmony format <|end|> closes one message of several in a reply.
    const bool harmony = added_by_spelling.contains("<|return|>") && added_by_spelling.contains("<|call|>");
    for (const std::string_view spelling : kEndSpellings) {
      const auto found = added_by_spelling.find(spelling);
      if (found == added_by_spelling.end()) continue;
      spec.kinds[found->second] = TokenKind::Control;
      if (!harmony || spelling != "<|end|>") ends.push_back(found->second);
    }
    std::erase_if(ends, [&](Token token) { return static_cast<size_t>(token) >= spec.spellings.size(); });
    std::sort(ends.begin(), ends.end());
    ends.erase(std::unique(ends.begin(), ends.end()), ends.end());
  }

  // Control tokens and markers are always looked for before normalizing, where the caller's plain ranges still hold.
  void index_added_tokens() {
    std::vector<AddedTokens::Entry> raw;
    std::vector<AddedTokens::Entry> normalized;
    for (const AddedToken& added : spec.added) {
      const std::string& spelling = spec.spellings[added.token];
      const bool control = spec.kinds[added.token] == TokenKind::Control;
      const bool late = added.normalized && !control;
      if (late) normalized.push_back({normalize(spec, spelling), added});
      raw.push_back({spelling, added, control, late});
    }
    raw_added = AddedTokens(std::move(raw));
    normalized_added = AddedTokens(std::move(normalized));
  }

  void spell_out_bytes() {
    const bool byte_level = spec.alphabet == TokenizerSpec::Alphabet::ByteLevel;
    std::map<Token, char> lone_bytes;
    for (int byte = 0; byte < 256; ++byte) lone_bytes[merger.byte_token(byte)] = static_cast<char>(byte);
    bytes = StringTable(spec.spellings.size(), [&](size_t token) -> std::string {
      if (const auto lone = lone_bytes.find(static_cast<Token>(token)); lone != lone_bytes.end()) return {lone->second};
      const std::string& spelling = spec.spellings[token];
      const TokenKind kind = spec.kinds[token];
      if (kind == TokenKind::Unused) return {};
      if (kind == TokenKind::Control || (kind == TokenKind::UserDefined && byte_level)) return spelling;
      if (spec.word_piece) return spec.word_piece->bytes_of(spelling);
      return byte_level ? unspell_bytes(spelling) : replace_all(spelling, kSpaceMark, " ");
    });
  }
};

bool has_tokenizer(const Checkpoint& checkpoint) {
  if (!checkpoint.is_folder()) return checkpoint.settings().contains("tokenizer.ggml.model");
  return std::ranges::any_of(std::array{"tokenizer.json", "tokenizer.model", "tiktoken.model", "tokenizer_config.json"},
                             [&](const char* name) { return is_listed(checkpoint.path() / name); });
}

Tokenizer::Tokenizer(const Checkpoint& checkpoint)
    : Tokenizer(checkpoint.is_folder() ? read_folder_tokenizer(checkpoint) : read_gguf_tokenizer(checkpoint)) {
  os::trim_heap();  // reading took several times what is kept, and the allocator would hold on to it
}

Tokenizer::Tokenizer(TokenizerSpec spec) : parts_(std::make_shared<const Parts>(std::move(spec))) {}

std::vector<Token> Tokenizer::encode(std::string_view text, const EncodeOptions& options) const {
  require(text.size() <= kMaxTextBytes, "the text has {} bytes, and at most {} can be tokenized", text.size(),
          kMaxTextBytes);
  const TokenizerSpec& spec = parts_->spec;
  std::vector<Token> tokens;
  Merger::Scratch scratch;
  const std::function<void(std::string_view)> merge = [&](std::string_view word) {
    if (spec.word_piece) {
      spec.word_piece->encode(word, parts_->merger, tokens);
    } else {
      parts_->merger.encode(word, tokens, scratch);
    }
  };

  const EncodeOptions no_markers{.parse_special = false, .markers = options.markers};
  if (options.add_special) tokens = spec.prefix;
  parts_->raw_added.split(text, options, tokens, [&](std::string_view raw) {
    const std::string normalized = normalize(spec, raw);
    parts_->normalized_added.split(normalized, no_markers, tokens, [&](std::string_view part) {
      run_steps(spec.pre_tokenizer, part, raw.data() == text.data() && part.data() == normalized.data(), merge);
    });
  });
  if (options.add_special) tokens.insert(tokens.end(), spec.suffix.begin(), spec.suffix.end());
  return tokens;
}

TokenPair Tokenizer::join(std::span<const Token> first, std::span<const Token> second) const {
  const std::optional<PairTemplate>& pair = parts_->spec.pair;
  if (!pair) fail("the tokenizer's template for a pair of texts has a form that sluice does not support");
  TokenPair result{.tokens = pair->before};
  const auto append = [&](std::span<const Token> part) {
    result.tokens.insert(result.tokens.end(), part.begin(), part.end());
  };
  append(first);
  append(pair->between);
  if (pair->second_segment) result.second_segment = static_cast<int>(result.tokens.size());
  append(second);
  append(pair->after);
  return result;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool keep_control) const {
  const TokenizerSpec& spec = parts_->spec;
  bool drop_space = spec.word_piece || prepends_space(spec.normalizer) || prepends_space(spec.pre_tokenizer);
  std::string text;
  for (const Token token : tokens) {
    std::string_view piece = bytes(token);
    if (is_control(token)) {
      if (!keep_control) continue;
    } else if (std::exchange(drop_space, false) && piece.starts_with(' ')) {
      piece.remove_prefix(1);
    }
    text += piece;
  }
  return text;
}

int Tokenizer::size() const { return static_cast<int>(parts_->bytes.size()); }

std::string_view Tokenizer::bytes(Token token) const {
  return token >= 0 && token < size() ? parts_->bytes[token] : std::string_view();
}

TokenKind Tokenizer::kind(Token token) const {
  return token >= 0 && token < size() ? parts_->spec.kinds[token] : TokenKind::Unused;
}

std::optional<Token> Tokenizer::find(std::string_view bytes) const {
  if (const auto added = parts_->added_by_spelling.find(bytes); added != parts_->added_by_spelling.end()) {
    return added->second;
  }
  Token token = parts_->merger.find(spelling_of(parts_->spec, bytes));
  if (token == Merger::kNone && bytes.size() == 1) token = parts_->merger.byte_token(bytes[0]);
  if (token == Merger::kNone || this->bytes(token) != bytes) return std::nullopt;
  return token;
}

std::optional<Token> Tokenizer::bos() const { return parts_->spec.bos; }
std::optional<Token> Tokenizer::eos() const { return parts_->spec.eos; }
bool Tokenizer::adds_bos() const { return !parts_->spec.prefix.empty() && parts_->spec.prefix.front() == bos(); }

std::span<const Token> Tokenizer::end_tokens() const { return parts_->spec.end_tokens; }

bool Tokenizer::ends_generation(Token token) const {
  return std::binary_search(parts_->spec.end_tokens.begin(), parts_->spec.end_tokens.end(), token);
}

}  // namespace sluice
