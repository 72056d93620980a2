#include "text/chat/chat_template.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "text/chat/characters.h"
#include "text/chat/image_marks.h"
#include "text/chat/shown_schema.h"
#include "text/chat/template_values.h"
#include "text/chat/tools.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Items;
using jinja::Text;
using jinja::Value;

constexpr std::array<std::string_view, 7> kEffortNames = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};

// Probes are tiny, and three dozen of them must not hold up loading.
constexpr jinja::Limits kProbeLimits = {.steps = 500'000};

bool contains_in_order(std::string_view text, std::initializer_list<std::string_view> parts) {
  size_t at = 0;
  return std::all_of(parts.begin(), parts.end(),
                     [&](std::string_view part) { return (at = text.find(part, at)) != std::string_view::npos; });
}

Turn says(MessageRole role, std::string_view text) { return {role, Text(text)}; }

ToolCall probe_call(std::string_view id = sample::kIds[0]) {
  return {std::string(id), std::string(sample::kTool), std::string(sample::kArguments)};
}

// A question, the reply, and the results of its calls.
std::vector<Turn> probe_exchange(Turn reply = {.calls = {probe_call()}}) {
  reply.role = MessageRole::Assistant;
  std::vector<Turn> turns = {says(MessageRole::User, sample::kUser), reply};
  for (const ToolCall& call : reply.calls) {
    turns.push_back(
        {.role = MessageRole::Tool, .content = Text("probe_result"), .name = call.name, .call_id = call.id});
  }
  return turns;
}

std::vector<Tool> probe_tools(std::string_view schema = sample::kSchema) {
  return {{std::string(sample::kTool), "probe_purpose", std::string(schema)}};
}

Dict thinking(bool on) { return {{"enable_thinking", on}, {"thinking", on}}; }

jinja::Template parse_template(std::string_view source) {
  try {
    return jinja::Template(source);
  } catch (const Error& error) {
    fail("the chat template is broken at {}; pass another with --chat-template-file", error.what());
  }
}

}  // namespace

std::optional<ReasoningEffort> parse_reasoning_effort(std::string_view name) {
  const auto* found = std::find(kEffortNames.begin(), kEffortNames.end(), name);
  if (found == kEffortNames.end()) return std::nullopt;
  return static_cast<ReasoningEffort>(found - kEffortNames.begin());
}

std::string_view effort_name(ReasoningEffort effort) { return kEffortNames.at(static_cast<size_t>(effort)); }

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, std::string source, Dict constants,
                           std::string image_placeholder)
    : source_(std::move(source)), template_(parse_template(source_)), constants_(std::move(constants)) {
  traits_.tags = find_tags(source_);
  probe_roles();
  probe_calls(tokenizer);
  probe_reasoning_key();
  if (traits_.shows_calls) probe_call_limits();
  probe_efforts();
  traits_.image_placeholder = std::move(image_placeholder);
  if (!traits_.image_placeholder.empty()) probe_images();
  own_format_ = std::make_shared<ReplyFormat>(learn_format(tokenizer, source_, render_samples()));
  stand_in_format_ = std::make_shared<ReplyFormat>(with_stand_in_calls(tokenizer, *own_format_));
  find_markers(tokenizer);
}

Dict ChatTemplate::variables(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                             const Dict& options) const {
  Dict all = constants_;
  for (const auto& [name, value] : options) all.set(name, value);
  all.set("messages", message_values(turns, traits_));
  Items tool_values;
  for (const Tool& tool : tools) {
    const Value schema = parameters_schema(tool);
    tool_values.push_back(
        tool_value(tool, traits_.shows_references ? schema : flatten_schema(schema, traits_.schema_habits)));
  }
  all.set("tools", tools.empty() && !traits_.needs_tool_list ? Value(jinja::None{}) : Value(std::move(tool_values)));
  all.set("add_generation_prompt", add_generation_prompt);
  return all;
}

Text ChatTemplate::render(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                          const Dict& options) const {
  const Dict all = variables(turns, tools, add_generation_prompt, options);
  try {
    return without_shields(template_.render(all));
  } catch (const jinja::OverBudget& error) {
    throw jinja::OverBudget(fmt::format("the chat template was stopped at {}; shorten the conversation", error.what()));
  } catch (const Error& error) {
    fail("the chat template failed at {}", error.what());
  }
}

// Empty if the template refuses.
std::string ChatTemplate::probe(const std::vector<Turn>& turns, const std::vector<Tool>& tools, const Dict& options,
                                bool add_generation_prompt) const {
  try {
    return std::string(template_.render(variables(turns, tools, add_generation_prompt, options), kProbeLimits).view());
  } catch (const Error&) {
    return {};
  }
}

