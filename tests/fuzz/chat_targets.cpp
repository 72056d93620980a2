// Templates, replies and schemas.

#include <deque>
#include <filesystem>

#include "checkpoint/checkpoint.h"
#include "fuzz/targets.h"
#include "text/chat/codec.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"
#include "text/stream/utf8_repairer.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice::fuzz {
namespace {

const Tokenizer& tokenizer() {
  static const Tokenizer tokenizer(Checkpoint::open("speaker.gguf"));
  return tokenizer;
}

// One for each format of tool calls.
const std::deque<ChatCodec>& codecs() {
  static const std::deque<ChatCodec> all = [] {
    std::deque<ChatCodec> made;
    for (std::string path; std::filesystem::exists(path = fmt::format("{}.jinja", made.size()));) {
      made.emplace_back(tokenizer(), read_chat_template_file(path));
    }
    return made;
  }();
  return all;
}

// Splits off the first byte, as a number below `count`.
size_t take_choice(std::string_view& input, size_t count) {
  require(!input.empty(), "the input is too short");
  const auto first = static_cast<uint8_t>(input.front() - '0');
  input.remove_prefix(1);
  return first % count;
}

Conversation conversation_with_tools() {
  return {.messages = {{MessageRole::System, "Be brief."},
                       {MessageRole::User, "Look up é."},
                       {.role = MessageRole::Assistant, .reasoning = "Hm.", .tool_calls = {{"1", "f", R"({"n": 1})"}}},
                       {.role = MessageRole::Tool, .content = "ok", .tool_call_id = "1"}},
          .tools = {{"f", "Looks",
                     R"({"properties": {"s": {"type": "string"}, "n": {"type": "integer"}, "a": {"type": "array"},)"
                     R"( "m": {"type": ["string", "boolean", "null"]}}})"}}};
}

// Each changes how a reply is read.
std::vector<ChatPrompt> prompts_of(const ChatCodec& codec) {
  std::vector<Conversation> conversations(5, conversation_with_tools());
  conversations[1].parallel_tool_calls = false;
  conversations[2].tools.clear();
  conversations[3].messages.push_back({.role = MessageRole::Assistant, .reasoning = "So"});
  conversations[4].thinking = false;
  std::vector<ChatPrompt> prompts;
  for (const Conversation& conversation : conversations) prompts.push_back(codec.encode(conversation));
  return prompts;
}

void check_calls(const Reply& reply) {
  for (const ToolCall& call : reply.tool_calls) {
    const std::optional<jinja::Value> arguments = jinja::parse_json(call.arguments, {});
    promise(arguments && arguments->is_dict(), "a call's arguments are a JSON object: " + call.arguments);
  }
}

}  // namespace

void render_template(std::string_view input) {
  static const jinja::Value variables = *jinja::parse_json(MappedFile("variables.json").text(), jinja::Origin::Input);
  const jinja::Text text = jinja::Template(input).render(variables.dict(), {.steps = 20'000, .memory = 1 << 20});
  size_t end = 0;
  for (const jinja::Text::Range& range : text.input_ranges()) {
    promise(end <= range.begin && range.begin < range.end && range.end <= text.size(), "input ranges are in order");
    end = range.end;
  }
  if (input.find("in messages") == std::string_view::npos) return;
  ChatCodec(tokenizer(), {std::string(input)}).encode(conversation_with_tools());
}

// The first byte picks the format, and the second the prompt.
void read_reply(std::string_view input) {
  static std::vector<std::vector<ChatPrompt>> prompts;
  while (prompts.size() < codecs().size()) prompts.push_back(prompts_of(codecs()[prompts.size()]));
  const size_t format = take_choice(input, prompts.size());
  const ChatPrompt& prompt = prompts[format][take_choice(input, prompts[format].size())];
  const auto reader = codecs()[format].make_reader(prompt, {"END", "é!"});
  Reply sum;
  const auto add = [&](const std::vector<ReplyEvent>& events) {
    for (const ReplyEvent& event : events) {
      promise(!event.text.empty() && event.text == repair_utf8(event.text), "an event has valid UTF-8");
      if (event.kind == ReplyEvent::Kind::Reasoning) sum.reasoning += event.text;
      if (event.kind == ReplyEvent::Kind::Text) sum.content += event.text;
      if (event.kind == ReplyEvent::Kind::ToolCall) sum.tool_calls.push_back({.name = event.text});
      if (event.kind == ReplyEvent::Kind::ToolArguments) sum.tool_calls.at(event.call).arguments += event.text;
    }
  };
  for (const Token token : tokenizer().encode(input)) add(reader->read(token));
  add(reader->finish());
  if (reader->reply().unfinished_call) {
    sum.unfinished_call = sum.tool_calls.back();
    sum.tool_calls.pop_back();
    promise(!jinja::parse_json(sum.unfinished_call->arguments, {}), "an unfinished call is no JSON");
  }
  sum.stop_string = reader->reply().stop_string;
  promise(sum == reader->reply(), "the events add up to the reply");
  check_calls(sum);
}

// Walks the schema's grammar. The first byte picks a format of calls to a tool with that schema, or else plain JSON.
void follow_schema(std::string_view input) {
  const size_t format = take_choice(input, 2 * codecs().size());
  const bool calls = format < codecs().size();
  const ChatCodec& codec = codecs()[calls ? format : 0];
  Conversation conversation = {.messages = {{MessageRole::User, "Hi"}}, .thinking = false};
  if (calls) {
    conversation.tools = {{"f", "", std::string(input)}};
    conversation.tool_choice = {ToolChoice::Mode::Named, "f"};
  } else {
    conversation.response_format = {ResponseFormat::Kind::JsonSchema, std::string(input)};
  }
  const ChatPrompt prompt = codec.encode(conversation);
  const auto guide = codec.make_guide(prompt);
  const auto reader = codec.make_reader(prompt);
  std::vector<uint32_t> mask((tokenizer().size() + 31) / 32);
  for (size_t step = 0; step < 48 && guide->fill_mask(mask); ++step) {
    std::vector<Token> allowed;
    for (Token token = 0; token < tokenizer().size(); ++token) {
      if ((mask[token / 32] >> token % 32 & 1) != 0) allowed.push_back(token);
    }
    promise(!allowed.empty(), "some token is allowed");
    const Token token = allowed[(input.size() + 37 * step) % allowed.size()];
    if (tokenizer().ends_generation(token)) break;
    guide->accept(token);
    reader->read(token);
  }
  reader->finish();
  check_calls(reader->reply());
}

}  // namespace sluice::fuzz
