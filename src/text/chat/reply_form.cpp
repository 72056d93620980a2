#include "text/chat/reply_form.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "base/error.h"
#include "text/chat/tools.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using grammar::Form;
using grammar::Rigor;
using Mode = ToolChoice::Mode;

Form literal(std::string_view text) { return Form::literal(std::string(text)); }

Form markup_form(const Markup& markup, std::string_view name = {}) {
  std::vector<Form> parts;
  for (const Piece& piece : markup) {
    if (piece.loose) parts.push_back(Form::space());
    const std::string_view text = piece.kind == Piece::Kind::Name ? name : piece.text;
    if (piece.kind == Piece::Kind::Identifier || piece.kind == Piece::Kind::Anything) {
      parts.push_back(Form::identifier());
    } else if (!parts.empty() && parts.back().kind == Form::Kind::Literal) {
      parts.back().texts.front() += text;
    } else {
      parts.push_back(literal(text));
    }
  }
  return Form::sequence(std::move(parts));
}

Form any_of(const std::vector<Markup>& markups, std::string_view name = {}) {
  std::vector<Form> forms;
  for (const Markup& markup : markups) forms.push_back(markup_form(markup, name));
  return Form::choice(std::move(forms));
}

// The parser looks for a value's end before just these tags, and so the grammar allows no other white space in them.
Form exact_form(const Markup& markup) { return literal(marked_text(markup)); }

Form gap_form(const MemberTags& tags) {
  std::vector<Form> gaps;
  for (const std::string& gap : tags.gaps) gaps.push_back(literal(gap));
  return Form::choice(std::move(gaps));
}

// What a string cannot hold.
std::vector<std::string> text_ends(const MemberTags& tags, bool on_own_line) {
  std::vector<std::string> ends;
  for (const MemberTags::ValueEnd& end : tags.value_ends) {
    if (!(on_own_line && end.crowded)) ends.push_back(end.text);
  }
  return ends;
}

Form raw_text_form(const MemberTags& tags) {
  const Form text = Form::text_without(text_ends(tags, false));
  if (!tags.line_breaks) return text;
  return Form::choice({Form::sequence({literal("\n"), Form::text_without(text_ends(tags, true))}), text});
}

grammar::MemberForms member_forms(const CallFormat& format) {
  if (format.notation == Notation::Keywords) {
    return {
        .separator = Form::sequence({literal(","), Form::space()}), .before_value = literal("="), .raw_strings = false};
  }
  const MemberTags& tags = format.members;
  // Where a string's length counts, the line breaks around it must be as the template writes them.
  const bool on_own_line = tags.line_breaks && !tags.after_value.front().space.empty();
  const Form break_or_none = literal(tags.line_breaks ? "\n" : "");
  const Form line_break = on_own_line ? break_or_none : Form::optional(break_or_none);
  const Form before_text = markup_form(tags.before_text);
  const Form after_value = exact_form(tags.after_value);

  return {.before_name = exact_form(tags.before_name),
          .separator = gap_form(tags),
          .any_text = Form::sequence({before_text, raw_text_form(tags), after_value}),
          .before_text = Form::sequence({before_text, line_break}),
          .after_text = Form::sequence({line_break, after_value}),
          .before_value =
              Form::sequence({tags.before_value.empty() ? before_text : any_of(tags.before_value), Form::space()}),
          .after_value = Form::sequence({Form::space(), after_value}),
          .text_ends = text_ends(tags, on_own_line)};
}

Form arguments_form(const Tool& tool, const CallFormat& format) {
  const std::string schema = arguments_schema(tool);
  const grammar::SchemaUse use{tool.strict ? Rigor::Strict : Rigor::Lenient,
                               fmt::format("the schema of the tool '{}'", tool.name)};
  if (format.notation == Notation::Json) return Form::sequence({Form::space(), Form::json(schema, use)});
  if (format.notation == Notation::RawJson) {
    return Form::sequence({Form::space(), Form::raw_json(schema, marked_text(format.quote), use)});
  }
  const Form members = Form::tagged_members(schema, member_forms(format), use);
  if (format.notation == Notation::Keywords) {
    return Form::sequence({literal("("), Form::space(), members, Form::space(), literal(")")});
  }
  const Form gap = gap_form(format.members);
  return Form::sequence({gap, members, gap, exact_form(format.members.close)});
}

