#pragma once

// BERT's way from a text to tokens, with the meaning that the `tokenizers` library gives it.

#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/tokenizer/steps.h"

namespace sluice {

class Merger;

// A word is its longest start that is a token, then the longest start of the rest that is one, and so on.
struct WordPiece {
  std::string continuation = "##";  // what a token's spelling starts with, if it does not start a word
  size_t longest_word = 100;        // in characters
  Token unknown = 0;                // stands for a whole word that is longer, or that the tokens cannot spell

  void encode(std::string_view word, const Merger& vocabulary, std::vector<Token>& tokens) const;

  // In a decoded text, a token that starts a word has a space before it.
  std::string bytes_of(const std::string& spelling) const;
  std::string spelling_of(std::string_view bytes) const;
};

struct BertNormalizer {
  bool clean = true;  // drops control characters, and makes all white space plain
  bool isolate_chinese = true;
  bool strip_accents = true;
  bool lowercase = true;
};

void add_bert_normalizer(const BertNormalizer& normalizer, std::vector<TextStep>& steps);
// Cuts at white space, and around each mark of punctuation.
void add_bert_pre_tokenizer(std::vector<TextStep>& steps);

}  // namespace sluice