void ChatTemplate::probe_roles() {
  const Turn system = says(MessageRole::System, "probe_system");
  const Turn note = says(MessageRole::System, "probe_note");
  const Turn user = says(MessageRole::User, "probe_user");
  const Turn again = says(MessageRole::User, "probe_again");
  const Turn assistant = says(MessageRole::Assistant, "probe_assistant");
  for (const auto need : {&TemplateTraits::needs_tool_list, &TemplateTraits::needs_parts}) {
    if (contains(probe({user}), "probe_user")) break;
    traits_.*need = true;
    traits_.*need = contains(probe({user}), "probe_user");
  }
  traits_.needs_reasoning = probe({user, assistant, again}).empty();
  traits_.needs_answer = probe({user, says(MessageRole::Assistant, ""), again}).empty();
  traits_.first_system = contains(probe({system, user}), "probe_system");
  traits_.later_system = contains_in_order(probe({system, user, assistant, note, again}),
                                           {"probe_system", "probe_assistant", "probe_note"});
  traits_.must_alternate = !contains_in_order(probe({user, again}), {"probe_user", "probe_again"});
  traits_.needs_user = probe({system}).empty();
  const std::string prompt = probe({user});
  traits_.leads_with_space =
      !prompt.empty() && probe({user, assistant, again}).starts_with(prompt + " probe_assistant");
}

// Templates disagree on the form of a message with calls, so each is tried. The shortest prompt wins: given "" where it
// expects none, a template may add an empty message.
void ChatTemplate::probe_calls(const Tokenizer& tokenizer) {
  const TemplateTraits plain = traits_;
  TemplateTraits best = plain;
  size_t shortest = SIZE_MAX;
  const auto try_form = [&](const TemplateTraits& form) {
    for (const bool null_content : {false, true}) {
      traits_ = form;
      traits_.needs_null_content = null_content;
      const std::string text = probe(probe_exchange(), probe_tools());
      const bool shown = contains_in_order(text, {"probe_first", "probe_result"}) && shows_known_call(tokenizer, text);
      if (!shown || text.size() >= shortest) continue;
      shortest = text.size();
      best = traits_;
      best.shows_calls = true;
      best.describes_tools = contains(text, "probe_purpose");
    }
  };
  std::vector<TemplateTraits> forms(4, plain);
  forms[1].needs_argument_text = true;
  forms[2].needs_named_ids = true;
  forms[3].calls_in_text = tokenizer.find("<|tool_call_start|>") ? CallsInText::Lfm2
                           : contains(source_, "<|tool_call|>")  ? CallsInText::Granite3
                                                                 : CallsInText::No;
  for (const TemplateTraits& form : forms) {
    if (!best.shows_calls) try_form(form);
  }
  traits_ = best;
}

void ChatTemplate::probe_reasoning_key() {
  const std::string reasoning(sample::kReasoning);
  const auto shown = [&](const Turn& reply) {
    return probe(probe_exchange(reply), probe_tools(), thinking(true), false);
  };
  const Turn answer{.content = Text(sample::kText), .reasoning = reasoning};
  for (const char* key : {"reasoning_content", "thinking", "reasoning"}) {
    traits_.reasoning_key = key;
    if (contains(shown(answer) + shown({.reasoning = reasoning, .calls = {probe_call()}}), reasoning)) return;
  }
  traits_.reasoning_key = TemplateTraits().reasoning_key;
  traits_.takes_reasoning_as_part = true;
  const std::string text = shown(answer);
  // A template that knows no parts prints the whole list.
  traits_.takes_reasoning_as_part =
      contains(text, reasoning) && !contains(text, "'thinking'") && !contains(text, "\"thinking\"");
}

void ChatTemplate::probe_call_limits() {
  const std::vector<Tool> tools = probe_tools();
  traits_.needs_short_ids = probe(probe_exchange({.calls = {probe_call("call_probe0001")}}), tools).empty();
  traits_.several_calls = contains_in_order(probe(probe_exchange({.calls = {probe_call(), probe_call()}}), tools),
                                            {"probe_first", "probe_last", "probe_first"});

  std::vector<Turn> trimmed = probe_exchange();
  std::rotate(trimmed.begin(), trimmed.begin() + 1, trimmed.end());
  traits_.needs_user_first = !contains(probe(trimmed, tools), "probe_first");

  std::vector<Turn> late = probe_exchange();
  late[1] = says(MessageRole::Assistant, sample::kText);
  late[2].name.clear();
  traits_.shows_lone_results = contains(probe(late, tools), "probe_result");

  Turn reply{.reasoning = std::string(sample::kReasoning), .calls = {probe_call()}};
  const bool shows_reasoning = contains(probe(probe_exchange(reply), tools), sample::kReasoning);
  reply.content = Text(sample::kText);
  const std::string text = probe(probe_exchange(reply), tools);
  // Where roles must alternate, a message of its own would put an empty one of the user's after every round of calls.
  const bool omits_text = !contains(text, sample::kText) && (shows_reasoning || !traits_.must_alternate);
  if (omits_text || !contains(text, "probe_first") || contains_in_order(text, {"probe_first", sample::kText})) {
    traits_.text_beside_calls = shows_reasoning ? TextBesideCalls::Reasoning : TextBesideCalls::OwnMessage;
  }

  const std::string shown = probe({says(MessageRole::User, sample::kUser)}, probe_tools(R"({"type": "object",
      "$defs": {"D": {"type": "object", "properties": {"probe_defined": {"type": "string"}}}}, "properties": {
      "a": {"$ref": "#/$defs/D"}, "b": {"anyOf": [{"type": "object", "properties": {"probe_branch": {}}}]}}})"));
  traits_.shows_references = contains(shown, "probe_defined") && contains(shown, "probe_branch");
  const std::string named =
      probe({says(MessageRole::User, sample::kUser)}, probe_tools(R"({"type": "object", "properties": {
      "a": {"type": "string", "description": "probe_plain"}, "type": {"type": "string", "description": "probe_keyword"}}})"));
  traits_.schema_habits = {.shows_one_of = contains(source_, "oneOf"),
                           .hides_keyword_names = contains(named, "probe_plain") && !contains(named, "probe_keyword")};
}

