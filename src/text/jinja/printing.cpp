#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <cmath>

#include "base/error.h"

namespace sluice::jinja {
namespace {

// fmt's shortest form turns to an exponent where Python's does.
std::string float_repr(double value) {
  if (std::isnan(value)) return "nan";
  std::string text = fmt::format("{}", value);
  if (text.find_first_of(".en") == std::string::npos) text += ".0";
  return text;
}

bool is_printable(char32_t code) {
  if (code < 0x80) return code >= 0x20 && code != 0x7f;
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(code));
  return category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS;
}

void append_quoted(Text& out, const Text& text) {
  const auto has = [&](char c) { return text.view().find(c) != Text::kEnd; };
  const char quote = has('\'') && !has('"') ? '"' : '\'';
  out.append({&quote, 1});
  append_mapped(out, text, [&](char32_t code) -> std::string {
    if (code == static_cast<char32_t>(quote) || code == '\\') return {'\\', static_cast<char>(code)};
    if (is_printable(code)) return {};
    if (code == '\n') return "\\n";
    if (code == '\r') return "\\r";
    if (code == '\t') return "\\t";
    const auto bits = static_cast<uint32_t>(code);
    if (bits < 0x100) return fmt::format("\\x{:02x}", bits);
    return bits < 0x10000 ? fmt::format("\\u{:04x}", bits) : fmt::format("\\U{:08x}", bits);
  });
  out.append({&quote, 1});
}

}  // namespace

void append_repr(Text& out, const Value& value) {
  if (value.is_string()) {
    append_quoted(out, value.text());
  } else if (value.is_list()) {
    const bool tuple = value.flavor() == Flavor::Tuple;
    out.append(tuple ? "(" : "[");
    std::string_view separator;
    for (const Value& item : value.items()) {
      out.append(std::exchange(separator, ", "));
      append_repr(out, item);
    }
    if (tuple && value.items().size() == 1) out.append(",");
    out.append(tuple ? ")" : "]");
  } else if (value.is_dict()) {
    out.append("{");
    std::string_view separator;
    for (const auto& [key, item] : value.dict()) {
      out.append(std::exchange(separator, ", "));
      append_repr(out, key);
      out.append(": ");
      append_repr(out, item);
    }
    out.append("}");
  } else if (value.is_absent()) {
    out.append(value.is_none() ? "None" : "Undefined");
  } else if (value.is_bool()) {
    out.append(value.truthy() ? "True" : "False");
  } else if (value.is_number()) {
    out.append(value.is_float() ? float_repr(value.number()) : std::to_string(value.integer()));
  } else if (const auto* integer = dynamic_cast<LongInteger*>(value.object())) {
    out.append(integer->digits);
  } else {
    out.append(fmt::format("<{}>", value.type_name()));
  }
}

void append_str(Text& out, const Value& value) {
  if (value.is_string()) {
    out.append(value.text());
  } else if (!value.is_undefined()) {
    append_repr(out, value);
  }
}

Text to_text(const Value& value) {
  Text text;
  append_str(text, value);
  return text;
}

Text escape_html(const Text& text) {
  Text out;
  append_mapped(out, text, [](char32_t code) -> std::string {
    switch (code) {
      case '&': return "&amp;";
      case '<': return "&lt;";
      case '>': return "&gt;";
      case '"': return "&#34;";
      case '\'': return "&#39;";
      default: return {};
    }
  });
  return out;
}

}  // namespace sluice::jinja
