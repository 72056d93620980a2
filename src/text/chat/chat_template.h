#pragma once

#include <memory>
#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/chat/format_learner.h"
#include "text/chat/reply_format.h"
#include "text/chat/shield.h"
#include "text/chat/shown_schema.h"
#include "text/jinja/template.h"

namespace sluice {

// Where the text of a message with calls must go, for the template to show it in its place.
enum class TextBesideCalls { Content, Reasoning, OwnMessage };

// Some templates show tools and results but no calls, although their models have a format for them. sluice then writes
// the calls into the message's text.
enum class CallsInText { No, Lfm2, Granite3 };

// What a template can take. Found by rendering small conversations, so it holds for templates nobody has listed.
struct TemplateTraits {
  bool needs_parts = false;       // content must be a list of typed parts
  bool needs_tool_list = false;   // `tools` cannot be none
  bool needs_reasoning = false;   // in every assistant message, if only as ""
  bool needs_answer = false;      // it refuses an assistant message that is empty
  bool first_system = true;       // shows a system message that comes first
  bool later_system = true;       // shows a later one, in its place
  bool must_alternate = false;    // between user and assistant
  bool needs_user = false;        // it refuses a conversation without a user's message
  bool needs_user_first = false;  // it loses a call that opens the conversation
  bool leads_with_space = false;  // it writes "Assistant:" for a prompt, and "Assistant: TEXT" for a reply

  bool shows_calls = false;  // and their results, in a format that sluice has learned
  bool describes_tools = false;
  bool shows_references = true;      // in a tool's schema: what stands behind $ref and anyOf
  SchemaHabits schema_habits;        // if it does not
  bool shows_lone_results = true;    // that do not follow their calls
  bool several_calls = true;         // in one message
  bool needs_argument_text = false;  // JSON, and not the object
  bool needs_null_content = false;   // beside calls, and not ""
  bool needs_short_ids = false;      // Mistral's nine letters and digits
  bool needs_named_ids = false;      // Kimi's functions.NAME:NUMBER, which is all that it shows of the name
  CallsInText calls_in_text = CallsInText::No;
  TextBesideCalls text_beside_calls = TextBesideCalls::Content;

  // Where it does not write the placeholder for an image part, sluice writes that into the message's text.
  std::string image_placeholder;
  bool shows_user_images = false;
  bool shows_result_images = false;

  TagSet tags;                                      // that its source names, and so may look for in a reply
  const char* reasoning_key = "reasoning_content";  // of a message
  bool takes_reasoning_as_part = false;             // of its content, instead
  std::vector<ReasoningEffort> efforts;             // the values of reasoning_effort that it knows, ascending
};

// Every result gets a copy of its tool's name, so an absurd one must not multiply.
constexpr size_t kMaxToolName = 1024;

// A message as the template will see it.
struct Turn {
  MessageRole role = MessageRole::User;
  jinja::Text content;  // with a mark for each image
  std::string reasoning;
  std::string name;
  std::string call_id;
  std::vector<ToolCall> calls;
};

// A template, and the form that transformers gives its variables.
class ChatTemplate {
 public:
  // `constants` are the variables that every conversation has, such as bos_token.
  ChatTemplate(const Tokenizer& tokenizer, std::string source, jinja::Dict constants,
               std::string image_placeholder = {});

  const std::string& source() const { return source_; }
  const TemplateTraits& traits() const { return traits_; }
  const std::shared_ptr<const ReplyFormat>& own_format() const { return own_format_; }
  const std::shared_ptr<const ReplyFormat>& stand_in_format() const { return stand_in_format_; }
  // The tokens that the template writes as markup, although the vocabulary does not call them special. Ascending.
  const std::vector<Token>& markers() const { return markers_; }

  jinja::Text render(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                     const jinja::Dict& options = {}) const;

 private:
  jinja::Dict variables(const std::vector<Turn>& turns, const std::vector<Tool>& tools, bool add_generation_prompt,
                        const jinja::Dict& options) const;
  std::string probe(const std::vector<Turn>& turns, const std::vector<Tool>& tools = {},
                    const jinja::Dict& options = {}, bool add_generation_prompt = true) const;
  void probe_roles();
  void probe_calls(const Tokenizer& tokenizer);
  void probe_call_limits();
  void probe_reasoning_key();
  void probe_efforts();
  void probe_images();
  SampleTurns render_samples() const;
  void find_markers(const Tokenizer& tokenizer);

  std::string source_;
  jinja::Template template_;
  jinja::Dict constants_;
  TemplateTraits traits_;
  std::shared_ptr<const ReplyFormat> own_format_;
  std::shared_ptr<const ReplyFormat> stand_in_format_;
  std::vector<Token> markers_;
};

std::string_view effort_name(ReasoningEffort effort);

}  // namespace sluice
