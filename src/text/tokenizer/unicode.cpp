#include "text/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/utf8.h"

namespace sluice {
namespace {

constexpr char32_t kReplacement = 0xfffd;

// Bytes that print keep their value; the other 68 take the characters from U+0100 on.
struct ByteAlphabet {
  std::array<char32_t, 256> characters{};
  std::array<int16_t, 256 + 68> bytes{};  // -1: not in the alphabet

  constexpr ByteAlphabet() {
    bytes.fill(-1);
    char32_t spare = 256;
    for (int16_t byte = 0; byte < 256; ++byte) {
      const bool prints = (byte > 32 && byte < 127) || (byte > 160 && byte != 173);
      characters[byte] = prints ? byte : spare++;
      bytes[characters[byte]] = byte;
    }
  }
};
constexpr ByteAlphabet kByteAlphabet;

bool is_space(char32_t c) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(c));
  return (c >= '\t' && c <= '\r') || c == 0x85 ||
         (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

int combining_class(int32_t character) { return utf8proc_get_property(character)->combining_class; }

// Characters that may affect each other, decomposed. utf8proc's own ordering of marks takes quadratic time.
class Cluster {
 public:
  explicit Cluster(NormalForm form)
      : compose_(form == NormalForm::Nfc || form == NormalForm::Nfkc),
        compatible_(form == NormalForm::Nfkc || form == NormalForm::Nfkd) {}

  void add(char32_t character) {
    std::array<int32_t, 32> parts{};  // the longest decomposition has 18
    const auto options = static_cast<utf8proc_option_t>(UTF8PROC_DECOMPOSE | (compatible_ ? UTF8PROC_COMPAT : 0));
    const auto count =
        utf8proc_decompose_char(static_cast<int32_t>(character), parts.data(), parts.size(), options, nullptr);
    characters_.insert(characters_.end(), parts.begin(), parts.begin() + count);
  }

  void flush(std::string& text) {
    if (characters_.empty()) return;
    for (auto marks = characters_.begin(); marks != characters_.end();) {
      const auto end = std::find_if(marks + 1, characters_.end(), [](int32_t c) { return combining_class(c) == 0; });
      if (end - marks > 1) {
        std::stable_sort(marks, end, [](int32_t a, int32_t b) { return combining_class(a) < combining_class(b); });
      }
      marks = end;
    }
    if (compose_) {
      characters_.resize(utf8proc_normalize_utf32(characters_.data(), std::ssize(characters_),
                                                  static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
    }
    for (const int32_t character : characters_) append_utf8(text, character);
    characters_.clear();
  }

 private:
  bool compose_;
  bool compatible_;
  std::vector<int32_t> characters_;
};

}  // namespace

std::string normalize_unicode(std::string_view text, NormalForm form) {
  const auto is_ascii = [](char byte) { return static_cast<uint8_t>(byte) < 0x80; };
  constexpr char32_t kOldHangulVowel = 0x11a7;  // composes with nothing, but utf8proc 2.8 loses it after a syllable
  std::string result;
  Cluster cluster(form);
  while (!text.empty()) {
    const Utf8Unit unit = first_utf8_unit(text);
    if (!unit.valid() || (is_ascii(text[0]) && (text.size() == 1 || is_ascii(text[1])))) {
      cluster.flush(result);
      result += text.substr(0, unit.size);
    } else {
      const char32_t character = decode_utf8(text.substr(0, unit.size));
      if (character == kOldHangulVowel) cluster.flush(result);
      cluster.add(character);
    }
    text.remove_prefix(unit.size);
  }
  cluster.flush(result);
  return result;
}

std::string lowercase(std::string_view text) {
  constexpr char32_t kDottedCapitalI = 0x130;  // the only letter whose lower case is two characters
  std::string result;
  while (!text.empty()) {
    const Utf8Unit unit = first_utf8_unit(text);
    if (unit.valid()) {
      const char32_t character = decode_utf8(text.substr(0, unit.size));
      append_utf8(result, utf8proc_tolower(static_cast<int32_t>(character)));
      if (character == kDottedCapitalI) result += "\u0307";
    } else {
      result += text.substr(0, unit.size);
    }
    text.remove_prefix(unit.size);
  }
  return result;
}

char32_t first_character(std::string_view text) {
  if (text.empty()) return kReplacement;
  const Utf8Unit unit = first_utf8_unit(text);
  return unit.valid() ? decode_utf8(text.substr(0, unit.size)) : kReplacement;
}

char32_t last_character(std::string_view text) {
  for (size_t size = 1; size <= std::min<size_t>(4, text.size()); ++size) {
    const std::string_view end = text.substr(text.size() - size);
    const Utf8Unit unit = first_utf8_unit(end);
    if (unit.valid() && unit.size == size) return decode_utf8(end);
  }
  return kReplacement;
}

bool is_word_character(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<int32_t>(character));
  const bool joiner = character == 0x200c || character == 0x200d;
  // Letters, marks, decimal digits and letter-like numbers are neighbours in the enumeration.
  return (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL) || category == UTF8PROC_CATEGORY_PC ||
         joiner;
}

std::string_view without_leading_space(std::string_view text) {
  while (is_space(first_character(text))) text.remove_prefix(utf8_size(first_character(text)));
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (is_space(last_character(text))) text.remove_suffix(utf8_size(last_character(text)));
  return text;
}

std::string spell_bytes(std::string_view bytes) {
  std::string spelling;
  for (const char byte : bytes) append_utf8(spelling, kByteAlphabet.characters[static_cast<uint8_t>(byte)]);
  return spelling;
}

std::string unspell_bytes(std::string_view spelling) {
  std::string bytes;
  while (!spelling.empty()) {
    const Utf8Unit unit = first_utf8_unit(spelling);
    const char32_t character = unit.valid() ? decode_utf8(spelling.substr(0, unit.size)) : kReplacement;
    if (character < kByteAlphabet.bytes.size() && kByteAlphabet.bytes[character] >= 0) {
      bytes += static_cast<char>(kByteAlphabet.bytes[character]);
    } else {
      bytes += spelling.substr(0, unit.size);
    }
    spelling.remove_prefix(unit.size);
  }
  return bytes;
}

}  // namespace sluice
