#pragma once

#include <array>
#include <bitset>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/hash_index.h"
#include "text/tokenizer/spec.h"
#include "text/tokenizer/string_table.h"

namespace sluice {

// Byte-pair encoding of one word. SentencePiece's merging by score is the same thing with another order of pairs.
class Merger {
 public:
  struct Symbol {
    Token token;  // kNone once merged into its left neighbour
    int previous;
    int next;
  };
  struct Candidate {
    float rank;
    int left;  // a symbol
    Token merged;

    bool operator<(const Candidate& other) const { return rank != other.rank ? rank > other.rank : left > other.left; }
  };
  // Reused from word to word.
  struct Scratch {
    std::vector<Token> run;   // symbols not yet merged
    std::vector<int> bounds;  // where in the run its tokens so far start and end
    std::vector<Symbol> symbols;
    std::vector<Candidate> heap;
  };

  static constexpr Token kNone = HashIndex::kAbsent;

  explicit Merger(const TokenizerSpec& spec);

  void encode(std::string_view word, std::vector<Token>& tokens, Scratch& scratch) const;
  // kNone if there is none. Control tokens are never found, so no text merges into one.
  Token find(std::string_view spelling) const;
  Token byte_token(uint8_t byte) const { return byte_tokens_[byte]; }
  size_t longest_spelling() const { return longest_spelling_; }

 private:
  struct Pair {
    Token left = kNone;
    Token right = kNone;
    Token merged = kNone;
    float rank = 0;  // the lowest merges first

    bool joins(Token first, Token second) const { return left == first && right == second; }
  };

  void index_spellings(const std::vector<TokenKind>& kinds);
  void list_pairs(const std::vector<std::pair<std::string, std::string>>& merges);
  void score_pairs(const std::vector<float>& scores);
  void index_pairs();
  Pair find_pair(Token left, Token right) const;
  size_t seam(Token left, Token right) const;
  void append_symbol(Token token, std::vector<Token>& tokens, Scratch& scratch) const;
  void merge_run(std::vector<Token>& tokens, Scratch& scratch) const;
  void merge_window(std::span<const Token> window, Scratch& scratch) const;

  bool ignore_merges_;
  std::optional<Token> unknown_;
  bool fuse_unknown_;
  StringTable spellings_;
  HashIndex by_spelling_;
  size_t longest_spelling_ = 0;
  std::vector<Pair> pairs_;
  HashIndex by_halves_;
  std::bitset<1 << 16> seams_;  // the pairs of adjacent bytes that some merge joins
  std::array<Token, 256> byte_tokens_{};
};

}  // namespace sluice
