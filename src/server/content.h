#pragma once

// The content of messages, which the three chat APIs spell nearly alike.

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <vector>

#include "server/field.h"
#include "text/chat/conversation.h"

namespace sluice::server {

// What becomes of an image, a sound or a file.
struct Attachments {
  bool can_see = false;  // the model is shown the images of users and tools
  bool noted = false;    // of what it is not shown, it reads that one was there; or else the request is refused
};

// The user who has just attached one is told. Elsewhere a refusal would come back with every later turn.
class AttachmentRule {
 public:
  AttachmentRule(std::span<const Field> messages, bool can_see);
  Attachments operator()(size_t index, MessageRole role) const;
  size_t last_user_message() const { return last_user_; }

 private:
  bool can_see_;
  size_t last_user_ = 0;
};

MessageRole read_role(const Field& role);

// Content is a string or a list of parts. Each text begins a line, unless it follows an image. The message has its
// role.
void add_content(ChatMessage& message, const Field& content, Attachments attachments);
void add_part(ChatMessage& message, const Field& part, Attachments attachments);
void add_text(ChatMessage& message, const std::string& text);
// Of content that may have no attachments.
std::string read_text(const Field& content);
void append_lines(std::string& text, const std::string& lines);

// A call's arguments as text, whether they came as that or as JSON.
std::string read_arguments(const Field& arguments);

// A record that a hosted tool left in the history, less its ids and whatever is encrypted.
nlohmann::ordered_json read_record(const Field& record);

// Claude Code starts its system prompt with a line for Anthropic's accounts, which differs in every request. Left in,
// it would keep all that follows from ever being found in the cache. Routers pass it on in other APIs.
void drop_billing_lines(std::vector<ChatMessage>& messages);

}  // namespace sluice::server
