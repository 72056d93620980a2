#pragma once

#include "text/jinja/value.h"

namespace sluice {

// Of a template that walks a tool's schema itself.
struct SchemaHabits {
  bool shows_one_of = false;         // below the root
  bool hides_keyword_names = false;  // it takes a parameter such as `description` for the keyword
};

// Such a template knows only `properties`, `items`, `enum` and a single `type`. This writes out what stands behind
// $ref, allOf, anyOf and oneOf. It is for the prompt alone: a union becomes one schema that shows every branch's
// fields. A schema of which nothing would be hidden stays as it is.
jinja::Value flatten_schema(const jinja::Value& schema, SchemaHabits habits);

}  // namespace sluice
