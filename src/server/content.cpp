#include "server/content.h"

#include <algorithm>

#include "base/error.h"
#include "server/json.h"

namespace sluice::server {
namespace {

constexpr std::string_view kBillingLine = "x-anthropic-billing-header:";

// Such as "an image", or nothing for a part that is no attachment.
std::string_view attachment_name(std::string_view type) {
  const auto has = [&](std::string_view word) { return type.find(word) != std::string_view::npos; };
  if (has("image") || has("screenshot")) return "an image";
  if (has("audio")) return "a sound";
  if (has("video")) return "a video";
  return has("file") || type == "document" || type == "container_upload" ? "a file" : "";
}

std::string under_headings(const Field& part, std::initializer_list<const char*> headings, const std::string& body) {
  std::string text;
  for (const char* heading : headings) append_lines(text, part[heading].string_or(""));
  append_lines(text, body);
  return text;
}

Json without_secrets(const Field& field) {
  if (field.is_array()) return array_of(field.items(), without_secrets);
  if (!field.is_object()) return field.json();
  Json object = Json::object();
  for (const Field& member : field.members()) {
    if (!member.key().starts_with("encrypted_")) append_member(object, member.key(), without_secrets(member));
  }
  return object;
}

// Of the line that `text` begins with: its NAME=VALUE; pairs. Some routers put no line break after them.
size_t billing_line_size(std::string_view text) {
  size_t end = kBillingLine.size();
  while (end < text.size()) {
    const size_t name = std::min(text.find_first_not_of(' ', end), text.size());
    const size_t stop = std::min(text.find_first_of("; \n", name), text.size());
    if (text.substr(name, stop - name).find('=') == std::string_view::npos) break;
    end = stop + (text.substr(stop).starts_with(';') ? 1 : 0);
  }
  return std::min(text.find_first_not_of(" \r\n", end), text.size());
}

}  // namespace

AttachmentRule::AttachmentRule(std::span<const Field> messages) {
  for (size_t index = 0; index < messages.size(); ++index) {
    const Field& message = messages[index];
    if (message["role"].string_or("") == "user" || message["type"].string_or("").starts_with("input_"))
      last_user_ = index;
  }
}

Attachments AttachmentRule::operator()(size_t index, MessageRole role) const {
  const bool is_past = role == MessageRole::User ? index < last_user_ : role == MessageRole::Assistant;
  return is_past || role == MessageRole::Tool ? Attachments::Noted : Attachments::Refused;
}

MessageRole read_role(const Field& role) {
  const std::string name = role.string();
  if (name == "system") return MessageRole::System;
  if (name == "developer") return MessageRole::Developer;
  if (name == "user") return MessageRole::User;
  if (name == "assistant") return MessageRole::Assistant;
  if (name == "tool" || name == "function") return MessageRole::Tool;
  role.refuse("must be system, developer, user, assistant or tool");
}

std::string read_text(const Field& content, Attachments attachments) {
  if (content.is_string()) return content.string();
  if (content && !content.is_array()) content.refuse("must be a string or a list of parts");
  std::string text;
  for (const Field& part : content.items()) append_lines(text, read_part(part, attachments));
  return text;
}

std::string read_part(const Field& part, Attachments attachments) {
  if (part.is_string()) return part.string();
  const std::string type = part["type"].string_or("text");
  if (type.ends_with("text")) return part["text"].string();
  if (type == "refusal") return part["refusal"].string();
  if (type == "tool_reference") return part["tool_name"].otherwise(part["name"]).string();
  if (type == "browser_state") return to_text(read_record(part));
  if (type == "search_result")
    return under_headings(part, {"title", "source"}, read_text(part["content"], attachments));
  if (type == "document") {
    const Field source = part["source"];
    if (const std::string kind = source["type"].string(); kind == "text" || kind == "content") {
      const std::string body = kind == "text" ? source["data"].string() : read_text(source["content"], attachments);
      return under_headings(part, {"title", "context"}, body);
    }
  }

  const std::string_view name = attachment_name(type);
  if (attachments == Attachments::Noted && !name.empty()) {
    return fmt::format("[There was {} here. It is left out, because you can only read text.]", name);
  }
  if (name == "an image") part.refuse("is an image, and images are not supported: this server reads text only");
  part.refuse(fmt::format("is of type {}, which is not supported: this server reads text only", type));
}

void append_lines(std::string& text, const std::string& lines) {
  if (!text.empty() && !lines.empty()) text += '\n';
  text += lines;
}

std::string read_arguments(const Field& arguments) {
  if (!arguments) return "{}";
  return arguments.is_string() ? arguments.string() : arguments.json_text();
}

Json read_record(const Field& record) {
  Json json = without_secrets(record);
  if (json.is_object()) {
    for (const char* name : {"type", "id", "call_id", "status", "fingerprint", "cache_control"}) json.erase(name);
  }
  return json;
}

void drop_billing_lines(std::vector<ChatMessage>& messages) {
  for (ChatMessage& message : messages) {
    const bool instructs = message.role == MessageRole::System || message.role == MessageRole::Developer;
    if (!instructs && !(&message == &messages.front() && message.content.starts_with(kBillingLine))) continue;
    std::string kept;
    for (std::string_view rest = message.content; !rest.empty();) {
      const bool drops = rest.starts_with(kBillingLine);
      const size_t size = drops ? billing_line_size(rest) : std::min(rest.find('\n'), rest.size() - 1) + 1;
      if (!drops) kept += rest.substr(0, size);
      rest.remove_prefix(size);
    }
    message.content = std::move(kept);
  }
}

}  // namespace sluice::server
