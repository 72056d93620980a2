#include "server/content.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/error.h"
#include "server/data_url.h"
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

void add_headings(ChatMessage& message, const Field& part, std::initializer_list<const char*> headings) {
  for (const char* heading : headings) add_text(message, part[heading].string_or(""));
}

// OpenAI has it in `image_url`, Anthropic in `source`, and MCP in `data`.
Field image_source(const Field& part) {
  const Field holder = part["image_url"].otherwise(part["source"]).otherwise(part);
  const Field source = holder.is_object() ? holder["url"].otherwise(holder["data"]) : holder;
  if (!source) part.refuse("is an image without its bytes; the server stores no files, so send them as base64");
  return source;
}

void add_image(ChatMessage& message, const Field& part) {
  const std::string text = image_source(part).string();
  ImageFile file{.name = fmt::format("the image `{}`", part.path())};
  try {
    file.bytes = read_data_url(text);
  } catch (const Error& error) {
    part.refuse(error.what());
  }
  message.images.push_back({message.content.size(), std::make_shared<const ImageFile>(std::move(file))});
}

void add_attachment(ChatMessage& message, const Field& part, std::string_view type, Attachments attachments) {
  const std::string_view name = attachment_name(type);
  const bool is_image = name == "an image";
  const bool may_show = message.role == MessageRole::User || message.role == MessageRole::Tool;
  if (is_image && attachments.can_see && may_show) return add_image(message, part);
  if (attachments.noted && !name.empty()) {
    const char* reason = attachments.can_see ? "it cannot be shown to you" : "you can only read text";
    return add_text(message, fmt::format("[There was {} here. It is left out, because {}.]", name, reason));
  }
  if (is_image && !may_show) part.refuse("is an image, which only a user's message or a tool's result can have");
  if (is_image) {
    part.refuse("is an image, and images are not supported: this model has no image encoder (--mmproj gives one)");
  }
  part.refuse(fmt::format("is of type {}, which is not supported: this server reads text {}", type,
                          attachments.can_see ? "and images only" : "only"));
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

// For when `size` bytes of the content go, from `begin` on.
void move_images_up(ChatMessage& message, size_t begin, size_t size) {
  for (ChatImage& image : message.images) {
    if (image.offset > begin) image.offset -= std::min(size, image.offset - begin);
  }
}

}  // namespace

AttachmentRule::AttachmentRule(std::span<const Field> messages, bool can_see) : can_see_(can_see) {
  for (size_t index = 0; index < messages.size(); ++index) {
    const Field& message = messages[index];
    if (message["role"].string_or("") == "user" || message["type"].string_or("").starts_with("input_"))
      last_user_ = index;
  }
}

Attachments AttachmentRule::operator()(size_t index, MessageRole role) const {
  const bool is_past = role == MessageRole::User ? index < last_user_ : role == MessageRole::Assistant;
  return {.can_see = can_see_, .noted = is_past || role == MessageRole::Tool};
}

MessageRole read_role(const Field& role) {
  const std::string name = role.string();
  if (const std::optional<MessageRole> known = role_named(name == "function" ? "tool" : name)) return *known;
  role.refuse("must be system, developer, user, assistant or tool");
}

void add_content(ChatMessage& message, const Field& content, Attachments attachments) {
  if (content.is_string()) return add_text(message, content.string());
  if (!content && message.role == MessageRole::User) content.refuse("is required");
  if (content && !content.is_array()) content.refuse("must be a string or a list of parts");
  for (const Field& part : content.items()) add_part(message, part, attachments);
}

void add_part(ChatMessage& message, const Field& part, Attachments attachments) {
  if (part.is_string()) return add_text(message, part.string());
  const std::string type = part["type"].string_or("text");
  if (type.ends_with("text")) return add_text(message, part["text"].string());
  if (type == "refusal") return add_text(message, part["refusal"].string());
  if (type == "tool_reference") return add_text(message, part["tool_name"].otherwise(part["name"]).string());
  if (type == "browser_state") return add_text(message, to_text(read_record(part)));
  if (type == "search_result") {
    add_headings(message, part, {"title", "source"});
    return add_content(message, part["content"], attachments);
  }
  if (type == "document") {
    const Field source = part["source"];
    if (const std::string kind = source["type"].string(); kind == "text" || kind == "content") {
      add_headings(message, part, {"title", "context"});
      if (kind == "text") return add_text(message, source["data"].string());
      return add_content(message, source["content"], attachments);
    }
  }
  add_attachment(message, part, type, attachments);
}

void add_text(ChatMessage& message, const std::string& text) {
  if (!message.images.empty() && message.images.back().offset == message.content.size()) {
    message.content += text;
  } else {
    append_lines(message.content, text);
  }
}

std::string read_text(const Field& content) {
  ChatMessage message{.role = MessageRole::System};
  add_content(message, content, {});
  return std::move(message.content);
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
      if (drops) move_images_up(message, kept.size(), size);
      if (!drops) kept += rest.substr(0, size);
      rest.remove_prefix(size);
    }
    message.content = std::move(kept);
  }
}

}  // namespace sluice::server
