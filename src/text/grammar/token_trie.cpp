#include "text/grammar/token_trie.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "base/utf8.h"
#include "text/grammar/grammar.h"

namespace sluice::grammar {
namespace {

constexpr size_t kLongestToken = 512;  // a longer one is never allowed, and shorter ones spell its text
constexpr uint8_t kNotPlain = 255;
// Leaving a wide state is slow, so only a token's first byte may do it. Shorter tokens spell the same texts.
constexpr size_t kWideState = 256;

uint8_t plain_length(std::string_view bytes) {
  int length = 0;
  for (; !bytes.empty() && length < kNotPlain; ++length) {
    const Utf8Unit unit = first_utf8_unit(bytes);
    if (!unit.valid() || !plain_characters().contains(decode_utf8(bytes.substr(0, unit.size)))) return kNotPlain;
    bytes.remove_prefix(unit.size);
  }
  return static_cast<uint8_t>(length);
}

}  // namespace

TokenTrie::TokenTrie(const Tokenizer& tokenizer)
    : tokenizer_(tokenizer), plain_up_to_(kMaxPlainRun + 1, Mask(mask_words(tokenizer.size()))) {
  std::vector<std::pair<std::string_view, Token>> spelled;
  for (Token token = 0; token < tokenizer.size(); ++token) {
    if (is_text(token)) spelled.emplace_back(tokenizer.bytes(token), token);
  }
  std::sort(spelled.begin(), spelled.end());
  std::vector<Token> all;
  std::vector<Token> not_plain;
  for (const auto& [bytes, token] : spelled) {
    all.push_back(token);
    if (const uint8_t length = plain_length(bytes); length <= kMaxPlainRun) {
      allow(plain_up_to_[length], token);
    } else {
      not_plain.push_back(token);
    }
  }
  for (size_t run = 1; run <= kMaxPlainRun; ++run) {
    for (size_t word = 0; word < plain_up_to_[run].size(); ++word)
      plain_up_to_[run][word] |= plain_up_to_[run - 1][word];
  }
  all_ = tree_of(tokenizer, all);
  not_plain_ = tree_of(tokenizer, not_plain);
}

// The tokens are in the order of their bytes.
std::vector<TokenTrie::Branch> TokenTrie::tree_of(const Tokenizer& tokenizer, const std::vector<Token>& tokens) {
  std::vector<Branch> branches;
  std::vector<size_t> path;
  std::string_view previous;
  for (const Token token : tokens) {
    const std::string_view bytes = tokenizer.bytes(token);
    // A token's last byte always gets a branch of its own, since two tokens may have the same bytes.
    path.resize(std::mismatch(bytes.begin(), bytes.end() - 1, previous.begin(), previous.end()).first - bytes.begin());
    while (path.size() < bytes.size()) {
      branches.push_back({static_cast<uint8_t>(bytes[path.size()]), 0, static_cast<uint16_t>(path.size()), 0, -1});
      path.push_back(branches.size() - 1);
    }
    branches.back().token = token;
    const uint8_t length = plain_length(bytes);
    for (const size_t index : path) {
      branches[index].plain_run = std::max(branches[index].plain_run, length);
      branches[index].end = static_cast<uint32_t>(branches.size());
    }
    previous = bytes;
  }
  return branches;
}

bool TokenTrie::is_text(Token token) const {
  const std::string_view bytes = tokenizer_.bytes(token);
  return !tokenizer_.is_control(token) && !tokenizer_.ends_generation(token) && !bytes.empty() &&
         bytes.size() <= kLongestToken && bytes.find(kTagMark) == std::string_view::npos;
}

size_t TokenTrie::find_allowed(Automaton& automaton, Automaton::State state, Mask& mask) const {
  const uint32_t run = std::min(automaton.plain_run(state), kMaxPlainRun);
  const std::vector<Branch>& branches = run == kMaxPlainRun ? not_plain_ : all_;
  mask = plain_up_to_[run];
  std::array<Automaton::State, kLongestToken + 1> before{state};  // by depth
  size_t visited = 0;
  for (size_t index = 0; index < branches.size(); ++visited) {
    const Branch& branch = branches[index];
    const Automaton::State next =
        branch.plain_run > run ? automaton.next(before[branch.depth], branch.byte) : Automaton::kDead;
    if (next != Automaton::kDead && branch.token >= 0) allow(mask, branch.token);
    before[branch.depth + 1] = next;
    index = next == Automaton::kDead || automaton.width(next) > kWideState ? branch.end : index + 1;
  }
  return visited;
}

bool TokenTrie::allows(Automaton& automaton, Automaton::State state, Token token) const {
  if (!is_text(token)) return false;
  if (grammar::allows(plain_up_to_[std::min(automaton.plain_run(state), kMaxPlainRun)], token)) return true;
  const std::string_view bytes = tokenizer_.bytes(token);
  for (size_t i = 0; i < bytes.size(); ++i) {
    if (i > 0 && automaton.width(state) > kWideState) return false;
    state = automaton.next(state, static_cast<uint8_t>(bytes[i]));
  }
  return state != Automaton::kDead;
}

}  // namespace sluice::grammar
