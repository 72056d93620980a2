#pragma once

// Values to text, as Python writes them.

#include "text/jinja/value.h"

namespace sluice::jinja {

void append_str(Text& out, const Value& value);
void append_repr(Text& out, const Value& value);
Text to_text(const Value& value);  // str(value)

Text escape_html(const Text& text);

}  // namespace sluice::jinja
