#include "text/chat/codec.h"

#include <algorithm>
#include <cstdlib>
#include <iterator>
#include <mutex>
#include <utility>

#include "base/error.h"
#include "base/log.h"
#include "text/chat/boundaries.h"
#include "text/chat/characters.h"
#include "text/chat/chat_template.h"
#include "text/chat/guide.h"
#include "text/chat/image_marks.h"
#include "text/chat/inline_reasoning.h"
#include "text/chat/markup.h"
#include "text/chat/reader.h"
#include "text/chat/reply_form.h"
#include "text/chat/tools.h"
#include "text/chat/turn_fitting.h"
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
  if (const std::optional<bool> keep = defaults.preserve_reasoning) {  // under the names that templates have for it
    for (const char* name : {"preserve_reasoning", "preserve_thinking"}) constants.set(name, *keep);
    for (const char* name : {"clear_thinking", "truncate_history_thinking", "drop_thinking"})
      constants.set(name, !*keep);
  }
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

struct Thinking {
  std::optional<bool> wanted;  // unset: the template's default
  std::optional<ReasoningEffort> effort;
};

// The template obeys these by itself, but with reasoning off by default the reply would then close it at once.
bool turns_reasoning_on(const std::string& template_kwargs) {
  Dict variables;
  add_kwargs(variables, template_kwargs, Origin::Input);
  return std::ranges::any_of(std::array{"enable_thinking", "thinking"}, [&](const char* name) {
    const jinja::Value* value = variables.find_name(name);
    return value != nullptr && *value == jinja::Value(true);
  });
}

// The conversation's own wishes come before the defaults, and a switch before an effort.
Thinking choose_thinking(const Conversation& conversation, const ChatDefaults& defaults, int budget) {
  std::optional<ReasoningEffort> effort = conversation.reasoning_effort;
  std::optional<bool> wanted = conversation.thinking;
  if (!wanted && turns_reasoning_on(conversation.template_kwargs)) wanted = true;
  if (!wanted && !effort) wanted = defaults.reasoning_effort == ReasoningEffort::None ? false : defaults.thinking;
  if (!effort && defaults.reasoning_effort != ReasoningEffort::None) effort = defaults.reasoning_effort;
  if (budget == 0 || effort == ReasoningEffort::None || wanted == false) return {false, ReasoningEffort::None};
  return {effort ? true : wanted, effort};
}

Dict template_options(const Conversation& conversation, std::optional<bool> thinking,
                      std::optional<ReasoningEffort> effort, const TemplateTraits& traits) {
  Dict options;
  if (thinking) options = {{"enable_thinking", *thinking}, {"thinking", *thinking}};
  if (effort && !traits.efforts.empty()) {
    options.set("reasoning_effort", Text(effort_name(nearest_effort(*effort, traits.efforts))));
  }
  add_kwargs(options, conversation.template_kwargs, Origin::Input);
  return options;
}

// Whether the template, and not a message, ended the prompt with `tag`.
bool ends_with_tag(const Text& prompt, std::string_view tag) {
  const std::string_view text = prompt.view().substr(0, prompt.view().find_last_not_of(" \n") + 1);
  return text.ends_with(trim_spaces(tag)) && prompt.origin_at(text.size() - 1) == Origin::Template;
}

// What a last assistant message has said so far.
struct Begun {
  std::string reasoning;  // still open
  std::string content;
  bool continues = false;  // the content, that is
};

// Leaves the message in `turns`, with the cut mark, only if its content is to be continued.
Begun take_begun_reply(std::vector<Turn>& turns, const ReplyFormat& format) {
  const std::string open = format.reasoning_open();
  const std::string close = format.reasoning_close();
  if (turns.back().role != MessageRole::Assistant || !turns.back().calls.empty()) return {};
  std::string content(turns.back().content.view());
  std::string reasoning = turns.back().reasoning;
  if (content.starts_with(open) && content.find(close) == std::string::npos) {
    reasoning = content.substr(std::min(content.find_first_not_of('\n', open.size()), content.size()));
    content.clear();
  }
  if (content.empty()) {
    turns.pop_back();
    return {.reasoning = reasoning};
  }
  turns.back().content.append(kCutMark);
  if (const size_t at = content.rfind(close); at != std::string::npos) {
    return {.content = content.substr(at + close.size()), .continues = true};
  }
  return {.content = content, .continues = true};
}

