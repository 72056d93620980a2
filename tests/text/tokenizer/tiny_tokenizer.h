#pragma once

#include <string>
#include <vector>

#include "text/tokenizer/spec.h"

namespace sluice {

inline Token add_token(TokenizerSpec& spec, std::string spelling, TokenKind kind = TokenKind::Normal) {
  const auto token = static_cast<Token>(spec.spellings.size());
  spec.spellings.push_back(std::move(spelling));
  spec.kinds.push_back(kind);
  if (kind == TokenKind::Control || kind == TokenKind::UserDefined) spec.added.push_back({token});
  return token;
}

// Byte-level BPE in which token b is the byte b. Each word follows, merged from its start and its last byte.
inline TokenizerSpec byte_level_spec(const std::vector<std::string>& words = {}) {
  TokenizerSpec spec;
  spec.pre_tokenizer = {text_step::Split{Regex(kGpt2Pattern)}, text_step::SpellBytes{}};
  for (int byte = 0; byte < 256; ++byte) add_token(spec, spell_bytes(std::string(1, static_cast<char>(byte))));
  for (const std::string& word : words) {
    add_token(spec, spell_bytes(word));
    spec.merges.emplace_back(spell_bytes(word.substr(0, word.size() - 1)), spell_bytes(word.substr(word.size() - 1)));
  }
  return spec;
}

}  // namespace sluice
