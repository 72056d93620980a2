#include "text/chat/references.h"

#include <string>
#include <utility>
#include <vector>

#include "text/grammar/schema_document.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using Objects = std::unordered_map<const grammar::Json*, std::pair<grammar::Location, jinja::Value>>;

// The document holds the same JSON as the value, but has lost the order of its keys.
void pair_objects(const grammar::Location& location, const jinja::Value& value, Objects& objects) {
  if (value.is_list()) {
    for (size_t index = 0; index < value.items().size(); ++index)
      pair_objects(location.at(index), value.items()[index], objects);
  } else if (value.is_dict()) {
    objects.try_emplace(location.json, location, value);
    for (const auto& [key, inner] : value.dict()) pair_objects(location.at(std::string(key.string())), inner, objects);
  }
}

}  // namespace

References::References(jinja::Value root) : root_(std::move(root)) {
  const jinja::Text text = jinja::to_json(root_);
  if (text.view().find("\"$ref\"") == std::string_view::npos) return;
  const grammar::SchemaDocument document(text.view());
  if (!document.is_json() || document.is_too_large()) return;
  Objects objects;
  pair_objects(document.root(), root_, objects);
  for (const auto& [json, object] : objects) {
    const auto& [location, value] = object;
    const jinja::Value reference = value.dict().get("$ref");
    if (!reference.is_string() || document.is_foreign(reference.string())) continue;
    const std::optional<grammar::Location> target = document.resolve(reference.string(), location.resource);
    if (target && objects.contains(target->json)) targets_.emplace(&value.dict(), objects.at(target->json).second);
  }
}

jinja::Value References::target_of(const jinja::Value& schema) const {
  const auto found = schema.is_dict() ? targets_.find(&schema.dict()) : targets_.end();
  return found != targets_.end() ? found->second : jinja::Value();
}

}  // namespace sluice
