#include "text/chat/image_marks.h"

#include <charconv>
#include <utility>

#include "base/error.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Text;

// A mark is this byte, and then the image's number in a fixed count of digits.
constexpr std::string_view kMarkStart = "\x01";
constexpr size_t kMarkDigits = 9;
constexpr size_t kMarkSize = kMarkStart.size() + kMarkDigits;

std::vector<size_t> find_outside_input(const Text& text, std::string_view wanted) {
  std::vector<size_t> offsets;
  size_t begin = 0;
  const auto search_up_to = [&](size_t end) {
    const std::string_view head = text.view().substr(0, end);
    for (size_t at = head.find(wanted, begin); at != Text::kEnd; at = head.find(wanted, at + wanted.size())) {
      offsets.push_back(at);
    }
  };
  for (const Text::Range& input : text.input_ranges()) {
    search_up_to(input.begin);
    begin = input.end;
  }
  search_up_to(text.size());
  return offsets;
}

}  // namespace

void append_image_mark(Text& content, size_t image) {
  content.append(fmt::format("{}{:0{}}", kMarkStart, image, kMarkDigits));
}

std::vector<size_t> marked_images(const Text& content) {
  std::vector<size_t> images;
  for (const size_t at : find_outside_input(content, kMarkStart)) {
    const char* const mark = content.view().data() + at;
    std::from_chars(mark + kMarkStart.size(), mark + kMarkSize, images.emplace_back());
  }
  return images;
}

jinja::Items content_parts(const Text& content) {
  jinja::Items parts;
  size_t begin = 0;
  const auto add_text = [&](size_t end) {
    parts.push_back(Dict{{"type", "text"}, {"text", content.slice(begin, end)}});
  };
  for (const size_t at : find_outside_input(content, kMarkStart)) {
    if (at > begin) add_text(at);
    parts.push_back(Dict{{"type", "image"}});
    begin = at + kMarkSize;
  }
  if (begin < content.size() || parts.empty()) add_text(content.size());
  return parts;
}

Text with_placeholders(const Text& content, std::string_view placeholder) {
  Text text;
  size_t begin = 0;
  for (const size_t at : find_outside_input(content, kMarkStart)) {
    text.append(content, begin, at);
    text.append(placeholder);
    begin = at + kMarkSize;
  }
  text.append(content, begin);
  return text;
}

SpelledPrompt spell_images(const Text& prompt, std::string_view placeholder,
                           std::span<const std::string_view> spellings) {
  if (spellings.empty()) return {prompt};
  const std::vector<size_t> places = find_outside_input(prompt, placeholder);
  require(places.size() == spellings.size(), "the chat template shows {} images where the conversation has {}",
          places.size(), spellings.size());
  SpelledPrompt spelled;
  size_t begin = 0;
  for (size_t index = 0; index < places.size(); ++index) {
    spelled.text.append(prompt, begin, places[index]);
    spelled.images.push_back({spelled.text.size(), spelled.text.size() + spellings[index].size()});
    spelled.text.append(spellings[index]);
    begin = places[index] + placeholder.size();
  }
  spelled.text.append(prompt, begin);
  return spelled;
}

}  // namespace sluice
