#pragma once

// Messages and tools in the form that transformers gives them to a template.

#include <vector>

#include "text/chat/chat_template.h"
#include "text/jinja/value.h"

namespace sluice {

jinja::Items message_values(const std::vector<Turn>& turns, const TemplateTraits& traits);
jinja::Value tool_value(const Tool& tool, jinja::Value parameters);
jinja::Value arguments_value(const ToolCall& call);

// {"name": NAME, "arguments": ARGUMENTS}
jinja::Text call_json(const ToolCall& call);

}  // namespace sluice
