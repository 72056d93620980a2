#pragma once

// An image's way through a template. In a turn's content it is a mark, which the template is given as an image part,
// and for which it writes the model's placeholder. Marks and placeholders count only outside the input, so no text that
// a user sends can pass for either.

#include <span>
#include <string_view>
#include <vector>

#include "text/jinja/text.h"
#include "text/jinja/value.h"

namespace sluice {

// `image` counts through the conversation's images.
void append_image_mark(jinja::Text& content, size_t image);
std::vector<size_t> marked_images(const jinja::Text& content);

// For a template that takes images as parts of a message, and for one that does not.
jinja::Items content_parts(const jinja::Text& content);
jinja::Text with_placeholders(const jinja::Text& content, std::string_view placeholder);

struct SpelledPrompt {
  jinja::Text text;
  std::vector<jinja::Text::Range> images;
};

// Replaces each placeholder with the next spelling. Fails unless there are as many of the one as of the other.
SpelledPrompt spell_images(const jinja::Text& prompt, std::string_view placeholder,
                           std::span<const std::string_view> spellings);

}  // namespace sluice