void ChatTemplate::probe_images() {
  const auto shows_image = [&](std::vector<Turn> turns) {
    append_image_mark(turns.back().content, 0);
    turns.back().content.append("probe_after");
    const std::string text = probe(turns, turns.size() > 1 ? probe_tools() : std::vector<Tool>());
    return contains(text, traits_.image_placeholder) && contains(text, "probe_after");
  };
  // Each is set first, so that the probe is given parts.
  traits_.shows_user_images = traits_.shows_result_images = true;
  traits_.shows_user_images = shows_image({says(MessageRole::User, sample::kUser)});
  traits_.shows_result_images = shows_image(probe_exchange());
}

SampleTurns ChatTemplate::render_samples() const {
  const std::vector<Tool> tools = traits_.shows_calls ? probe_tools() : std::vector<Tool>();
  const std::vector<Turn> question = {says(MessageRole::User, sample::kUser)};
  // A turn is best seen as the last one, but some templates show a call only when its result follows.
  const auto turn = [&](const Turn& reply) -> std::string {
    if (!reply.calls.empty() && !traits_.shows_calls) return {};
    const std::vector<Turn> turns = probe_exchange(reply);
    std::string text = probe({turns[0], turns[1]}, tools, thinking(true), false);
    return reply.calls.empty() || contains(text, "probe_first") ? text : probe(turns, tools, thinking(true), false);
  };
  const Text text(sample::kText);
  const std::string reasoning(sample::kReasoning);
  return {.prompt = probe(question, tools, thinking(true)),
          .brief_prompt = probe(question, tools, thinking(false)),
          .text = turn({.content = text}),
          .reasoning_and_text = turn({.content = text, .reasoning = reasoning}),
          .call = turn({.calls = {probe_call()}}),
          .two_calls = turn({.calls = {probe_call(), probe_call(sample::kIds[1])}}),
          .text_and_call = turn({.content = text, .calls = {probe_call()}}),
          .reasoning_and_call = turn({.reasoning = reasoning, .calls = {probe_call()}})};
}

// A template may build a marker from parts, so its output is searched as well as its source.
void ChatTemplate::find_markers(const Tokenizer& tokenizer) {
  std::vector<Turn> turns = probe_exchange();
  std::string text = source_ + probe(turns, probe_tools()) + "<tool_call></tool_call><tool_response></tool_response>";
  text += traits_.image_placeholder;
  turns = {says(MessageRole::System, "s"), turns[0], says(MessageRole::Assistant, "a"), turns[0]};
  text += probe(turns) + probe({turns.begin() + 1, turns.end()});
  markers_ = tokenizer.encode(text, {.add_special = false});
  std::erase_if(markers_, [&](Token token) { return tokenizer.is_control(token) || !is_tag_token(tokenizer, token); });
  std::ranges::sort(markers_);
  markers_.erase(std::unique(markers_.begin(), markers_.end()), markers_.end());
}

void ChatTemplate::probe_efforts() {
  if (!contains(source_, "reasoning_effort")) return;
  std::vector<ReasoningEffort> accepted;
  std::vector<ReasoningEffort> spelled;
  for (size_t level = 0; level < kEffortNames.size(); ++level) {
    const std::string_view name = kEffortNames[level];
    const Dict options = {{"reasoning_effort", Text(name)}, {"enable_thinking", true}};
    if (probe({says(MessageRole::User, "probe_user")}, {}, options).empty()) continue;
    accepted.push_back(static_cast<ReasoningEffort>(level));
    if (contains(source_, fmt::format("'{}'", name)) || contains(source_, fmt::format("\"{}\"", name))) {
      spelled.push_back(accepted.back());
    }
  }
  // A template that refuses nothing and compares with nothing just prints the level: its model knows the usual three.
  const std::vector usual = {ReasoningEffort::Low, ReasoningEffort::Medium, ReasoningEffort::High};
  traits_.efforts = accepted.size() < kEffortNames.size() ? accepted : spelled.size() > 1 ? spelled : usual;
}

}  // namespace sluice
