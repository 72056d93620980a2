#pragma once

// The chat codec: messages to tokens, and tokens to text, reasoning and tool calls.
//
//   const ChatCodec codec(tokenizer, find_chat_templates(checkpoint), defaults);
//   const ChatPrompt prompt = codec.encode(conversation);
//   submit(prompt.tokens, codec.make_guide(prompt));
//   auto reader = codec.make_reader(prompt, stop_strings);

#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "text/chat/conversation.h"
#include "text/chat/reply.h"
#include "text/chat/token_guide.h"

namespace sluice {

class Checkpoint;
class Tokenizer;
struct ReplyRules;

// Jinja sources.
struct ChatTemplates {
  std::string chat;               // empty: ChatML is used, with a warning
  std::string tool_use;           // if not empty, used for conversations with tools
  std::string image_placeholder;  // what the model's own template writes for an image; empty if it cannot see
};

// From a GGUF's keys, or a folder's chat_template.jinja or tokenizer_config.json.
ChatTemplates find_chat_templates(const Checkpoint& checkpoint);

// --chat-template-file
ChatTemplates read_chat_template_file(const std::filesystem::path& path);

// --chat-template: chatml, or a Jinja source. Fails on any other name.
ChatTemplates read_chat_template(const std::string& text);

enum class ReasoningPlace { Apart, Content, Both };

// What a conversation gets where it does not say.
struct ChatDefaults {
  std::string template_kwargs;           // --chat-template-kwargs: a JSON object, or empty
  int reasoning_budget = -1;             // --reasoning-budget: negative is no limit, and 0 turns reasoning off
  std::string reasoning_budget_message;  // the last words of reasoning that the budget ends
  std::optional<bool> thinking;          // --reasoning
  std::optional<ReasoningEffort> reasoning_effort;
  std::optional<bool> preserve_reasoning;  // of earlier turns, where the template has a switch for it
  ReasoningPlace reasoning_place = ReasoningPlace::Apart;
};

struct ChatPrompt {
  std::string text;  // with a placeholder for each image
  std::vector<Token> tokens;
  std::shared_ptr<const ReplyRules> rules;  // for make_reader and make_guide
  std::vector<int> boundaries;              // positions in `tokens` where a message begins
  std::vector<std::string> notices;         // for the response: where the request is not met as it was written
  std::vector<size_t> images;               // in the prompt's order, by their numbers in the conversation
};

// One for each model. Any number of threads may use it at once. The tokenizer must outlive it, and it must outlive
// its readers and guides.
class ChatCodec {
 public:
  // Fails, naming the line, if a template does not parse.
  ChatCodec(const Tokenizer& tokenizer, ChatTemplates templates, const ChatDefaults& defaults = {});
  ~ChatCodec();

  // Every Error from this is the request's fault: bad JSON, an unknown tool named, a template that raises.
  // `image_spellings` has the text that the model's processor makes of each of the conversation's images.
  ChatPrompt encode(const Conversation& conversation, std::span<const std::string_view> image_spellings = {}) const;

  // Each sequence drawn from a prompt needs a reader and a guide of its own. Stop strings apply to content only,
  // and not to an answer that is held to a format.
  std::unique_ptr<ReplyReader> make_reader(const ChatPrompt& prompt,
                                           const std::vector<std::string>& stop_strings = {}) const;

  // Null if the reply is unconstrained. Check the prompt's length first: this reads a last assistant message, and fails
  // if that does not begin as the response's format requires.
  std::unique_ptr<TokenGuide> make_guide(const ChatPrompt& prompt) const;

  // For a completion without a template. Adds to `notices` as encode does.
  std::unique_ptr<TokenGuide> make_guide(const ResponseFormat& format, std::vector<std::string>& notices) const;

  // The source in use for conversations without tools.
  const std::string& template_source() const;

 private:
  struct Parts;
  std::unique_ptr<const Parts> parts_;
};

}  // namespace sluice
