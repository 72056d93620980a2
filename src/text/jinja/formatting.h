#pragma once

// Python's two languages of format strings.

#include "text/jinja/value.h"

namespace sluice::jinja {

// `align` is '<', '>' or '^', as in a format specification.
Text pad(const Text& text, int64_t width, char align, const Text& fill);

Text percent_format(const Text& format, const Value& values);    // format % values
Text brace_format(const Text& format, const Arguments& values);  // format.format(...)

}  // namespace sluice::jinja
