#include "text/tokenizer/regex.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <new>
#include <optional>
#include <utility>

#include "base/error.h"
#include "base/utf8.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string describe(int error) {
  std::array<PCRE2_UCHAR, 160> message{};
  pcre2_get_error_message(error, message.data(), message.size());
  return reinterpret_cast<const char*>(message.data());
}

// The pattern's first character, or its first escape.
std::string_view first_item(std::string_view pattern) {
  constexpr std::string_view kHan = R"(\p{Han})";
  return pattern.substr(0, pattern.starts_with(kHan) ? kHan.size() : pattern.starts_with('\\') ? 2 : 1);
}

std::string_view item_in_pcre2(std::string_view item) {
  // PCRE2's \s also takes U+180E, which Unicode no longer counts as white space.
  if (item == R"(\s)") return R"(\p{WSpace})";
  if (item == R"(\S)") return R"(\P{WSpace})";
  // Its \p{Han} also takes the punctuation that Han shares with other scripts.
  return item == R"(\p{Han})" ? R"(\p{sc=Han})" : item;
}

std::string to_pcre2(std::string_view pattern) {
  // DeepSeek's pattern would be tried anew from every space of a run, in quadratic time.
  if (pattern == R"(\s+$)") pattern = R"((?<!\s)\s+$)";
  std::string result;
  constexpr size_t kNoClass = std::string::npos;
  size_t class_start = kNoClass;  // in the result
  bool in_intersection = false;
  while (!pattern.empty()) {
    // PCRE2 has no [A&&[B]], so that becomes (?:(?=[A])[B]).
    if (class_start != kNoClass && pattern.starts_with("&&")) {
      require(pattern.starts_with("&&[") && !in_intersection && result[class_start + 1] != '^',
              "the tokenizer has a pattern with an intersection that sluice cannot read");
      result.insert(class_start, "(?:(?=").append("])[");
      pattern.remove_prefix(3);
      in_intersection = true;
      continue;
    }
    const std::string_view item = first_item(pattern);
    pattern.remove_prefix(item.size());
    if (item == "]" && class_start == kNoClass && std::exchange(in_intersection, false)) {
      result += ')';
      continue;
    }
    if (item == "[" && class_start == kNoClass) class_start = result.size();
    if (item == "]") class_start = kNoClass;
    result += item_in_pcre2(item);
  }
  return result;
}

// The first match at or after `from` in `text`, which is valid UTF-8.
std::optional<ByteRange> search(const pcre2_code* code, std::string_view text, size_t from) {
  thread_local const std::unique_ptr<pcre2_match_data, decltype(&pcre2_match_data_free)> match(
      pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
  thread_local const std::unique_ptr<pcre2_match_context, decltype(&pcre2_match_context_free)> limits(
      pcre2_match_context_create(nullptr), pcre2_match_context_free);
  if (!match || !limits) throw std::bad_alloc();
  // Sound patterns step back over a long run a few times. The limit stops one that takes exponential time.
  pcre2_set_match_limit(limits.get(),
                        static_cast<uint32_t>(std::min<size_t>(10'000'000 + 8 * text.size(), UINT32_MAX)));
  int result = pcre2_match(code, units(text), text.size(), from, PCRE2_NO_UTF_CHECK, match.get(), limits.get());
  if (result == PCRE2_ERROR_JIT_STACKLIMIT) {
    result =
        pcre2_match(code, units(text), text.size(), from, PCRE2_NO_UTF_CHECK | PCRE2_NO_JIT, match.get(), limits.get());
  }
  if (result == PCRE2_ERROR_NOMATCH) return std::nullopt;
  if (result < 0) fail("the pre-tokenizer cannot split this text: {}", describe(result));
  const PCRE2_SIZE* ends = pcre2_get_ovector_pointer(match.get());
  return ByteRange{ends[0], ends[1]};
}

void partition_valid(const pcre2_code* code, std::string_view text, const Regex::PartSink& sink) {
  size_t done = 0;
  for (size_t from = 0; from < text.size();) {
    const std::optional<ByteRange> match = search(code, text, from);
    if (!match || match->begin == text.size()) break;
    if (match->begin > done) sink(text.substr(done, match->begin - done), false);
    from = done = match->end;
    if (match->end > match->begin) {
      sink(text.substr(match->begin, match->end - match->begin), true);
    } else {
      from += first_utf8_unit(text.substr(from)).size;
    }
  }
  if (done < text.size()) sink(text.substr(done), false);
}

}  // namespace

Regex::Regex(std::string_view pattern) {
  const std::string source = to_pcre2(pattern);
  int error = 0;
  PCRE2_SIZE offset = 0;
  constexpr uint32_t kOptions = PCRE2_UTF | PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
  code_.reset(pcre2_compile(units(source), source.size(), kOptions, &error, &offset, nullptr), pcre2_code_free);
  if (!code_) fail("the tokenizer has a pattern that sluice cannot read: {}", describe(error));
  pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where this fails, matching is interpreted
}

Regex Regex::literal(std::string_view text) {
  std::string pattern;
  for (const char byte : text) {
    if (std::ispunct(static_cast<unsigned char>(byte)) != 0) pattern += '\\';
    pattern += byte;
  }
  return Regex(pattern);
}

void Regex::partition(std::string_view text, const PartSink& sink) const {
  while (!text.empty()) {
    size_t size = valid_utf8_prefix(text);
    if (size > 0) {
      partition_valid(code_.get(), text.substr(0, size), sink);
    } else {
      size = first_utf8_unit(text).size;
      sink(text.substr(0, size), false);
    }
    text.remove_prefix(size);
  }
}

}  // namespace sluice
