#pragma once

// Templates search their input for words of their own, and then cut it, hide it or fail: Qwen's drops all before a
// </think> that an answer only quotes. A shield is a mark that keeps such a word from matching, and leaves the prompt
// once it is rendered.

#include <set>
#include <string>
#include <string_view>

#include "text/jinja/text.h"

namespace sluice {

using TagSet = std::set<std::string, std::less<>>;

// All that looks like <this>.
TagSet find_tags(std::string_view source);

// Each of `tags` within the text's input gets a shield.
jinja::Text with_tags_shielded(const jinja::Text& text, const TagSet& tags);
jinja::Text with_shield_at_end(jinja::Text text);

jinja::Text without_shields(const jinja::Text& prompt);

}  // namespace sluice
