#pragma once

#include "text/jinja/value.h"

namespace sluice {

// Some templates walk a tool's schema themselves, and know only `type`, `properties` and `items`. This writes out what
// stands behind $ref, allOf and anyOf, and behind oneOf unless `keeps_one_of`. It is for the prompt alone: a union
// becomes one schema that shows every branch's fields. A schema without these keywords stays as it is.
jinja::Value flatten_schema(const jinja::Value& schema, bool keeps_one_of);

}  // namespace sluice
