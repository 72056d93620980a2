#include "text/chat/chat_template.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "text/chat/characters.h"
#include "text/chat/tools.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Items;
using jinja::Text;
using jinja::Value;

constexpr std::array<const char*, 5> kRoleNames = {"system", "system", "user", "assistant", "tool"};
constexpr std::array<std::string_view, 7> kEffortNames = {"none", "minimal", "low", "medium", "high", "xhigh", "max"};
constexpr std::array<ReasoningTags, 4> kReasoningTags = {{{"<think>", "</think>"},
                                                          {"[THINK]", "[/THINK]"},
                                                          {"<seed:think>", "</seed:think>"},
                                                          {"<|channel>thought", "<channel|>"}}};

constexpr ReasoningTags kHarmonyTags = {"<|channel|>analysis<|message|>", harmony::kEnd};

// Probes are tiny, and two dozen of them must not hold up loading.
constexpr jinja::Limits kProbeLimits = {.steps = 500'000};

Value input(std::string_view text) { return Text(text, jinja::Origin::Input); }

bool contains(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

bool contains_in_order(std::string_view text, std::initializer_list<std::string_view> parts) {
  size_t at = 0;
  return std::all_of(parts.begin(), parts.end(),
                     [&](std::string_view part) { return (at = text.find(part, at)) != std::string_view::npos; });
}

Value call_value(const ToolCall& call, bool as_text) {
  const Value arguments = arguments_value(call);
  Dict function = {{"name", input(call.name)}, {"arguments", as_text ? Value(jinja::to_json(arguments)) : arguments}};
  return Dict{{"id", input(call.id)}, {"type", "function"}, {"function", std::move(function)}};
}

// Templates build special tokens from roles, so a role is not input.
Value message_value(const Turn& turn, const TemplateTraits& traits) {
  Dict message = {{"role", kRoleNames.at(static_cast<size_t>(turn.role))}, {"content", turn.content}};
  if (traits.needs_parts) message.set("content", Items{Dict{{"type", "text"}, {"text", turn.content}}});
  if (traits.needs_null_content && !turn.calls.empty() && turn.content.empty()) message.set("content", jinja::None{});
  if (!turn.name.empty()) message.set("name", input(turn.name));
  if (!turn.reasoning.empty()) message.set("reasoning_content", input(turn.reasoning));
  if (!turn.reasoning.empty() && traits.call_format == CallFormat::Harmony)
    message.set("thinking", input(turn.reasoning));
  if (turn.role == MessageRole::Tool) message.set("tool_call_id", input(turn.call_id));
  Items calls;
  for (const ToolCall& call : turn.calls) calls.push_back(call_value(call, traits.needs_argument_text));
  if (!calls.empty()) message.set("tool_calls", std::move(calls));
  return message;
}

Turn says(MessageRole role, std::string_view text) { return {role, Text(text)}; }

// A question, a call and its result.
std::vector<Turn> probe_exchange(const std::string& id = "probe0001") {
  return {says(MessageRole::User, "probe_user"),
          {.role = MessageRole::Assistant, .calls = {{id, "probe_tool", R"({"probe_key":"probe_first"})"}}},
          {.role = MessageRole::Tool, .content = Text("probe_result"), .name = "probe_tool", .call_id = id}};
}

std::vector<Tool> probe_tools() {
  return {{"probe_tool", "probe_purpose",
           R"({"type":"object","properties":{"probe_key":{"type":"string","description":"d"}}})"}};
}

// From what a template makes of that exchange.
std::optional<CallFormat> call_format_in(std::string text) {
  if (!contains_in_order(text, {"probe_first", "probe_result"})) return std::nullopt;
  text.erase(0, text.rfind("probe_user") + 1);
  std::erase_if(text, is_json_space);
  const auto has = [&](std::initializer_list<std::string_view> parts) { return contains_in_order(text, parts); };
  if (has({"<tool_call><function=probe_tool><parameter=probe_key>"})) return CallFormat::QwenXml;
  if (has({"<tool_call>{", R"("arguments":{"probe_key")", "</tool_call>"})) return CallFormat::Hermes;
  if (has({R"({"name":"probe_tool","parameters":{"probe_key")"})) return CallFormat::Llama3;
  if (has({"to=functions.probe_tool", R"(<|message|>{"probe_key")"})) return CallFormat::Harmony;
  if (has({R"(<|tool_call>call:probe_tool{probe_key:<|"|>)"})) return CallFormat::Gemma;
  if (has({R"(function<｜tool▁sep｜>probe_tool```json{"probe_key")"})) return CallFormat::DeepSeekV3;
  if (has({R"(probe_tool<｜tool▁sep｜>{"probe_key")"})) return CallFormat::DeepSeekV31;
  if (has({"[TOOL_CALLS]probe_tool", R"([ARGS]{"probe_key")"})) return CallFormat::Mistral;
  if (has({R"([TOOL_CALLS][{"name":"probe_tool","arguments":{"probe_key")"})) return CallFormat::MistralList;
  if (has({"<tool_call>probe_tool<arg_key>probe_key</arg_key><arg_value>"})) return CallFormat::Glm;
  return std::nullopt;
}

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

Value tool_value(const Tool& tool) {
  Dict function = {
      {"name", input(tool.name)}, {"description", input(tool.description)}, {"parameters", parameters_schema(tool)}};
  return Dict{{"type", "function"}, {"function", std::move(function)}};
}

Value arguments_value(const ToolCall& call) {
  const auto parse = [](std::string_view json) {
    return jinja::parse_json(json, jinja::Origin::Input).value_or(Value());
  };
  Value arguments = parse(call.arguments);
  if (arguments.is_string()) arguments = parse(arguments.string());  // encoded twice
  if (arguments.is_dict()) return arguments;
  if (call.arguments.empty() || arguments.is_none()) return Dict();
  return Dict{{"input", input(call.arguments)}};
}

ChatTemplate::ChatTemplate(std::string source, Dict constants)
    : source_(std::move(source)), template_(parse_template(source_)), constants_(std::move(constants)) {
  probe_roles();
  probe_calls();
  probe_reasoning();
}

Dict ChatTemplate::variables(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                             const Dict& options) const {
  Dict all = constants_;
  for (const auto& [name, value] : options) all.set(name, value);
  Items messages;
  for (const Turn& turn : turns) messages.push_back(message_value(turn, traits_));
  all.set("messages", std::move(messages));
  Items tool_values;
  for (const Tool& tool : tools) tool_values.push_back(tool_value(tool));
  all.set("tools", tools.empty() && !traits_.needs_tool_list ? Value(jinja::None{}) : Value(std::move(tool_values)));
  all.set("add_generation_prompt", add_generation_prompt);
  return all;
}

Text ChatTemplate::render(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                          const Dict& options) const {
  const Dict all = variables(turns, tools, add_generation_prompt, options);
  try {
    return template_.render(all);
  } catch (const jinja::OverBudget& error) {
    throw jinja::OverBudget(fmt::format("the chat template was stopped at {}; shorten the conversation", error.what()));
  } catch (const Error& error) {
    fail("the chat template failed at {}", error.what());
  }
}

// Empty if the template refuses.
std::string ChatTemplate::probe(const std::vector<Turn>& turns, const std::vector<Tool>& tools,
                                const Dict& options) const {
  try {
    return std::string(template_.render(variables(turns, tools, true, options), kProbeLimits).view());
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
  traits_.first_system = contains(probe({system, user}), "probe_system");
  traits_.later_system = contains_in_order(probe({system, user, assistant, note, again}),
                                           {"probe_system", "probe_assistant", "probe_note"});
  traits_.must_alternate = !contains_in_order(probe({user, again}), {"probe_user", "probe_again"});
  const std::string prompt = probe({user});
  traits_.leads_with_space =
      !prompt.empty() && probe({user, assistant, again}).starts_with(prompt + " probe_assistant");
}

// Templates disagree on the form of a message with calls, so each is tried. The shortest prompt wins: given "" where it
// expects none, a template may add an empty message.
void ChatTemplate::probe_calls() {
  TemplateTraits best = traits_;
  size_t shortest = SIZE_MAX;
  for (const int form : {0, 1, 2, 3}) {
    if (form == 2 && best.call_format) break;
    traits_.needs_null_content = (form & 1) != 0;
    traits_.needs_argument_text = (form & 2) != 0;
    const std::string text = probe(probe_exchange(), probe_tools());
    const std::optional<CallFormat> format = call_format_in(text);
    if (!format || text.size() >= shortest) continue;
    shortest = text.size();
    best = traits_;
    best.call_format = format;
    best.describes_tools = contains(text, "probe_purpose");
  }
  traits_ = best;
  if (traits_.call_format) probe_call_limits();
  // Its replies have channels even if the template knows nothing of tools.
  if (contains(source_, harmony::kAnswer)) traits_.call_format = CallFormat::Harmony;
}

void ChatTemplate::probe_call_limits() {
  const std::vector<Tool> tools = probe_tools();
  traits_.needs_short_ids = probe(probe_exchange("call_probe0001"), tools).empty();

  std::vector<Turn> turns = probe_exchange();
  turns[1].calls.push_back({"probe0001", "probe_tool", R"({"probe_key":"probe_second"})"});
  turns.push_back(turns.back());
  traits_.several_calls = contains_in_order(probe(turns, tools), {"probe_first", "probe_second"});

  turns = probe_exchange();
  turns[1].reasoning = "probe_reasoning";
  const bool shows_reasoning = contains(probe(turns, tools), "probe_reasoning");
  turns[1].content = Text("probe_text");
  const std::string text = probe(turns, tools);
  if (!contains(text, "probe_first") || contains_in_order(text, {"probe_first", "probe_text"})) {
    traits_.text_beside_calls = shows_reasoning ? TextBesideCalls::Reasoning : TextBesideCalls::OwnMessage;
  }
}

void ChatTemplate::probe_reasoning() {
  const auto* tags = std::find_if(kReasoningTags.begin(), kReasoningTags.end(), [&](const ReasoningTags& pair) {
    return contains(source_, pair.open) || contains(source_, pair.close);
  });
  if (tags != kReasoningTags.end()) traits_.reasoning_tags = *tags;
  if (traits_.call_format == CallFormat::Harmony) traits_.reasoning_tags = kHarmonyTags;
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
