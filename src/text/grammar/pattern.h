#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "text/grammar/language.h"

namespace sluice::grammar {

// The texts in which an ECMAScript regular expression finds a match. None if the pattern is malformed or too complex,
// or uses back references, word boundaries, look-behind, or look-ahead anywhere but after a leading ^.
std::optional<Language> compile_pattern(std::string_view pattern, size_t& work);

// The texts of one of JSON Schema's formats, if it is known.
std::optional<Language> texts_of_format(const std::string& format);

}  // namespace sluice::grammar
