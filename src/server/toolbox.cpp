#include "server/toolbox.h"

#include <algorithm>

#include <set>

#include "base/error.h"
#include "server/content.h"
#include "server/json.h"

namespace sluice::server {
namespace {

constexpr size_t kMaxNamespaceBytes = 1024;  // each of its tools has a copy

constexpr std::string_view kFreeFormParameters =
    R"({"type":"object","properties":{"input":{"type":"string","description":"The tool's input, as plain text"}},)"
    R"("required":["input"]})";

// Chat completions nest what Responses has flat: {"type": "function", "function": {"name": ...}}.
Field unwrapped(const Field& tool) { return tool[tool["type"].string_or("function")].otherwise(tool); }

Tool read_function(const Field& definition) {
  Tool tool{definition["name"].string(), definition["description"].string_or(""),
            definition["parameters"].otherwise(definition["input_schema"]).object_text(),
            definition["strict"].boolean().value_or(false)};
  for (const Field& example : definition["input_examples"].items()) {
    append_lines(tool.description, "Example of its arguments: " + example.json_text());
  }
  return tool;
}

Tool read_free_form(const Field& definition) {
  Tool tool{definition["name"].string(), definition["description"].string_or(""), std::string(kFreeFormParameters)};
  const Field format = definition["format"];
  if (const Field grammar = format["grammar"].otherwise(format)["definition"]) {
    tool.description += "\nThe input must follow this grammar:\n" + grammar.string();
  }
  return tool;
}

}  // namespace

void Toolbox::add_all(const Field& tools, const std::string& space) {
  for (const Field& tool : tools.items()) add(tool, space);
}

void Toolbox::add(const Field& tool, const std::string& space) {
  const std::string type = tool["type"].string_or("function");
  if (type == "namespace") return add_namespace(tool);
  if (type == "function" || type == "custom" || tool["input_schema"]) {
    const Field definition = unwrapped(tool);
    const bool free_form = type == "custom" && !tool["input_schema"];  // Anthropic's "custom" is a function
    return insert({definition["name"].string(), space, free_form ? ToolKind::FreeForm : ToolKind::Function},
                  free_form ? read_free_form(definition) : read_function(definition));
  }
  if (is_hosted_tool(type)) return leave_out(type);
  const DefinedTool* defined = find_defined_tool(type);
  if (defined == nullptr)
    tool.refuse(fmt::format("is of type {}, which is not supported; describe it as a function", type));
  add_defined(tool, *defined);
}

void Toolbox::add_namespace(const Field& space) {
  const std::string name = space["name"].string();
  if (name.size() > kMaxNamespaceBytes) space["name"].refuse("is too long");
  const size_t first = entries_.size();
  add_all(space["tools"], name);
  if (const std::string about = space["description"].string_or(""); !about.empty() && first < entries_.size()) {
    append_lines(entries_[first].shown.description, fmt::format("The first tool of {}: {}", name, about));
  }
}

void Toolbox::add_defined(const Field& tool, const DefinedTool& defined) {
  // The API's own service searches the deferred tools, which here are all shown from the start.
  if (defined.kind == ToolKind::ToolSearch && tool["execution"].string_or("client") != "client")
    return leave_out("tool_search");
  if (const std::string place = tool["environment"]["type"].string_or("local"); place != "local") {
    return leave_out(fmt::format("{} in {}", defined.type, place));
  }
  Tool shown{tool["name"].string_or(defined.name), tool["description"].string_or(defined.description),
             tool["parameters"] ? tool["parameters"].object_text() : std::string(defined.parameters)};
  for (const Field& skill : tool["environment"]["skills"].items())
    append_lines(shown.description, "Skill: " + skill.json_text());
  ToolName known{shown.name, {}, defined.kind};
  insert(std::move(known), std::move(shown));
}

void Toolbox::insert(ToolName known, Tool shown) {
  for (Entry& entry : entries_) {
    if (entry.known.name != known.name) continue;
    if (entry.known.space == known.space) {  // as when a search finds a tool again
      if (entry.shown.parameters != shown.parameters || !entry.shown.description.starts_with(shown.description)) {
        warnings_.add(fmt::format("the tool {} is defined twice, and the model sees the later one", known.name));
        shown.name = entry.shown.name;
        entry = {std::move(known), std::move(shown)};
      }
      return;
    }
    if (!entry.known.space.empty()) entry.shown.name = entry.known.space + "__" + known.name;
    if (!known.space.empty()) shown.name = known.space + "__" + known.name;
  }
  require(entries_.size() < kMaxTools, "a request may have {} tools at most", kMaxTools);
  entries_.push_back({std::move(known), std::move(shown)});
}

void Toolbox::leave_out(const std::string& type) {
  warnings_.add(fmt::format("the tool of type {} is left out: only the API's own service has it", type));
}

void Toolbox::remove(const Field& reference) {
  const std::string name = reference["name"].otherwise(reference["type"]).string();
  const std::string space = reference["namespace"].string_or("");
  const bool whole_space = reference["type"].string_or("") == "namespace";
  std::erase_if(entries_, [&](const Entry& each) {
    return whole_space ? each.known.space == name : each.known.name == name && each.known.space == space;
  });
}

void Toolbox::offer(const Field& tool_choice, Conversation& conversation) const {
  for (const Entry& entry : entries_) conversation.tools.push_back(entry.shown);
  Field mode = tool_choice;
  if (tool_choice.is_object()) {
    if (tool_choice["disable_parallel_tool_use"].boolean() == true) conversation.parallel_tool_calls = false;
    const std::string type = tool_choice["type"].string_or("function");
    if (type == "function" || type == "custom" || type == "tool" || find_defined_tool(type) != nullptr) {
      conversation.tool_choice = {ToolChoice::Mode::Named, chosen_name(tool_choice)};
      return;
    }
    mode = type == "allowed_tools" ? unwrapped(tool_choice)["mode"] : tool_choice["type"];
    if (type == "allowed_tools") {
      std::set<std::string> allowed;
      for (const Field& tool : unwrapped(tool_choice)["tools"].items()) {
        if (!is_hosted_tool(tool["type"].string_or("function"))) allowed.insert(chosen_name(tool));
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
  if (const DefinedTool* defined = find_defined_tool(choice["type"].string_or(""))) return std::string(defined->name);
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

}  // namespace sluice::server
