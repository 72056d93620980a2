#include "server/response_input.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "base/error.h"
#include "server/chat_fields.h"
#include "server/content.h"
#include "server/json.h"

namespace sluice::server {
namespace {

constexpr std::string_view kStateless =
    "is not supported: this server stores nothing; send the whole history in `input`";

// A call whose tool has no name but its type, and whose result is an item of its own.
struct TypedCall {
  std::string_view type;
  std::string_view tool;
  std::string_view arguments;  // the member that has them; empty: the whole item
};

constexpr auto kTypedCalls = std::to_array<TypedCall>({
    {"shell_call", "shell", "action"},
    {"local_shell_call", "local_shell", "action"},
    {"apply_patch_call", "apply_patch", "operation"},
    {"tool_search_call", "tool_search", "arguments"},
    {"clock_call", "clock", ""},
    {"multi_agent_call", "multi_agent", ""},
    {"program", "program", ""},
});

// A hosted tool's call that holds its own result.
struct HostedCall {
  std::string_view type;
  std::string_view tool;
  std::string_view result;  // the member that has it
};

constexpr auto kHostedCalls = std::to_array<HostedCall>({
    {"web_search_call", "web_search", "results"},
    {"file_search_call", "file_search", "results"},
    {"code_interpreter_call", "code_interpreter", "outputs"},
    {"mcp_call", "mcp", "output"},
    {"mcp_list_tools", "mcp_list_tools", "tools"},
});

constexpr auto kResults =
    std::to_array<std::string_view>({"function_call_output", "custom_tool_call_output", "shell_call_output",
                                     "local_shell_call_output", "apply_patch_call_output", "tool_search_output",
                                     "clock_call_output", "multi_agent_call_output", "program_output"});

std::string type_of(const Field& item) {
  return item["type"].string_or(item["id"] && !item["role"] ? "item_reference" : "message");
}

std::string call_id(const Field& item) { return item["call_id"].otherwise(item["id"]).string_or(""); }

std::string read_shell_output(const Field& commands) {
  std::string text;
  for (const Field& command : commands.items()) {
    const Field outcome = command["outcome"];
    append_lines(text, command["stdout"].string_or(""));
    if (const std::string errors = command["stderr"].string_or(""); !errors.empty())
      append_lines(text, "stderr: " + errors);
    if (outcome["type"].string_or("") == "timeout") append_lines(text, "It timed out.");
    if (const std::optional<int> code = outcome["exit_code"].integer())
      append_lines(text, fmt::format("Exit code: {}", *code));
  }
  return text;
}

std::string read_found_tools(const Field& tools) {
  std::string names;
  for (const Field& tool : tools.items()) {
    append_lines(names,
                 tool["tools"] ? read_found_tools(tool["tools"]) : tool["name"].otherwise(tool["type"]).string());
  }
  return names;
}

class HistoryReader {
 public:
  HistoryReader(Conversation& conversation, Toolbox& toolbox, bool can_see)
      : conversation_(conversation), toolbox_(toolbox), can_see_(can_see) {}

  void read(const std::vector<Field>& items) {
    // First, because a tool's name in the prompt depends on all the others.
    for (const Field& item : items) change_tools(item);
    const AttachmentRule attachments(items, can_see_);
    for (size_t index = 0; index < items.size(); ++index) {
      const Field& item = items[index];
      const std::string type = type_of(item);
      if (type == "message") {
        const MessageRole role = read_role(item["role"]);
        add_content(turn_of(role), item["content"], attachments(index, role));
      } else if (type.starts_with("input_")) {  // a part without its message
        add_part(turn_of(MessageRole::User), item, attachments(index, MessageRole::User));
      } else if (!read_call(item, type) && !read_result(item, type)) {
        read_other(item, type);
      }
    }
  }

  // The last that an item has set.
  const std::optional<ResponseFormat>& format() const { return format_; }

 private:
  void change_tools(const Field& item) {
    const std::string type = type_of(item);
    const Field tools = item["tools"];
    if (type == "additional_tools" || type == "tool_search_output") toolbox_.add_all(tools);
    if (type != "configuration_update") return;
    if (tools["replace"]) toolbox_.clear();
    for (const Field& reference : tools["remove"].items()) toolbox_.remove(reference);
    toolbox_.add_all(tools["replace"].otherwise(tools["add"]));
  }

  // Reasoning, text and calls are items of their own here, and one message in a template.
  ChatMessage& assistant_turn() {
    std::vector<ChatMessage>& messages = conversation_.messages;
    if (messages.empty() || messages.back().role != MessageRole::Assistant) {
      messages.push_back({.role = MessageRole::Assistant});
    }
    return messages.back();
  }

  ChatMessage& turn_of(MessageRole role) {
    if (role == MessageRole::Assistant) return assistant_turn();
    return conversation_.messages.emplace_back(ChatMessage{.role = role});
  }