Form block_form(const Conversation& conversation, const ReplyRules& rules) {
  const CallFormat& format = *rules.format->calls;
  std::vector<Form> tools;
  for (const Tool& tool : conversation.tools) {
    if (!std::ranges::binary_search(rules.tool_names, tool.name)) continue;
    tools.push_back(Form::sequence({any_of(format.heads, tool.name), arguments_form(tool, format)}));
  }
  const Form call = Form::sequence({Form::choice(std::move(tools)), any_of(format.closes)});
  std::vector<Form> parts = {any_of(format.opens), call};
  if (!format.next_open.empty() && !rules.single_call) {
    parts.push_back(Form::repeat(Form::sequence({markup_form(format.next_open), call})));
  }
  parts.push_back(markup_form(format.last_close));
  return Form::sequence(std::move(parts));
}

Form required_calls_form(const Conversation& conversation, const ReplyRules& rules) {
  const CallFormat& format = *rules.format->calls;
  const Form block = block_form(conversation, rules);
  const bool one_block = rules.single_call || !format.several || !format.next_open.empty();
  const Form next = Form::sequence({markup_form(format.separator), Form::space(), block});
  return Form::sequence({Form::space(), block, one_block ? Form() : Form::repeat(next), Form::space()});
}

Form reasoning_form(const ReplyRules& rules, bool may_reason) {
  const ReplyFormat& format = *rules.format;
  const std::string close = marked_text(format.reasoning_closes.front());
  const Form rest = Form::sequence({Form::text_without({close}), literal(close), markup_form(format.after_reasoning)});
  if (rules.first_phase == ReplyPhase::Reasoning) return rest;
  if (rules.first_phase == ReplyPhase::Content || !may_reason) return {};
  return Form::optional(Form::sequence({markup_form(format.reasoning_opens.front()), rest}));
}

}  // namespace

// A token may hold the end of the block and the white space after it.
Form calls_form(const Conversation& conversation, const ReplyRules& rules) {
  const Form block = Form::sequence({block_form(conversation, rules), Form::space()});
  std::vector<Markup> headers;
  for (const Opener& opener : rules.format->calls->openers) {
    std::ranges::copy(rules.format->headers_like(opener.markup), std::back_inserter(headers));
  }
  if (headers.empty()) return block;
  // Where a tool's name begins as "to=user" ends, only the header after that tells the two apart.
  const ReplyFormat& format = *rules.format;
  const Form next = Form::optional(Form::choice({any_of(format.reasoning_opens), any_of(format.text_opens)}));
  return Form::choice({block, Form::sequence({any_of(headers), next})});
}

Form answer_form(const ResponseFormat& response) {
  if (response.kind != ResponseFormat::Kind::JsonSchema) return Form::sequence({Form::space(), Form::json_object()});
  const std::optional<jinja::Value> schema = jinja::parse_json(response.schema, jinja::Origin::Input);
  if (!schema) fail("the response's schema is not JSON");
  // Unknown keywords are ignored, so OpenAI's wrapper would allow any value.
  for (const char* key : {"schema", "json_schema"}) {
    require(!member(*schema, key).is_dict() || member(*schema, "properties").is_dict(),
            "the response's schema is in a wrapper; give only what stands under '{}'", key);
  }
  const grammar::SchemaUse use{response.strict ? Rigor::Strict : Rigor::Checked, "the response's schema"};
  return Form::sequence({Form::space(), Form::json(response.schema, use)});
}

std::optional<Form> reply_form(const Conversation& conversation, const ReplyRules& rules, bool may_reason) {
  const Mode mode = conversation.tool_choice.mode;
  const bool must_call = mode == Mode::Required || mode == Mode::Named;
  if (!must_call && conversation.response_format.kind == ResponseFormat::Kind::Text) return std::nullopt;
  const ReplyFormat& format = *rules.format;
  const bool in_text = rules.continues && rules.first_phase == ReplyPhase::Content;
  require(!must_call || !in_text, "tool_choice requires a call, so the last assistant message cannot be continued");

  std::vector<Form> answers;
  if (!must_call) {
    // Only a token can end the answer's markup, since its spelling could stand in a string.
    const bool closes = !format.text_closes.empty() && format.text_closes.front().front().token;
    answers.push_back(
        Form::sequence({format.has_headers() && !in_text ? markup_form(format.text_opens.front()) : Form(),
                        answer_form(conversation.response_format),
                        closes ? Form::optional(markup_form(format.text_closes.front())) : Form()}));
  }
  if (rules.call_grammar && !in_text) answers.push_back(required_calls_form(conversation, rules));
  return Form::sequence({reasoning_form(rules, may_reason), Form::choice(std::move(answers))});
}

}  // namespace sluice
