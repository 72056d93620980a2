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

// The pattern for a value of JSON Schema's `format`, or nothing.
std::string format_pattern(std::string_view format);

}  // namespace sluice::grammar
