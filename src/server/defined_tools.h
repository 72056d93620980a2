#pragma once

// Tools that an API defines and its client runs. A request gives only their type, since the API's own models were
// trained on them. Any other model needs a description and a schema.

#include <string_view>

namespace sluice::server {

// What a call becomes in a response.
enum class ToolKind { Function, FreeForm, Shell, LocalShell, ApplyPatch, ToolSearch };

struct DefinedTool {
  std::string_view type;  // Anthropic's go on with a date
  std::string_view name;  // unless the request gives one
  ToolKind kind;
  std::string_view description;
  std::string_view parameters;
};

// Null if there is none of that type.
const DefinedTool* find_defined_tool(std::string_view type);

// Whether the API's own service would run it, as it does a web search.
bool is_hosted_tool(std::string_view type);

}  // namespace sluice::server
