#include "text/tokenizer/merger.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "base/utf8.h"

namespace sluice {
namespace {

// SentencePiece's own limit is 512 characters. Trying every cut of a longer spelling would take quadratic time.
constexpr size_t kLongestScoredSpelling = 2048;

// A heap over more symbols than a window's would leave the processor's cache.
constexpr int kWindowSymbols = 1024;
constexpr size_t kOverlapTokens = 8;

uint64_t hash_of(std::string_view spelling) { return std::hash<std::string_view>()(spelling); }
uint64_t hash_of(Token left, Token right) { return left * 0x9e3779b97f4a7c15U + right * 0xc2b2ae3d27d4eb4fU; }

}  // namespace

Merger::Merger(const TokenizerSpec& spec)
    : ignore_merges_(spec.ignore_merges),
      unknown_(spec.unknown),
      fuse_unknown_(spec.fuse_unknown),
      spellings_(spec.spellings.size(), [&](size_t token) -> std::string_view { return spec.spellings[token]; }) {
  index_spellings(spec.kinds);
  for (int byte = 0; byte < 256; ++byte) {
    byte_tokens_[byte] = spec.byte_fallback ? find(fmt::format("<0x{:02X}>", byte)) : kNone;
  }
  if (spec.scores.empty()) {
    list_pairs(spec.merges);
  } else {
    score_pairs(spec.scores);
  }
  index_pairs();
}

void Merger::index_spellings(const std::vector<TokenKind>& kinds) {
  by_spelling_ = HashIndex(spellings_.size());
  for (Token token = 0; token < std::ssize(spellings_); ++token) {
    const std::string_view spelling = spellings_[token];
    const TokenKind kind = kinds[token];
    const bool mergeable = kind == TokenKind::Normal || (kind == TokenKind::UserDefined && find(spelling) == kNone);
    if (!mergeable || spelling.empty()) continue;
    longest_spelling_ = std::max(longest_spelling_, spelling.size());
    by_spelling_.set(
        hash_of(spelling), [&](Token other) { return spellings_[other] == spelling; }, token);
  }
}

void Merger::list_pairs(const std::vector<std::pair<std::string, std::string>>& merges) {
  pairs_.reserve(merges.size());
  std::string joined;
  for (const auto& [left, right] : merges) {
    const auto rank = static_cast<float>(pairs_.size());
    const Pair pair{find(left), find(right), find(joined.assign(left).append(right)), rank};
    if (pair.left != kNone && pair.right != kNone && pair.merged != kNone) pairs_.push_back(pair);
  }
}

void Merger::score_pairs(const std::vector<float>& scores) {
  for (Token token = 0; token < std::ssize(spellings_); ++token) {
    const std::string_view spelling = spellings_[token];
    if (spelling.size() > kLongestScoredSpelling || find(spelling) != token || std::isnan(scores[token])) continue;
    for (size_t cut = first_utf8_unit(spelling).size; cut < spelling.size();
         cut += first_utf8_unit(spelling.substr(cut)).size) {
      const Token left = find(spelling.substr(0, cut));
      const Token right = left == kNone ? kNone : find(spelling.substr(cut));
      if (right != kNone) pairs_.push_back({left, right, token, -scores[token]});
    }
  }
  pairs_.shrink_to_fit();
}

void Merger::index_pairs() {
  by_halves_ = HashIndex(pairs_.size());
  for (int index = 0; index < std::ssize(pairs_); ++index) {
    const Token left = pairs_[index].left;
    const Token right = pairs_[index].right;
    by_halves_.set(
        hash_of(left, right), [&](int other) { return pairs_[other].joins(left, right); }, index);
    seams_[seam(left, right)] = true;
  }
}

Token Merger::find(std::string_view spelling) const {
  return by_spelling_.find(hash_of(spelling), [&](Token token) { return spellings_[token] == spelling; });
}

Merger::Pair Merger::find_pair(Token left, Token right) const {
  const int found = by_halves_.find(hash_of(left, right), [&](int index) { return pairs_[index].joins(left, right); });
  return found == HashIndex::kAbsent ? Pair{} : pairs_[found];
}

size_t Merger::seam(Token left, Token right) const {
  return static_cast<uint8_t>(spellings_[left].back()) << 8U | static_cast<uint8_t>(spellings_[right].front());
}

void Merger::encode(std::string_view word, std::vector<Token>& tokens, Scratch& scratch) const {
  if (const Token whole = ignore_merges_ ? find(word) : kNone; whole != kNone) return tokens.push_back(whole);

  const auto has_byte_token = [&](char byte) { return byte_token(byte) != kNone; };
  bool after_unknown = false;
  while (!word.empty()) {
    const std::string_view character = word.substr(0, first_utf8_unit(word).size);
    word.remove_prefix(character.size());
    const bool fuse = std::exchange(after_unknown, false) && fuse_unknown_;
    if (const Token token = find(character); token != kNone) {
      append_symbol(token, tokens, scratch);
    } else if (std::all_of(character.begin(), character.end(), has_byte_token)) {
      for (const char byte : character) append_symbol(byte_token(byte), tokens, scratch);
    } else if (unknown_) {
      merge_run(tokens, scratch);
      if (!fuse) tokens.push_back(*unknown_);
      after_unknown = true;
    }
  }
  merge_run(tokens, scratch);
}

// SentencePiece makes one word of a whole text. A run ends at each seam that no merge crosses.
void Merger::append_symbol(Token token, std::vector<Token>& tokens, Scratch& scratch) const {
  if (!scratch.run.empty() && !seams_[seam(scratch.run.back(), token)]) merge_run(tokens, scratch);
  scratch.run.push_back(token);
}

// Each window starts some tokens before the last one's end. If its first token comes out as before, the result is
// exact: tokens are their text's encoding whenever each two neighbours are. If not, it starts further back.
void Merger::merge_run(std::vector<Token>& tokens, Scratch& scratch) const {
  const std::span<const Token> run = scratch.run;
  const std::vector<Symbol>& symbols = scratch.symbols;
  std::vector<int>& bounds = scratch.bounds;
  bounds.assign(1, 0);
  for (size_t overlap = kOverlapTokens; bounds.back() < std::ssize(run);) {
    const size_t redone = std::min(overlap, bounds.size() - 1);
    const size_t kept = bounds.size() - 1 - redone;
    const int start = bounds[kept];
    const int behind = bounds.back() - start;
    // Going at least as far ahead as behind keeps the work that is redone in proportion.
    const size_t size = behind + std::max(kWindowSymbols, behind);
    merge_window(run.subspan(start, std::min(size, run.size() - start)), scratch);
    if (kept > 0 && start + symbols.front().next != bounds[kept + 1]) {
      overlap *= 2;
      continue;
    }
    overlap = kOverlapTokens;
    tokens.resize(tokens.size() - redone);
    bounds.resize(kept + 1);
    for (int index = 0; index < std::ssize(symbols); index = symbols[index].next) {
      tokens.push_back(symbols[index].token);
      bounds.push_back(start + symbols[index].next);
    }
  }
  scratch.run.clear();
}

// Leaves the tokens as a linked list in `scratch.symbols`.
void Merger::merge_window(std::span<const Token> window, Scratch& scratch) const {
  std::vector<Symbol>& symbols = scratch.symbols;
  std::vector<Candidate>& heap = scratch.heap;
  const auto count = static_cast<int>(window.size());
  symbols.clear();
  for (int index = 0; index < count; ++index) symbols.push_back({window[index], index - 1, index + 1});
  const auto pair_at = [&](int left) {
    if (left < 0 || symbols[left].token == kNone || symbols[left].next == count) return Pair{};
    return find_pair(symbols[left].token, symbols[symbols[left].next].token);
  };
  const auto consider = [&](int left) {
    const Pair pair = pair_at(left);
    if (pair.merged == kNone) return;
    heap.push_back({pair.rank, left, pair.merged});
    std::push_heap(heap.begin(), heap.end());
  };

  for (int left = 0; left < count; ++left) consider(left);
  while (!heap.empty()) {
    std::pop_heap(heap.begin(), heap.end());
    const Candidate best = heap.back();
    heap.pop_back();
    if (pair_at(best.left).merged != best.merged) continue;  // one of its halves has merged since
    Symbol& left = symbols[best.left];
    Symbol& right = symbols[left.next];
    left.token = best.merged;
    left.next = right.next;
    right.token = kNone;
    if (left.next < count) symbols[left.next].previous = best.left;
    consider(left.previous);
    consider(best.left);
  }
}

}  // namespace sluice