// Ends the prompt where the model is to go on, and says which part of the reply that is in.
ReplyPhase open_reply(Text& prompt, const Begun& begun, bool thinking, const ReplyFormat& format) {
  const std::string open = format.reasoning_open();
  const std::string close = format.reasoning_close();
  if (begun.continues) {
    const size_t cut = prompt.view().rfind(kCutMark);
    require(cut != Text::kEnd, "the chat template does not show the last assistant message, so it cannot be continued");
    prompt = prompt.slice(0, cut);
    return ReplyPhase::Content;
  }
  // Where every message ends alike, only empty reasoning shows that it is closed.
  if (ends_with_tag(prompt, format.has_headers() ? open + close : close)) return ReplyPhase::Content;
  if (!ends_with_tag(prompt, open)) {
    if (begun.reasoning.empty()) return ReplyPhase::Opening;
    prompt.append(fmt::format("{}{}", open, format.has_headers() ? "" : "\n"));
  }
  prompt.append(begun.reasoning, Origin::Input);
  if (thinking || format.has_headers()) return ReplyPhase::Reasoning;
  prompt.append(fmt::format("\n{}\n\n", close));
  return ReplyPhase::Content;
}

void set_call_rules(const Conversation& conversation, ReplyRules& rules) {
  const ToolChoice& choice = conversation.tool_choice;
  const bool named = choice.mode == ToolChoice::Mode::Named;
  for (const Tool& tool : conversation.tools) {
    if (named && tool.name != choice.name) continue;
    rules.tool_names.push_back(tool.name);
    if (rules.format->calls->notation == Notation::Tagged) rules.parameters.emplace(tool.name, parameter_types(tool));
  }
  std::ranges::sort(rules.tool_names);
  require(!named || !rules.tool_names.empty(), "tool_choice names '{}', which is not among the tools", choice.name);
  require(choice.mode != ToolChoice::Mode::Required || !rules.tool_names.empty(),
          "tool_choice requires a call, but there are no tools");
  require(rules.tool_names.empty() || !rules.tool_names.front().empty(), "a tool needs a name");
  rules.single_call = named || !conversation.parallel_tool_calls;
}

void add_relaxed_keywords(const grammar::Grammar& grammar, std::vector<std::string>& notices) {
  const std::vector<std::string>& relaxed = grammar::relaxed_keywords(grammar);
  notices.insert(notices.end(), relaxed.begin(), relaxed.end());
}

// A prompt, and the format in which the model is to answer it.
struct Rendering {
  Text text;
  std::shared_ptr<const ReplyFormat> format;
  std::vector<std::string> notices;
  std::vector<size_t> images;  // in the order of the turns, which may not be that of the messages
};

// A template's markers, and the tags that the images' spellings have beyond those.
std::vector<Token> markers_with(std::vector<Token> markers, std::span<const std::string_view> spellings,
                                const Tokenizer& tokenizer) {
  for (const std::string_view spelling : spellings) {
    for (const Token token : tokenizer.encode(spelling, {.add_special = false})) {
      const auto place = std::ranges::lower_bound(markers, token);
      const bool is_known = place != markers.end() && *place == token;
      if (!is_known && !tokenizer.is_control(token) && is_tag_token(tokenizer, token)) markers.insert(place, token);
    }
  }
  return markers;
}

}  // namespace

struct ChatCodec::Parts {
  Parts(const Tokenizer& model_tokenizer, ChatTemplates templates, const ChatDefaults& given_defaults)
      : tokenizer(model_tokenizer),
        chat(tokenizer, chat_source(templates), template_constants(tokenizer, given_defaults),
             templates.image_placeholder),
        defaults(given_defaults),
        grammars(tokenizer),
        guides(tokenizer) {
    if (!templates.tool_use.empty())
      tool_use.emplace(tokenizer, templates.tool_use, template_constants(tokenizer, defaults),
                       templates.image_placeholder);
  }

  Rendering render(const ChatTemplate& source, const std::vector<Turn>& turns, const Conversation& conversation,
                   bool add_generation_prompt, const Dict& options) const;
  void constrain(const Conversation& conversation, bool may_reason, ReplyRules& rules) const;
  std::vector<Token> tokenize(const Text& text, std::span<const Token> markers) const;