  // What another agent or a tool has sent is never refused for its kind.
  Attachments of_others() const { return {.can_see = can_see_, .noted = true}; }

  void add_call(const Field& item, std::string_view tool, std::string arguments) {
    assistant_turn().tool_calls.push_back({call_id(item), std::string(tool), std::move(arguments)});
  }

  void add_result(const Field& item, const std::string& text, std::vector<ChatImage> images = {}) {
    const std::string status = item["status"].string_or("");
    conversation_.messages.push_back({.role = MessageRole::Tool,
                                      .content = text.empty() && images.empty() ? status : text,
                                      .tool_call_id = call_id(item),
                                      .is_error = status == "failed",
                                      .images = std::move(images)});
  }

  bool read_call(const Field& item, const std::string& type) {
    if (type == "function_call" || type == "custom_tool_call") {
      add_call(item, toolbox_.shown_name(item["name"].string(), item["namespace"].string_or("")),
               type == "function_call" ? read_arguments(item["arguments"])
                                       : free_form_arguments(item["input"].string_or("")));
      return true;
    }
    if (const auto* call = std::ranges::find(kTypedCalls, type, &TypedCall::type); call != kTypedCalls.end()) {
      add_call(item, call->tool,
               call->arguments.empty() ? to_text(read_record(item)) : read_arguments(item[call->arguments]));
      return true;
    }
    const auto* hosted = std::ranges::find(kHostedCalls, type, &HostedCall::type);
    if (hosted == kHostedCalls.end()) return false;
    Json arguments = read_record(item);
    if (arguments.empty()) return true;  // an id alone
    arguments.erase(std::string(hosted->result));
    add_call(item, hosted->tool, to_text(arguments));
    const Field result = item[hosted->result];
    add_result(item, !result ? "" : result.is_string() ? result.string() : to_text(read_record(result)));
    return true;
  }

  bool read_result(const Field& item, const std::string& type) {
    if (std::ranges::count(kResults, type) == 0) return false;
    const Field output = item["output"].otherwise(item["result"]);
    if (type == "tool_search_output") {
      const std::string names = read_found_tools(item["tools"]);
      add_result(item, names.empty() ? "No tool was found." : "These tools can now be called:\n" + names);
    } else if (type == "shell_call_output" && output.is_array()) {
      add_result(item, read_shell_output(output));
    } else {
      ChatMessage result{.role = MessageRole::Tool};
      add_content(result, output, of_others());
      add_result(item, result.content, std::move(result.images));
    }
    return true;
  }

  void read_other(const Field& item, const std::string& type) {
    if (type == "reasoning") {
      std::string text = read_text(item["content"]);
      if (text.empty()) text = read_text(item["summary"]);
      if (!text.empty()) append_lines(assistant_turn().reasoning, text);
    } else if (type == "agent_message") {
      ChatMessage& message = turn_of(MessageRole::User);
      message.content = fmt::format("Message from {} to {}:", item["author"].string_or("an agent"),
                                    item["recipient"].string_or("you"));
      add_content(message, item["content"], of_others());
    } else if (type == "current_time_reminder") {
      turn_of(MessageRole::Developer).content = "The time is now " + item["current_time"].string();
    } else if (type == "reasoning_deadline") {
      turn_of(MessageRole::Developer).content = "Finish your reasoning by " + item["deadline"].string();
    } else if (type == "configuration_update") {
      read_effort(item["reasoning"]["effort"], conversation_);
      if (const Field format = item["text"]["format"]) format_ = read_format(format);
    } else if (type == "item_reference") {
      item.refuse(fmt::format("refers to an earlier item, which {}", kStateless));
    } else if (type != "additional_tools") {
      item.refuse(fmt::format("is of type {}, which is not supported: it cannot be shown to the model", type));
    }
  }

  Conversation& conversation_;
  Toolbox& toolbox_;
  bool can_see_;
  std::optional<ResponseFormat> format_;
};

}  // namespace

Conversation read_response_request(const Field& body, Toolbox& toolbox, bool can_see) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (body[name]) body[name].refuse(kStateless);
  }
  if (body["background"].boolean() == true) body["background"].refuse("is not supported: this server stores nothing");

  Conversation conversation;
  if (std::string instructions = read_text(body["instructions"]); !instructions.empty()) {
    conversation.messages.push_back({.role = MessageRole::System, .content = std::move(instructions)});
  }
  toolbox.add_all(body["tools"]);
  HistoryReader history(conversation, toolbox, can_see);
  const Field input = body["input"];
  if (input.is_array()) {
    history.read(input.items());
  } else {
    conversation.messages.push_back({.content = input.string()});
  }
  if (conversation.messages.empty()) input.refuse("must have at least one message");

  read_chat_settings(body, conversation);
  conversation.response_format = history.format().value_or(conversation.response_format);
  toolbox.offer(body["tool_choice"], conversation);
  return conversation;
}

}  // namespace sluice::server
