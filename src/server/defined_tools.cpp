#include "server/defined_tools.h"

#include <algorithm>
#include <array>

namespace sluice::server {
namespace {

constexpr auto kDefinedTools = std::to_array<DefinedTool>({
    {"shell", "shell", ToolKind::Shell, "Runs shell commands in order, and gives each one's output and exit code.",
     R"({"type": "object", "properties": {
           "commands": {"type": "array", "items": {"type": "string"}},
           "timeout_ms": {"type": "integer"},
           "max_output_length": {"type": "integer", "description": "In characters"}},
         "required": ["commands"], "additionalProperties": false})"},
    {"local_shell", "local_shell", ToolKind::LocalShell, "Runs a program, and gives its output.",
     R"({"type": "object", "properties": {
           "command": {"type": "array", "items": {"type": "string"}, "description": "The program and its arguments"},
           "working_directory": {"type": "string"},
           "timeout_ms": {"type": "integer"}},
         "required": ["command"], "additionalProperties": false})"},
    {"apply_patch", "apply_patch", ToolKind::ApplyPatch,
     "Creates, updates or deletes one file. To create it, `diff` has every line of the file after a +. To update it, "
     "`diff` has hunks: a line of @@, then lines that begin with a space (kept), - (removed) or + (added). "
     "A hunk has no line numbers, so give three kept lines on each side of a change.",
     R"({"type": "object", "properties": {
           "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
           "path": {"type": "string"},
           "diff": {"type": "string"}},
         "required": ["type", "path"], "additionalProperties": false})"},
    {"tool_search", "tool_search", ToolKind::ToolSearch, "Finds further tools, which can then be called.",
     R"({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]})"},
    {"bash_", "bash", ToolKind::Function,
     "Runs a command in a bash shell, whose state lasts from call to call, and gives its output.",
     R"({"type": "object", "properties": {
           "command": {"type": "string"},
           "restart": {"type": "boolean", "description": "Starts a new shell, and runs no command"}}})"},
    {"text_editor_", "str_replace_based_edit_tool", ToolKind::Function,
     "Views or edits a file. `view` shows a file's lines, or lists a folder. `create` writes `file_text`. "
     "`str_replace` replaces `old_str`, which must occur exactly once, by `new_str`. "
     "`insert` adds `insert_text` after line `insert_line`.",
     R"({"type": "object", "properties": {
           "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert"]},
           "path": {"type": "string"},
           "view_range": {"type": "array", "items": {"type": "integer"}, "description": "First and last line"},
           "file_text": {"type": "string"},
           "old_str": {"type": "string"},
           "new_str": {"type": "string"},
           "insert_line": {"type": "integer"},
           "insert_text": {"type": "string"}},
         "required": ["command", "path"]})"},
    {"memory_", "memory", ToolKind::Function,
     "Keeps notes from one conversation to the next, as files under /memories. `view` shows a file, or lists a "
     "folder. `create` writes `file_text`. `str_replace` replaces `old_str` by `new_str`. `insert` adds `insert_text` "
     "after line `insert_line`. `delete` removes `path`, and `rename` moves `old_path` to `new_path`.",
     R"({"type": "object", "properties": {
           "command": {"type": "string", "enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
           "path": {"type": "string"},
           "view_range": {"type": "array", "items": {"type": "integer"}, "description": "First and last line"},
           "file_text": {"type": "string"},
           "old_str": {"type": "string"},
           "new_str": {"type": "string"},
           "insert_line": {"type": "integer"},
           "insert_text": {"type": "string"},
           "old_path": {"type": "string"},
           "new_path": {"type": "string"}},
         "required": ["command"]})"},
});

// The start of each type.
constexpr auto kHostedTools = std::to_array<std::string_view>(
    {"web_search", "web_fetch", "file_search", "code_interpreter", "code_execution", "image_generation", "mcp", "clock",
     "programmatic_tool_calling", "tool_search_tool_", "advisor_", "wait_"});

}  // namespace

const DefinedTool* find_defined_tool(std::string_view type) {
  const auto* tool = std::ranges::find_if(kDefinedTools, [&](const DefinedTool& each) {
    return each.type.ends_with('_') ? type.starts_with(each.type) : type == each.type;
  });
  return tool == kDefinedTools.end() ? nullptr : tool;
}

bool is_hosted_tool(std::string_view type) {
  return std::ranges::any_of(kHostedTools, [&](std::string_view start) { return type.starts_with(start); });
}

}  // namespace sluice::server
