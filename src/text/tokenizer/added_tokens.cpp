#include "text/tokenizer/added_tokens.h"

#include <algorithm>

namespace sluice {

AddedTokens::AddedTokens(std::vector<Entry> entries) : entries_(std::move(entries)) {
  std::erase_if(entries_, [](const Entry& entry) { return entry.spelling.empty(); });
  std::sort(entries_.begin(), entries_.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.spelling, a.rule.token) < std::tie(b.spelling, b.rule.token);
  });
  for (const Entry& entry : entries_) is_first_byte_[static_cast<uint8_t>(entry.spelling[0])] = true;
}

const AddedTokens::Entry* AddedTokens::longest_at(std::string_view text, size_t control_limit,
                                                  std::span<const Token> markers) const {
  const Entry* longest = nullptr;
  auto first = entries_.begin();  // [first, last) share the text's first i bytes, and are longer
  auto last = entries_.end();
  for (size_t i = 0; i < text.size() && first != last; ++i) {
    const auto byte = static_cast<uint8_t>(text[i]);
    first =
        std::partition_point(first, last, [&](const Entry& e) { return static_cast<uint8_t>(e.spelling[i]) < byte; });
    last = std::partition_point(first, last, [&](const Entry& e) { return e.spelling[i] == text[i]; });
    for (; first != last && first->spelling.size() == i + 1; ++first) {
      const bool marker = std::ranges::binary_search(markers, first->rule.token);
      if (first->control || marker ? i < control_limit : !first->only_as_marker) longest = &*first;
    }
  }
  return longest;
}

void AddedTokens::split(std::string_view text, const EncodeOptions& options, std::vector<Token>& tokens,
                        const std::function<void(std::string_view)>& on_text) const {
  auto plain = options.plain.begin();
  const auto control_limit = [&](size_t at) -> size_t {
    if (!options.parse_special) return 0;
    while (plain != options.plain.end() && plain->end <= std::max(at, plain->begin)) ++plain;
    return plain == options.plain.end() ? text.size() : std::max(at, plain->begin) - at;
  };

  size_t done = 0;
  for (size_t at = 0; at < text.size();) {
    const Entry* entry = is_first_byte_[static_cast<uint8_t>(text[at])]
                             ? longest_at(text.substr(at), control_limit(at), options.markers)
                             : nullptr;
    if (entry == nullptr) {
      ++at;
      continue;
    }
    const std::string_view before = text.substr(done, at - done);
    const std::string_view after = text.substr(at + entry->spelling.size());
    const bool in_word =
        is_word_character(last_character(text.substr(0, at))) || is_word_character(first_character(after));
    at += entry->spelling.size();
    if (entry->rule.whole_word && in_word) continue;
    on_text(entry->rule.strip_left ? without_trailing_space(before) : before);
    tokens.push_back(entry->rule.token);
    if (entry->rule.strip_right) at = text.size() - without_leading_space(after).size();
    done = at;
  }
  on_text(text.substr(done));
}

}  // namespace sluice
