#include "text/chat/codec.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/chat/boundaries.h"
#include "text/chat/chat_template.h"
#include "text/chat/guide.h"
#include "text/chat/reader.h"
#include "text/chat/reply_form.h"
#include "text/chat/tools.h"
#include "text/chat/turns.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Origin;
using jinja::Text;

constexpr std::string_view kChatMl =
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

// Marks the end of a message that is to be continued. The prompt is cut there.
constexpr std::string_view kCutMark = "SLUICE_CONTINUES_HERE";

std::string chat_source(ChatTemplates& templates) {
  if (!templates.chat.empty()) return std::move(templates.chat);
  if (!templates.tool_use.empty()) return templates.tool_use;
  log::warn("the model has no chat template, so conversations use ChatML; --chat-template-file sets another");
  return std::string(kChatMl);
}

void add_kwargs(Dict& variables, std::string_view json, Origin origin) {
  if (json.empty()) return;
  const jinja::Value kwargs = parse_object(json, origin, "chat_template_kwargs");
  for (const auto& [name, value] : kwargs.dict()) variables.set(name, value);
}

Dict template_constants(const Tokenizer& tokenizer, const ChatDefaults& defaults) {
  Dict constants = {{"documents", jinja::None{}}};
  if (tokenizer.bos()) constants.set("bos_token", Text(tokenizer.bos_text()));
  if (tokenizer.eos()) constants.set("eos_token", Text(tokenizer.eos_text()));
  add_kwargs(constants, defaults.template_kwargs, Origin::Template);
  return constants;
}

// Between two equally near, the higher. Only None leads to None.
ReasoningEffort nearest_effort(ReasoningEffort wanted, const std::vector<ReasoningEffort>& known) {
  const auto distance = [&](ReasoningEffort level) {
    if (level == ReasoningEffort::None && wanted != level) return INT32_MAX;
    return std::abs(static_cast<int>(level) - static_cast<int>(wanted));
  };
  return *std::min_element(known.rbegin(), known.rend(), [&](auto a, auto b) { return distance(a) < distance(b); });
}

std::optional<bool> wants_thinking(const Conversation& conversation, int budget) {
  if (budget == 0 || conversation.reasoning_effort == ReasoningEffort::None) return false;
  if (conversation.thinking) return conversation.thinking;
  return conversation.reasoning_effort ? std::optional(true) : std::nullopt;
}

Dict template_options(const Conversation& conversation, std::optional<bool> thinking, const TemplateTraits& traits) {
  Dict options;
  if (thinking) options = {{"enable_thinking", *thinking}, {"thinking", *thinking}};
  const auto effort = thinking == false ? ReasoningEffort::None : conversation.reasoning_effort;
  if (effort && !traits.efforts.empty()) {
    options.set("reasoning_effort", Text(effort_name(nearest_effort(*effort, traits.efforts))));
  }
  add_kwargs(options, conversation.template_kwargs, Origin::Input);
  return options;
}

// Whether the template, and not a message, ended the prompt with `tag`.
bool ends_with_tag(const Text& prompt, std::string_view tag) {
  const std::string_view text = prompt.view().substr(0, prompt.view().find_last_not_of(" \n") + 1);
  return text.ends_with(tag) && prompt.origin_at(text.size() - 1) == Origin::Template;
}

// What a last assistant message has said so far.
struct Begun {
  std::string reasoning;  // still open
  std::string content;
  bool continues = false;  // the content, that is
};

// Leaves the message in `turns`, with the cut mark, only if its content is to be continued.
Begun take_begun_reply(std::vector<Turn>& turns, const ReasoningTags& tags) {
  if (turns.back().role != MessageRole::Assistant || !turns.back().calls.empty()) return {};
  std::string content(turns.back().content.view());
  std::string reasoning = turns.back().reasoning;
  if (content.starts_with(tags.open) && content.find(tags.close) == std::string::npos) {
    reasoning = content.substr(std::min(content.find_first_not_of('\n', tags.open.size()), content.size()));
    content.clear();
  }
  if (content.empty()) {
    turns.pop_back();
    return {.reasoning = reasoning};
  }
  turns.back().content.append(kCutMark);
  if (const size_t close = content.rfind(tags.close); close != std::string::npos) {
    return {.content = content.substr(close + tags.close.size()), .continues = true};
  }
  return {.content = content, .continues = true};
}

