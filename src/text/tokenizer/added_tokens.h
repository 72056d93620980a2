#pragma once

#include <array>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer/spec.h"

namespace sluice {

// Finds added tokens in a text: the leftmost, and there the longest.
class AddedTokens {
 public:
  struct Entry {
    std::string spelling;
    AddedToken rule;
    bool control = false;
    bool only_as_marker = false;  // otherwise the token is looked for after normalizing
  };

  AddedTokens() = default;
  explicit AddedTokens(std::vector<Entry> entries);

  // Appends the tokens found to `tokens`, and in between passes the text around them to `on_text`.
  void split(std::string_view text, const EncodeOptions& options, std::vector<Token>& tokens,
             const std::function<void(std::string_view)>& on_text) const;

 private:
  // The longest entry that starts `text`. A control token or a marker counts only if it has at most `control_limit`
  // bytes.
  const Entry* longest_at(std::string_view text, size_t control_limit, std::span<const Token> markers) const;

  std::vector<Entry> entries_;  // by spelling
  std::array<bool, 256> is_first_byte_{};
};

}  // namespace sluice
