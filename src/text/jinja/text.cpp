#include "text/jinja/text.h"

#include <algorithm>
#include <cstring>

#include "base/utf8.h"

namespace sluice::jinja {
namespace {

constexpr char32_t kReplacementCharacter = 0xfffd;

auto first_ending_after(const std::vector<Text::Range>& ranges, size_t offset) {
  return std::partition_point(ranges.begin(), ranges.end(), [&](const auto& range) { return range.end <= offset; });
}

}  // namespace

Origin Text::origin_at(size_t offset) const {
  const auto range = first_ending_after(input_, offset);
  return range != input_.end() && range->begin <= offset ? Origin::Input : Origin::Template;
}

void Text::mark_input(size_t begin, size_t end) {
  if (!input_.empty() && input_.back().end == begin) {
    input_.back().end = end;
  } else {
    input_.push_back({begin, end});
  }
}

void Text::append(std::string_view bytes, Origin origin) {
  if (bytes.empty()) return;
  if (origin == Origin::Input) mark_input(size(), size() + bytes.size());
  charge_.set(size() + bytes.size() + input_.size() * sizeof(Range));
  bytes_ += bytes;
}

void Text::append(const Text& other, size_t begin, size_t end) {
  end = std::min(end, other.size());
  if (begin >= end) return;
  for (auto range = first_ending_after(other.input_, begin); range != other.input_.end() && range->begin < end;
       ++range) {
    mark_input(size() + std::max(range->begin, begin) - begin, size() + std::min(range->end, end) - begin);
  }
  append(other.view().substr(begin, end - begin));
}

void Text::append_repeated(const Text& other, size_t count) {
  if (other.empty()) return;
  require_room(count, other.size());
  for (size_t i = 0; i < count; ++i) append(other);
}

Text Text::slice(size_t begin, size_t end) const {
  Text part;
  part.append(*this, begin, end);
  return part;
}

Character character_at(std::string_view bytes, size_t offset) {
  const Utf8Unit unit = first_utf8_unit(bytes.substr(offset));
  if (!unit.valid()) return {kReplacementCharacter, 1};
  return {decode_utf8(bytes.substr(offset, unit.size)), unit.size};
}

size_t count_characters(std::string_view bytes) {
  spend(bytes.size() / 16);
  size_t count = 0;
  for (size_t at = 0; at < bytes.size(); at += character_at(bytes, at).size) ++count;
  return count;
}

std::string to_utf8(char32_t code) {
  const bool valid = code < 0xd800 || (code >= 0xe000 && code <= 0x10ffff);
  std::string text;
  append_utf8(text, valid ? code : kReplacementCharacter);
  return text;
}

bool is_space(char32_t code) {
  if (code < 0x80) return (code >= 0x09 && code <= 0x0d) || (code >= 0x1c && code <= 0x20);
  return code == 0x85 || code == 0xa0 || code == 0x1680 || (code >= 0x2000 && code <= 0x200a) || code == 0x2028 ||
         code == 0x2029 || code == 0x202f || code == 0x205f || code == 0x3000;
}

size_t find_bytes(std::string_view bytes, std::string_view wanted, size_t from) {
  if (from > bytes.size()) return Text::kEnd;
  if (wanted.empty()) return from;
  const void* found = memmem(bytes.data() + from, bytes.size() - from, wanted.data(), wanted.size());
  const size_t at = found ? static_cast<const char*>(found) - bytes.data() : Text::kEnd;
  spend(1 + (std::min(at, bytes.size()) - from) / 32);
  return at;
}

}  // namespace sluice::jinja
