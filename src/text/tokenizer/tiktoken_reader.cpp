// Reads a folder's tiktoken.model, as Kimi has. Each line is a token's bytes in base64, and its rank, which is its id.

#include <algorithm>

#include "base/base64.h"
#include "base/error.h"
#include "text/tokenizer/pre_tokenizers.h"
#include "text/tokenizer/spec.h"

namespace sluice {
namespace {

constexpr size_t kMaxRanks = 1 << 22;  // so that every rank is exact as a score

}  // namespace

TokenizerSpec read_tiktoken(std::string_view content) {
  // The pattern is in the publisher's Python, and the class that uses this file has Kimi's.
  TokenizerSpec spec;
  use_pre_tokenizer(find_pre_tokenizer("kimi-k2"), spec);
  while (!content.empty()) {
    std::string_view line = content.substr(0, content.find('\n'));
    content.remove_prefix(std::min(line.size() + 1, content.size()));
    if (line.ends_with('\r')) line.remove_suffix(1);
    if (line.empty()) continue;

    const size_t rank = spec.spellings.size();
    const std::string ending = fmt::format(" {}", rank);
    const auto bytes =
        line.ends_with(ending) ? decode_base64(std::string(line.substr(0, line.size() - ending.size()))) : std::nullopt;
    require(bytes && !bytes->empty(), "tiktoken.model is malformed: its next line should be the token of rank {}",
            rank);
    require(rank < kMaxRanks, "tiktoken.model has more than {} tokens", kMaxRanks);
    spec.spellings.push_back(spell_bytes(*bytes));
    spec.kinds.push_back(TokenKind::Normal);
    spec.scores.push_back(-static_cast<float>(rank));
  }
  require(!spec.spellings.empty(), "tiktoken.model is empty");
  return spec;
}

}  // namespace sluice
