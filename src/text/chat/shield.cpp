#include "text/chat/shield.h"

namespace sluice {
namespace {

using jinja::Origin;
using jinja::Text;

// U+FDD0, which is no character, and which neither trim nor tojson touches. In the input it stays.
constexpr std::string_view kShield = "\xef\xb7\x90";

// Calls visit(offset, tag).
template <class Visit>
void for_tags(std::string_view text, const Visit& visit) {
  for (size_t at = text.find('<'); at != Text::kEnd; at = text.find('<', at + 1)) {
    const size_t end = text.find_first_of("<> \n", at + 1);
    if (end != Text::kEnd && text[end] == '>') visit(at, text.substr(at, end + 1 - at));
  }
}

}  // namespace

TagSet find_tags(std::string_view source) {
  TagSet tags;
  for_tags(source, [&](size_t /*at*/, std::string_view tag) { tags.emplace(tag); });
  return tags;
}

Text with_tags_shielded(const Text& text, const TagSet& tags) {
  Text shielded;
  size_t copied = 0;
  for_tags(text.view(), [&](size_t at, std::string_view tag) {
    if (text.origin_at(at) != Origin::Input || !tags.contains(tag)) return;
    shielded.append(text, copied, at + 1);
    shielded.append(kShield);
    copied = at + 1;
  });
  shielded.append(text, copied);
  return shielded;
}

Text with_shield_at_end(Text text) {
  text.append(kShield);
  return text;
}

Text without_shields(const Text& prompt) {
  Text plain;
  size_t copied = 0;
  for (size_t at = prompt.view().find(kShield); at != Text::kEnd; at = prompt.view().find(kShield, at + 1)) {
    if (prompt.origin_at(at) == Origin::Input) continue;
    plain.append(prompt, copied, at);
    copied = at + kShield.size();
  }
  plain.append(prompt, copied);
  return plain;
}

}  // namespace sluice