// Ends the prompt where the model is to go on, and says which part of the reply that is in.
ReplyPhase open_reply(Text& prompt, const Begun& begun, bool thinking, const ReplyRules& rules) {
  const ReasoningTags& tags = rules.reasoning_tags;
  if (begun.continues) {
    const size_t cut = prompt.view().rfind(kCutMark);
    require(cut != Text::kEnd, "the chat template does not show the last assistant message, so it cannot be continued");
    prompt = prompt.slice(0, cut);
    return ReplyPhase::Content;
  }
  if (ends_with_tag(prompt, tags.close)) return ReplyPhase::Content;
  if (!ends_with_tag(prompt, tags.open)) {
    if (begun.reasoning.empty()) return ReplyPhase::Opening;
    prompt.append(fmt::format("{}{}", tags.open, rules.has_channels() ? "" : "\n"));
  }
  prompt.append(begun.reasoning, Origin::Input);
  if (thinking || rules.has_channels()) return ReplyPhase::Reasoning;
  prompt.append(fmt::format("\n{}\n\n", tags.close));
  return ReplyPhase::Content;
}

void set_call_rules(const Conversation& conversation, ReplyRules& rules) {
  if (conversation.tools.empty()) return;
  rules.forbid_calls = conversation.tool_choice.mode == ToolChoice::Mode::None;
  if (rules.forbid_calls) return;
  rules.single_call = !conversation.parallel_tool_calls;
  for (const Tool& tool : conversation.tools) rules.tools.emplace(tool.name, parameter_types(tool));
}

}  // namespace

struct ChatCodec::Parts {
  Parts(const Tokenizer& model_tokenizer, ChatTemplates templates, const ChatDefaults& defaults)
      : tokenizer(model_tokenizer),
        chat(chat_source(templates), template_constants(tokenizer, defaults)),
        default_budget(defaults.reasoning_budget),
        grammars(tokenizer),
        guides(tokenizer) {
    if (!templates.tool_use.empty()) tool_use.emplace(templates.tool_use, template_constants(tokenizer, defaults));
  }

  Text render(const ChatTemplate& source, const std::vector<Turn>& turns, const Conversation& conversation,
              bool add_generation_prompt, const Dict& options, ReplyRules& rules) const;
  void constrain(const Conversation& conversation, std::string_view begun, bool may_reason, ReplyRules& rules) const;
  std::vector<Token> tokenize(const Text& text) const;

  const Tokenizer& tokenizer;
  ChatTemplate chat;
  std::optional<ChatTemplate> tool_use;
  int default_budget;
  grammar::Compiler grammars;
  GuideMaker guides;
  mutable std::once_flag told_of_fallback;
};

// Leaves to the template as much as it can do: tools and calls, or else calls, or else neither. Sets the calls' format.
Text ChatCodec::Parts::render(const ChatTemplate& source, const std::vector<Turn>& turns,
                              const Conversation& conversation, bool add_generation_prompt, const Dict& options,
                              ReplyRules& rules) const {
  const TemplateTraits& traits = source.traits();
  rules.call_format = traits.call_format.value_or(CallFormat::Hermes);
  // A Llama 3 call has no tag that could be banned, so where none is wanted the tools are not shown.
  const bool hide = rules.call_format == CallFormat::Llama3 && conversation.tool_choice.mode == ToolChoice::Mode::None;
  const std::vector<Tool> no_tools;
  const std::vector<Tool>& tools = hide ? no_tools : conversation.tools;
  std::string reason = traits.call_format ? "the chat template does not show tools"
                                          : "the chat template has no tool format that sluice reads";

  enum class Help { None, Tools, ToolsAndCalls };
  const Help least = !traits.call_format ? Help::ToolsAndCalls : traits.describes_tools ? Help::None : Help::Tools;
  const Help most = rules.has_channels() ? Help::Tools : Help::ToolsAndCalls;
  for (Help help = least;; help = help == Help::None ? Help::Tools : Help::ToolsAndCalls) {
    std::vector<Turn> fitted = turns;
    if (help == Help::ToolsAndCalls) {
      rules.call_format = CallFormat::Hermes;
      spell_out_calls(fitted);
    }
    if (help != Help::None) describe_tools(fitted, tools, rules.call_format);
    fit_turns(fitted, traits);
    try {
      Text text = source.render(fitted, help == Help::None ? tools : no_tools, add_generation_prompt, options);
      if (help == Help::None || tools.empty()) return text;
      std::call_once(told_of_fallback, [&] {
        log::warn("{}, so tools are described in the system message{}", reason,
                  help == Help::Tools ? "" : " and called in the Hermes format");
      });
      return text;
    } catch (const jinja::OverBudget&) {
      throw;  // another form would take as long
    } catch (const Error& error) {
      if (help == most || conversation.tools.empty()) throw;
      reason = error.what();  // published templates stumble over unusual schemas
    }
  }
}

