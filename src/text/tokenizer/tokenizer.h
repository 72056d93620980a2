#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"

namespace sluice {

class Checkpoint;
struct TokenizerSpec;

enum class TokenKind : uint8_t {
  Normal,       // text or a single byte, reached by merging
  Control,      // a marker such as <|im_end|>: never part of a reply's text
  UserDefined,  // text that is always one token, such as Qwen's <think>
  Unused,       // padding, and any id outside the vocabulary
};

struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

struct EncodeOptions {
  bool add_special = true;    // add BOS and EOS where the source tokenizer does
  bool parse_special = true;  // a control token's spelling becomes that token; user-defined ones always do
  // Sorted, disjoint parts of the text. A control token's spelling that overlaps one stays text; nothing else changes.
  std::span<const ByteRange> plain;
  std::span<const Token> markers;  // ascending: user-defined tokens that are treated as control tokens are
};

// A cross-encoder's input.
struct TokenPair {
  std::vector<Token> tokens;
  std::optional<int> second_segment;  // the position where token type 1 begins
};

// Byte-level BPE, SentencePiece or WordPiece. Immutable, so threads may share one; copies are cheap.
class Tokenizer {
 public:
  explicit Tokenizer(const Checkpoint& checkpoint);
  explicit Tokenizer(TokenizerSpec spec);

  // Takes any bytes, valid UTF-8 or not, in time linear in their number.
  std::vector<Token> encode(std::string_view text, const EncodeOptions& options = {}) const;
  // Puts the tokenizer's markers around and between two texts' tokens.
  TokenPair join(std::span<const Token> first, std::span<const Token> second) const;
  // The inverse of encode. It drops the space that SentencePiece puts first, so use bytes() for a continuation.
  std::string decode(std::span<const Token> tokens, bool keep_control = true) const;

  // A model's logits may be wider than this: the ids beyond it are Unused and have no bytes.
  int size() const;
  // What the token adds to a text, which may be part of a character. For a control token, its spelling.
  std::string_view bytes(Token token) const;
  TokenKind kind(Token token) const;
  bool is_control(Token token) const { return kind(token) == TokenKind::Control; }
  // The token whose bytes are exactly these.
  std::optional<Token> find(std::string_view bytes) const;

  std::optional<Token> bos() const;
  std::optional<Token> eos() const;
  std::string_view bos_text() const { return bytes(bos().value_or(-1)); }
  std::string_view eos_text() const { return bytes(eos().value_or(-1)); }
  bool adds_bos() const;

  // Every token that ends a reply, in increasing order.
  std::span<const Token> end_tokens() const;
  bool ends_generation(Token token) const;

 private:
  struct Parts;
  std::shared_ptr<const Parts> parts_;
};

// Whether the checkpoint comes with a tokenizer of any kind, even one that sluice cannot read.
bool has_tokenizer(const Checkpoint& checkpoint);

}  // namespace sluice