  const Tokenizer& tokenizer;
  ChatTemplate chat;
  std::optional<ChatTemplate> tool_use;
  const ChatDefaults defaults;
  grammar::Compiler grammars;
  GuideMaker guides;
  mutable std::once_flag told_of_fallback;
};

// Leaves to the template as much as it can do: tools and calls, or else calls, or else neither.
Rendering ChatCodec::Parts::render(const ChatTemplate& source, const std::vector<Turn>& turns,
                                   const Conversation& conversation, bool add_generation_prompt,
                                   const Dict& options) const {
  const TemplateTraits& traits = source.traits();
  const std::optional<CallFormat>& own_calls = source.own_format()->calls;
  // A Llama 3 call has no tag that could be banned, so where none is wanted the tools are not shown.
  const bool untagged = own_calls && marked_text(own_calls->opens.front()).starts_with('{');
  const std::vector<Tool> no_tools;
  const std::vector<Tool>& tools =
      untagged && conversation.tool_choice.mode == ToolChoice::Mode::None ? no_tools : conversation.tools;
  std::string reason =
      own_calls ? "the chat template does not show tools" : "the chat template has no tool format that sluice reads";

  enum class Help { None, Tools, ToolsAndCalls };
  const Help least = !own_calls ? Help::ToolsAndCalls : traits.describes_tools ? Help::None : Help::Tools;
  const Help most = own_calls && source.own_format()->has_headers() ? Help::Tools : Help::ToolsAndCalls;
  for (Help help = least;; help = help == Help::None ? Help::Tools : Help::ToolsAndCalls) {
    const bool stands_in = help == Help::ToolsAndCalls;
    Rendering result{.format = stands_in ? source.stand_in_format() : source.own_format()};
    std::vector<Turn> fitted = turns;
    if (stands_in) spell_out_calls(fitted);
    if (help != Help::None) describe_tools(fitted, tools, *result.format->calls);
    fit_turns(fitted, traits);
    for (const Turn& turn : fitted) std::ranges::copy(marked_images(turn.content), std::back_inserter(result.images));
    try {
      result.text = source.render(fitted, help == Help::None ? tools : no_tools, add_generation_prompt, options);
      if (help == Help::None || tools.empty()) return result;
      const std::string notice = fmt::format("{}, so tools are described in the system message{}", reason,
                                             stands_in ? " and called in a stand-in format, Hermes's" : "");
      if (stands_in) {
        result.notices.push_back(notice);
      } else {
        std::call_once(told_of_fallback, [&] { log::warn("{}", notice); });
      }
      return result;
    } catch (const jinja::OverBudget&) {
      throw;  // another form would take as long
    } catch (const Error& error) {
      if (help == most || conversation.tools.empty()) throw;
      reason = error.what();  // published templates stumble over unusual schemas
    }
  }
}

void ChatCodec::Parts::constrain(const Conversation& conversation, bool may_reason, ReplyRules& rules) const {
  set_call_rules(conversation, rules);
  rules.grammars = &grammars;
  if (!rules.tool_names.empty() && conversation.tool_choice.mode != ToolChoice::Mode::None) {
    rules.call_grammar = grammars.compile(calls_form(conversation, rules));
  }
  if (const auto form = reply_form(conversation, rules, may_reason)) rules.reply_grammar = grammars.compile(*form);
}

std::vector<Token> ChatCodec::Parts::tokenize(const Text& text, std::span<const Token> markers) const {
  std::vector<ByteRange> plain;
  for (const Text::Range& range : text.input_ranges()) plain.push_back({range.begin, range.end});
  std::vector<Token> tokens = tokenizer.encode(text.view(), {.add_special = false, .plain = plain, .markers = markers});
  const std::optional<Token> bos = tokenizer.bos();
  if (bos && tokenizer.adds_bos() && (tokens.empty() || tokens.front() != *bos)) tokens.insert(tokens.begin(), *bos);
  return tokens;
}

ChatTemplates read_chat_template(const std::string& text) {
  if (text == "chatml") return {std::string(kChatMl)};
  require(text.find("{{") != std::string::npos || text.find("{%") != std::string::npos,
          "--chat-template takes chatml or a Jinja template, not '{}'; leave it out to use the model's own", text);
  require(contains(text, "messages"), "--chat-template never reads `messages`, so the model would see none");
  return {text};
}

