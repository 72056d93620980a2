#include "text/chat/tools.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/error.h"
#include "text/chat/references.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Value;

constexpr auto kTypeNames = std::to_array<std::string_view>({"null", "boolean", "number", "string", "array", "object"});

// References can form cycles, and can bring one large part in many times.
constexpr size_t kMaxParts = 256;
constexpr size_t kMaxWork = 200'000;

class TypeFinder {
 public:
  explicit TypeFinder(Value root) : references_(std::move(root)) {}

  bool exhausted() const { return work_ > kMaxWork; }

  // The schema, and those that it brings in by $ref, allOf, anyOf and oneOf.
  jinja::Items parts_of(const Value& schema) {
    jinja::Items parts = {schema};
    for (size_t index = 0; index < std::min(parts.size(), kMaxParts) && !exhausted(); ++index) {
      const Value part = parts[index];
      if (const Value target = references_.target_of(part); target.is_dict()) parts.push_back(target);
      for (const char* key : {"anyOf", "oneOf", "allOf"}) {
        for (const Value& option : list(part, key)) parts.push_back(option);
      }
    }
    return parts;
  }

  void add_types(const Value& schema, std::vector<std::string>& types) {
    const auto add = [&](std::string_view type) {
      if (type == "integer") type = "number";
      if (std::ranges::count(kTypeNames, type) > 0 && std::ranges::count(types, type) == 0) types.emplace_back(type);
    };
    for (const Value& part : parts_of(schema)) {
      for (const Value& type : list(part, "type")) add(type.is_string() ? type.string() : "");
      if (member(part, "nullable").truthy()) add("null");
      for (const Value& option : list(part, "enum")) add(schema_type(option));
      if (const Value value = member(part, "const"); !value.is_undefined()) add(schema_type(value));
    }
  }

 private:
  jinja::Items list(const Value& schema, std::string_view key) {
    jinja::Items items = exhausted() ? jinja::Items() : items_of(member(schema, key));
    work_ += items.size() + 1;
    return items;
  }

  References references_;
  size_t work_ = 0;
};

}  // namespace

Value member(const Value& object, std::string_view key) { return object.is_dict() ? object.dict().get(key) : Value(); }

jinja::Items items_of(const Value& value) {
  if (value.is_list()) return value.items();
  return value.is_undefined() ? jinja::Items() : jinja::Items{value};
}

std::string_view schema_type(const Value& value) {
  if (value.is_none()) return "null";
  if (value.is_bool()) return "boolean";
  if (value.is_string()) return "string";
  if (value.is_list()) return "array";
  return value.is_dict() ? "object" : "number";
}

Value parse_object(std::string_view json, jinja::Origin origin, std::string_view what) {
  Value value = jinja::parse_json(json, origin).value_or(Value());
  require(value.is_dict(), "{} must be a JSON object", what);
  return value;
}

Value parameters_schema(const Tool& tool) {
  if (tool.parameters.empty()) return jinja::Dict{{"type", "object"}, {"properties", jinja::Dict()}};
  return parse_object(tool.parameters, jinja::Origin::Input, fmt::format("the parameters of the tool '{}'", tool.name));
}

std::string arguments_schema(const Tool& tool) {
  jinja::Dict schema = parameters_schema(tool).dict();
  if (!schema.find_name("type")) schema.set("type", "object");
  return std::string(jinja::to_json(std::move(schema)).view());
}

ParameterTypes parameter_types(const Tool& tool) {
  const Value schema = parameters_schema(tool);
  ParameterTypes types{.schema = arguments_schema(tool)};
  TypeFinder finder(schema);
  for (const Value& part : finder.parts_of(schema)) {
    const Value properties = member(part, "properties");
    if (!properties.is_dict() || finder.exhausted()) continue;
    for (const auto& [name, property] : properties.dict())
      finder.add_types(property, types.by_key[std::string(name.string())]);
  }
  if (finder.exhausted()) types.by_key.clear();  // then the whole object decides each value's type
  return types;
}

}  // namespace sluice
