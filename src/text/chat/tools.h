#pragma once

// What follows from a request's tools and schemas.

#include <string>
#include <string_view>

#include "text/chat/conversation.h"
#include "text/chat/reply_rules.h"
#include "text/jinja/value.h"

namespace sluice {

// Fails, naming `what`, unless `json` is an object.
jinja::Value parse_object(std::string_view json, jinja::Origin origin, std::string_view what);

// JSON schema's name for the type, with "number" for integers too.
std::string_view schema_type(const jinja::Value& value);

// Undefined unless `object` is one and has the key.
jinja::Value member(const jinja::Value& object, std::string_view key);
// A list's items, or else the value alone, if it is defined.
jinja::Items items_of(const jinja::Value& value);

jinja::Value parameters_schema(const Tool& tool);
// The same as text. Arguments are an object even where the schema forgets to say so.
std::string arguments_schema(const Tool& tool);
ParameterTypes parameter_types(const Tool& tool);

}  // namespace sluice