ChatCodec::ChatCodec(const Tokenizer& tokenizer, ChatTemplates templates, const ChatDefaults& defaults)
    : parts_(std::make_unique<Parts>(tokenizer, std::move(templates), defaults)) {}

ChatCodec::~ChatCodec() = default;

ChatPrompt ChatCodec::encode(const Conversation& conversation,
                             std::span<const std::string_view> image_spellings) const {
  require(!conversation.messages.empty(), "a conversation needs at least one message");
  const ChatTemplate& source = parts_->tool_use && !conversation.tools.empty() ? *parts_->tool_use : parts_->chat;
  const TemplateTraits& traits = source.traits();
  const int budget = conversation.reasoning_budget.value_or(parts_->defaults.reasoning_budget);
  const auto [thinking, effort] = choose_thinking(conversation, parts_->defaults, budget);
  const ReplyFormat& format = *source.own_format();

  std::vector<Turn> turns = make_turns(conversation.messages, format);
  const Begun begun = conversation.add_generation_prompt ? take_begun_reply(turns, format) : Begun();
  Rendering rendering =
      parts_->render(source, turns, conversation, conversation.add_generation_prompt && !begun.continues,
                     template_options(conversation, thinking, effort, traits));
  Text& text = rendering.text;
  ReplyRules rules{.format = rendering.format,
                   .first_phase = open_reply(text, begun, thinking != false, format),
                   .continues = begun.continues || !begun.reasoning.empty(),
                   .begun = begun.content};
  rules.leads_with_space = traits.leads_with_space && !rules.continues;

  // Where the template has no switch, a budget of nothing is what turns reasoning off.
  const bool reasons_unasked = thinking == false && format.reasons;
  if (rules.first_phase != ReplyPhase::Content) rules.reasoning_budget = reasons_unasked ? 0 : budget;
  if (thinking != false) rules.budget_message = parts_->defaults.reasoning_budget_message;
  parts_->constrain(conversation, format.reasons && thinking != false, rules);

  require(rendering.images.size() == image_spellings.size(), "the conversation has {} images, and {} were prepared",
          rendering.images.size(), image_spellings.size());
  std::vector<std::string_view> spellings;
  for (const size_t image : rendering.images) spellings.push_back(image_spellings[image]);
  const SpelledPrompt spelled = spell_images(text, traits.image_placeholder, spellings);
  ChatPrompt prompt{
      .text = std::string(text.view()),
      .tokens = parts_->tokenize(spelled.text, markers_with(source.markers(), spellings, parts_->tokenizer)),
      .images = std::move(rendering.images)};
  prompt.boundaries = find_boundaries(spelled.text, spelled.images, conversation.messages, format.reasoning_open(),
                                      parts_->tokenizer, prompt.tokens);
  prompt.notices = std::move(rendering.notices);
  if (const auto& widest = rules.reply_grammar ? rules.reply_grammar : rules.call_grammar) {
    add_relaxed_keywords(*widest, prompt.notices);
  }
  prompt.rules = std::make_shared<const ReplyRules>(std::move(rules));
  return prompt;
}

std::unique_ptr<ReplyReader> ChatCodec::make_reader(const ChatPrompt& prompt,
                                                    const std::vector<std::string>& stop_strings) const {
  std::unique_ptr<ReplyReader> reader = make_reply_reader(parts_->tokenizer, prompt.rules, stop_strings);
  const ReasoningPlace place = parts_->defaults.reasoning_place;
  if (place == ReasoningPlace::Apart) return reader;
  return with_inline_reasoning(std::move(reader), place == ReasoningPlace::Both);
}

std::unique_ptr<TokenGuide> ChatCodec::make_guide(const ChatPrompt& prompt) const {
  return parts_->guides.make(prompt.rules);
}

std::unique_ptr<TokenGuide> ChatCodec::make_guide(const ResponseFormat& format,
                                                  std::vector<std::string>& notices) const {
  if (format.kind == ResponseFormat::Kind::Text) return nullptr;
  ReplyRules rules = raw_reply_rules();
  rules.reply_grammar = parts_->grammars.compile(answer_form(format));
  add_relaxed_keywords(*rules.reply_grammar, notices);
  return parts_->guides.make(std::make_shared<const ReplyRules>(std::move(rules)));
}

const std::string& ChatCodec::template_source() const { return parts_->chat.source(); }

}  // namespace sluice
