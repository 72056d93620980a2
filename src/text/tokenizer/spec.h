#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "text/tokenizer/steps.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/word_piece.h"

namespace sluice {

// A token that is found by its spelling before any merging. Its kind is Control or UserDefined.
struct AddedToken {
  Token token = 0;
  bool normalized = false;   // looked for in the normalizer's output rather than its input
  bool whole_word = false;   // not next to a letter, a digit or an underscore
  bool strip_left = false;   // swallows the white space before it
  bool strip_right = false;  // and after it
};

// Two texts as one input: before, the first text, between, the second text, after.
struct PairTemplate {
  std::vector<Token> before;
  std::vector<Token> between;
  std::vector<Token> after;
  bool second_segment = true;  // whether the second text and `after` have token type 1
};

// A tokenizer as either kind of file describes it. Text is cut at added tokens, normalized, cut into words by the
// pre-tokenizer, and each word's characters are merged into tokens, or the word is cut into pieces.
struct TokenizerSpec {
  enum class Alphabet : uint8_t {
    ByteLevel,      // a Normal token spells each byte with one printable character
    SentencePiece,  // it spells a space U+2581, and a lone byte <0xNN>
  };

  Alphabet alphabet = Alphabet::ByteLevel;
  std::vector<std::string> spellings;  // by id
  std::vector<TokenKind> kinds;        // by id
  std::vector<AddedToken> added;

  std::vector<TextStep> normalizer;
  std::vector<TextStep> pre_tokenizer;

  // Either the pairs that merge, first to last, or a score for each id: then any two tokens that spell a third merge,
  // highest score first.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<float> scores;
  bool ignore_merges = false;    // a word that is a token is that token
  bool byte_fallback = false;    // a character that is no token becomes its bytes' tokens,
  std::optional<Token> unknown;  // or else this, or else nothing
  bool fuse_unknown = false;     // once for a run of such characters

  std::optional<WordPiece> word_piece;  // takes the place of the alphabet and of merging

  std::optional<Token> bos;
  std::optional<Token> eos;
  std::vector<Token> prefix;  // what EncodeOptions::add_special adds
  std::vector<Token> suffix;
  std::optional<PairTemplate> pair = PairTemplate{};  // none if the file's has another form
  std::vector<Token> end_tokens;                      // besides `eos` and the well-known spellings

  // [CLS] text [SEP], and [CLS] first [SEP] second [SEP].
  void mark_as_bert(Token start, Token separator) {
    prefix = {start};
    suffix = {separator};
    pair = PairTemplate{prefix, suffix, suffix};
  }
};

TokenizerSpec read_gguf_tokenizer(const Checkpoint& checkpoint);
TokenizerSpec read_folder_tokenizer(const Checkpoint& checkpoint);
// Only the ordinary tokens, since the folder's tokenizer_config.json has the added ones.
TokenizerSpec read_tiktoken(std::string_view content);

}  // namespace sluice