void ChatCodec::Parts::constrain(const Conversation& conversation, std::string_view begun, bool may_reason,
                                 ReplyRules& rules) const {
  const std::optional<grammar::Form> form = reply_form(conversation, rules, may_reason);
  if (!form) return;
  rules.grammar = grammars.compile(*form);
  rules.continued = spell(tokenizer, begun);
  grammar::Matcher matcher(rules.grammar);
  for (const Token token : rules.continued) {
    require(matcher.accept(token),
            "the last assistant message does not begin as response_format or tool_choice requires");
  }
}

std::vector<Token> ChatCodec::Parts::tokenize(const Text& text) const {
  std::vector<ByteRange> plain;
  for (const Text::Range& range : text.input_ranges()) plain.push_back({range.begin, range.end});
  std::vector<Token> tokens = tokenizer.encode(text.view(), {.add_special = false, .plain = plain});
  const std::optional<Token> bos = tokenizer.bos();
  if (bos && tokenizer.adds_bos() && (tokens.empty() || tokens.front() != *bos)) tokens.insert(tokens.begin(), *bos);
  return tokens;
}

ChatCodec::ChatCodec(const Tokenizer& tokenizer, ChatTemplates templates, const ChatDefaults& defaults)
    : parts_(std::make_unique<Parts>(tokenizer, std::move(templates), defaults)) {}

ChatCodec::~ChatCodec() = default;

ChatPrompt ChatCodec::encode(const Conversation& conversation) const {
  require(!conversation.messages.empty(), "a conversation needs at least one message");
  const ChatTemplate& source = parts_->tool_use && !conversation.tools.empty() ? *parts_->tool_use : parts_->chat;
  const TemplateTraits& traits = source.traits();
  const int budget = conversation.reasoning_budget.value_or(parts_->default_budget);
  const std::optional<bool> thinking = wants_thinking(conversation, budget);
  ReplyRules rules{.reasoning_tags = traits.reasoning_tags.value_or(ReasoningTags())};
  const ReasoningTags& tags = rules.reasoning_tags;

  std::vector<Turn> turns = make_turns(conversation.messages);
  const Begun begun = conversation.add_generation_prompt ? take_begun_reply(turns, tags) : Begun();
  Text text = parts_->render(source, turns, conversation, conversation.add_generation_prompt && !begun.continues,
                             template_options(conversation, thinking, traits), rules);
  rules.first_phase = open_reply(text, begun, thinking != false, rules);

  // Where the template has no switch, a budget of nothing is what turns reasoning off.
  const bool reasons_unasked = thinking == false && traits.reasoning_tags;
  if (rules.first_phase != ReplyPhase::Content) rules.reasoning_budget = reasons_unasked ? 0 : budget;
  rules.continues = begun.continues || !begun.reasoning.empty();
  rules.leads_with_space = traits.leads_with_space && !rules.continues;
  set_call_rules(conversation, rules);
  parts_->constrain(conversation, begun.content, traits.reasoning_tags && thinking != false, rules);
  ChatPrompt prompt{.text = std::string(text.view()), .tokens = parts_->tokenize(text)};
  prompt.boundaries = find_boundaries(text, conversation.messages, tags.open, parts_->tokenizer, prompt.tokens);
  prompt.rules = std::make_shared<const ReplyRules>(std::move(rules));
  return prompt;
}

std::unique_ptr<ReplyReader> ChatCodec::make_reader(const ChatPrompt& prompt,
                                                    const std::vector<std::string>& stop_strings) const {
  return make_reply_reader(parts_->tokenizer, prompt.rules, stop_strings);
}

std::unique_ptr<TokenGuide> ChatCodec::make_guide(const ChatPrompt& prompt) const {
  return parts_->guides.make(prompt.rules);
}

const std::string& ChatCodec::template_source() const { return parts_->chat.source(); }

}  // namespace sluice
