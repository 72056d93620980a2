#include "text/chat/boundaries.h"

#include <algorithm>
#include <iterator>
#include <unordered_set>

#include "text/chat/characters.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using jinja::Text;

// The prompt knows which of its bytes are input, so no template's markers need to be known. A message begins where the
// template's own text ends, before or after a run of input that is some message's content, or an image.
std::vector<size_t> boundary_offsets(const Text& prompt, std::span<const Text::Range> images,
                                     std::span<const ChatMessage> messages, std::string_view reasoning_tag) {
  std::unordered_set<std::string_view> contents;
  for (const ChatMessage& message : messages) {
    const std::string_view content = message.content;
    size_t begin = 0;
    for (const ChatImage& image : message.images) {
      contents.insert(trim_spaces(content.substr(begin, image.offset - begin)));
      begin = image.offset;
    }
    contents.insert(trim_spaces(content.substr(begin)));
  }
  std::vector<Text::Range> ranges;
  std::ranges::merge(prompt.input_ranges(), images, std::back_inserter(ranges), {}, &Text::Range::begin,
                     &Text::Range::begin);
  const auto part = [&](size_t begin, size_t end) { return prompt.view().substr(begin, end - begin); };

  std::vector<size_t> offsets;
  size_t gap = 0;  // where the template's text began
  bool follows_content = false;
  bool follows_image = false;
  const auto end_gap = [&](size_t end) {
    const size_t tag = follows_content ? part(gap, end).find(reasoning_tag) : Text::kEnd;
    offsets.push_back(tag == Text::kEnd ? end : gap + tag);
  };
  for (const Text::Range& range : ranges) {
    const bool is_image = prompt.origin_at(range.begin) == jinja::Origin::Template;
    const bool is_content = is_image || contents.contains(trim_spaces(part(range.begin, range.end)));
    const bool goes_on = follows_content && (is_image || follows_image) && trim_spaces(part(gap, range.begin)).empty();
    if ((is_content || follows_content) && !goes_on) end_gap(range.begin);
    follows_image = is_image;
    follows_content = is_content;
    gap = range.end;
  }
  if (follows_content) end_gap(prompt.size());
  return offsets;
}

// Where the template spells a control token, from `from` on.
size_t find_control(const Text& prompt, std::string_view spelling, size_t from) {
  size_t at = prompt.view().find(spelling, from);
  while (at != Text::kEnd && prompt.origin_at(at) == jinja::Origin::Input) at = prompt.view().find(spelling, at + 1);
  return at;
}

}  // namespace

// A normalizer or an added space makes the tokens' bytes differ from the text, so the count starts anew at each control
// token.
std::vector<int> find_boundaries(const Text& prompt, std::span<const Text::Range> images,
                                 std::span<const ChatMessage> messages, std::string_view reasoning_tag,
                                 const Tokenizer& tokenizer, std::span<const Token> tokens) {
  const std::vector<size_t> offsets = boundary_offsets(prompt, images, messages, reasoning_tag);
  std::vector<int> boundaries;
  size_t end = 0;          // of the token in the text
  size_t control_end = 0;  // of the last control token
  for (int index = 0; index < std::ssize(tokens); ++index) {
    const std::string_view bytes = tokenizer.bytes(tokens[index]);
    if (!tokenizer.is_control(tokens[index])) {
      end += bytes.size();
    } else if (index > 0 || prompt.view().starts_with(bytes)) {  // an added BOS is not in the text
      const size_t at = find_control(prompt, bytes, control_end);
      if (at == Text::kEnd) return boundaries;
      end = control_end = at + bytes.size();
    }
    while (boundaries.size() < offsets.size() && offsets[boundaries.size()] < end) boundaries.push_back(index);
  }
  boundaries.resize(offsets.size(), static_cast<int>(tokens.size()));
  return boundaries;
}

}  // namespace sluice
