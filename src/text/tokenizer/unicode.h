#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace sluice {

enum class NormalForm : uint8_t { Nfc, Nfd, Nfkc, Nfkd };

// Invalid bytes pass through.
std::string normalize_unicode(std::string_view text, NormalForm form);
// Character by character, without regard to the neighbours. Invalid bytes pass through.
std::string lowercase(std::string_view text);

// The first and last character of a text; U+FFFD if it is empty or invalid there.
char32_t first_character(std::string_view text);
char32_t last_character(std::string_view text);

bool is_word_character(char32_t character);
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

// The byte-level alphabet spells each byte with one printable character. Other characters stand for themselves.
std::string spell_bytes(std::string_view bytes);
std::string unspell_bytes(std::string_view spelling);

}  // namespace sluice
