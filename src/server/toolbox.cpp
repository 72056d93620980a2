#include "server/toolbox.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/log.h"
#include "checkpoint/printable.h"
#include "server/json.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxNamespaceBytes = 1024;  // each of its tools has a copy

constexpr std::string_view kFreeFormParameters =
    R"({"type":"object","properties":{"input":{"type":"string","description":"The tool's input, as plain text"}},)"
    R"("required":["input"]})";

// Chat completions nest what Responses has flat: {"type": "function", "function": {"name": ...}}.
Field unwrapped(const Field& tool) { return tool[tool["type"].string_or("function")].otherwise(tool); }

}  // namespace

void Toolbox::add(const Field& tools, const std::string& space) {
  for (const Field& tool : tools.items()) {
    const std::string type = tool["type"].string_or("function");
    if (type == "namespace") {
      if (tool["name"].string().size() > kMaxNamespaceBytes) tool["name"].refuse("is too long");
      add(tool["tools"], tool["name"].string());
    } else if (type == "function" || type == "custom") {
      add_one(unwrapped(tool), {unwrapped(tool)["name"].string(), space, type == "custom"});
    } else {
      leave_out_hosted_tool(type);
    }
  }
}

void Toolbox::add_one(const Field& definition, ToolName known) {
  require(entries_.size() < kMaxTools, "a request may have {} tools at most", kMaxTools);
  Tool shown{known.name, definition["description"].string_or(""),
             known.free_form ? std::string(kFreeFormParameters) : definition["parameters"].object_text()};
  if (known.free_form) {
    const Field format = definition["format"];
    if (const Field grammar = format["grammar"].otherwise(format)["definition"]) {
      shown.description += "\nThe input must follow this grammar:\n" + grammar.string();
    }
  }

  for (Entry& entry : entries_) {
    if (entry.known.name != known.name) continue;
    if (entry.known.space == known.space) return;  // sent twice
    if (!entry.known.space.empty()) entry.shown.name = entry.known.space + "__" + known.name;
    if (!known.space.empty()) shown.name = known.space + "__" + known.name;
  }
  entries_.push_back({std::move(known), std::move(shown)});
}

void Toolbox::offer(const Field& tool_choice, Conversation& conversation) const {
  for (const Entry& entry : entries_) conversation.tools.push_back(entry.shown);
  Field mode = tool_choice;
  if (tool_choice.is_object()) {
    const std::string type = tool_choice["type"].string_or("function");
    if (type == "function" || type == "custom") {
      conversation.tool_choice = {ToolChoice::Mode::Named, chosen_name(tool_choice)};
      return;
    }
    mode = type == "allowed_tools" ? unwrapped(tool_choice)["mode"] : tool_choice["type"];
    if (type == "allowed_tools") {
      std::set<std::string> allowed;
      for (const Field& tool : unwrapped(tool_choice)["tools"].items()) {
        if (unwrapped(tool)["name"]) allowed.insert(chosen_name(tool));
      }
      std::erase_if(conversation.tools, [&](const Tool& tool) { return !allowed.contains(tool.name); });
    }
  }

  const std::string name = mode.string_or("auto");
  if (name == "none") {
    conversation.tool_choice.mode = ToolChoice::Mode::None;
  } else if (name == "required" || name == "any") {
    conversation.tool_choice.mode = ToolChoice::Mode::Required;
  } else if (name != "auto") {
    mode.refuse("must be auto, none, required, or name a function");
  }
}

std::string Toolbox::chosen_name(const Field& choice) const {
  return shown_name(unwrapped(choice)["name"].string(), choice["namespace"].string_or(""));
}

std::string Toolbox::shown_name(const std::string& name, const std::string& space) const {
  const auto entry = std::ranges::find_if(
      entries_, [&](const Entry& each) { return each.known.name == name && each.known.space == space; });
  return entry == entries_.end() ? name : entry->shown.name;
}

ToolName Toolbox::find(const std::string& shown) const {
  const auto entry = std::ranges::find_if(entries_, [&](const Entry& each) { return each.shown.name == shown; });
  return entry == entries_.end() ? ToolName{shown} : entry->known;
}

std::string free_form_arguments(const std::string& input) { return to_text({{"input", input}}); }

std::string free_form_input(const std::string& arguments) {
  try {
    const std::vector<Field> members = Field::parse(arguments).members();
    // Models often name the one parameter after what it holds.
    if (members.size() == 1 && members[0].is_string()) return members[0].string();
    return Field::parse(arguments)["input"].string();
  } catch (const Error&) {
    return arguments;  // the tool will say what is wrong with it
  }
}

void leave_out_hosted_tool(const std::string& type) {
  constexpr size_t kMaxWarnings = 64;
  static std::mutex mutex;
  static std::set<std::string> warned;
  const std::lock_guard lock(mutex);
  if (warned.size() < kMaxWarnings && warned.insert(printable(type)).second) {
    log::warn("tools of type {} are left out of prompts: only the API's own service has them", printable(type));
  }
}

}  // namespace sluice::server
