#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace sluice::grammar {

// In a form's texts, this byte and then the spelling of an added token stand for that token alone. No UTF-8 holds the
// byte, so the same spelling in ordinary tokens stays text. A control token is allowed only where it is marked.
constexpr char kTagMark = '\xff';

// What happens when a part of a schema cannot be held to. To relax a keyword is to ignore it and report it.
enum class Rigor : uint8_t {
  Strict,   // It is an Error that names the keyword and its place.
  Checked,  // A mistake in the schema is such an Error. A keyword that cannot be enforced is relaxed.
  Lenient,  // Mistakes are relaxed too, so that no schema is an error.
};

struct SchemaUse {
  Rigor rigor = Rigor::Lenient;
  std::string name = "the schema";  // for messages, as in "the schema of the tool 'search'"

  bool operator==(const SchemaUse&) const = default;
};

struct MemberForms;

// What a reply must look like. A Hermes tool call, for example, is
//   sequence({literal("<tool_call>\n{\"name\": \"f\", \"arguments\": "), json(schema), literal("}\n</tool_call>")})
// Schemas are JSON text.
struct Form {
  enum class Kind : uint8_t {
    Literal,
    Json,
    RawJson,
    TaggedMembers,
    KeywordMembers,
    TextWithout,
    Identifier,
    Space,
    Sequence,
    Choice,
    Optional,
    Repeat
  };

  Kind kind = Kind::Sequence;
  std::vector<std::string> texts;
  std::vector<Form> parts;
  std::string schema;
  SchemaUse use;

  bool operator==(const Form&) const = default;

  static Form literal(std::string text) { return {Kind::Literal, {std::move(text)}}; }
  // A JSON value that the schema accepts, with no white space around it.
  static Form json(std::string schema, SchemaUse use = {}) {
    return {Kind::Json, {}, {}, std::move(schema), std::move(use)};
  }
  static Form json_object() { return json(R"({"type":"object"})"); }
  // A value in Gemma's notation: names are bare, and a string is raw text between two `quote`.
  static Form raw_json(std::string schema, std::string quote, SchemaUse use = {}) {
    return {Kind::RawJson, {std::move(quote)}, {}, std::move(schema), std::move(use)};
  }
  // The members of an object that the schema accepts, in any order and with no braces around them.
  static Form tagged_members(std::string schema, MemberForms forms, SchemaUse use = {});
  // Any text, maybe empty, in which none of the parts occurs.
  static Form text_without(std::vector<std::string> parts) { return {Kind::TextWithout, std::move(parts)}; }
  // 1 to 64 of [A-Za-z0-9_.:-].
  static Form identifier() { return {Kind::Identifier}; }
  // A little white space, or none.
  static Form space() { return {Kind::Space}; }

  static Form sequence(std::vector<Form> parts) { return {Kind::Sequence, {}, std::move(parts)}; }
  static Form choice(std::vector<Form> parts) { return {Kind::Choice, {}, std::move(parts)}; }
  static Form optional(Form part) { return {Kind::Optional, {}, {std::move(part)}}; }
  // Any number of times, or none.
  static Form repeat(Form part) { return {Kind::Repeat, {}, {std::move(part)}}; }
};

// A member is `before_name`, its name, and then one of these:
//   any_text                               for a string that the schema does not limit
//   before_text TEXT after_text            for another string; TEXT is raw, and holds none of `text_ends`
//   before_value VALUE after_value         for any other value, which is JSON, or as Python prints it
// Python has True, False and None, and strings in single quotes or with raw line breaks.
// Without `raw_strings`, strings are written in the third way too.
struct MemberForms {
  Form before_name;
  Form separator;  // between two members
  Form any_text;
  Form before_text;
  Form after_text;
  Form before_value;
  Form after_value;
  std::vector<std::string> text_ends;
  bool raw_strings = true;
};

inline Form Form::tagged_members(std::string schema, MemberForms forms, SchemaUse use) {
  return {forms.raw_strings ? Kind::TaggedMembers : Kind::KeywordMembers,
          std::move(forms.text_ends),
          {std::move(forms.before_name), std::move(forms.separator), std::move(forms.any_text),
           std::move(forms.before_text), std::move(forms.after_text), std::move(forms.before_value),
           std::move(forms.after_value)},
          std::move(schema),
          std::move(use)};
}

}  // namespace sluice::grammar
