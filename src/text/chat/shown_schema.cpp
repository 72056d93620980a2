#include "text/chat/shown_schema.h"

#include <algorithm>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/chat/references.h"
#include "text/chat/shield.h"
#include "text/chat/tools.h"
#include "text/jinja/json.h"

namespace sluice {
namespace {

using jinja::Dict;
using jinja::Items;
using jinja::Value;

// References can form cycles, and can double the size at each step. Beyond these, one shows only its type.
constexpr size_t kMaxChain = 8;
constexpr size_t kMaxCopiedBytes = 128 << 10;
// Merging takes quadratic time, so a longer list of schemas stays as it is.
constexpr size_t kMaxMerged = 64;
constexpr size_t kMaxDescribedBytes = 2048;  // of a union that can be shown only as text

std::string json_of(const Value& value) { return std::string(jinja::to_json(value).view()); }

std::set<std::string> set_of(const Items& items) {
  std::set<std::string> set;
  for (const Value& value : items) set.insert(json_of(value));
  return set;
}

Items united(Items items, const Items& more) {
  std::set<std::string> seen = set_of(items);
  for (const Value& value : more) {
    if (seen.insert(json_of(value)).second) items.push_back(value);
  }
  return items;
}

Items listed_values(const Value& schema) {
  return united(items_of(member(schema, "enum")), items_of(member(schema, "const")));
}

// Both schemas apply. Where they differ, the second is the more particular.
void combine(Dict& schema, const Value& other) {
  if (!other.is_dict()) return;
  for (const auto& [key, value] : other.dict()) {
    const Value own = schema.get(key.string());
    if (key == "properties" && own.is_dict()) {
      Dict properties = own.dict();
      for (const auto& [name, property] : value.is_dict() ? value.dict() : Dict()) properties.set(name, property);
      schema.set(key, std::move(properties));
    } else {
      schema.set(key, key == "required" ? Value(united(items_of(own), items_of(value))) : value);
    }
  }
}

Value merge_branches(Items branches);

// Of objects: every branch's fields, and as required those that all require.
void merge_fields(Dict& merged, const Items& branches) {
  Dict properties;
  Items required = items_of(member(branches.front(), "required"));
  for (const Value& branch : branches) {
    const std::set<std::string> own = set_of(items_of(member(branch, "required")));
    std::erase_if(required, [&](const Value& name) { return !own.contains(json_of(name)); });
    const Value fields = member(branch, "properties");
    for (const auto& [name, field] : fields.is_dict() ? fields.dict() : Dict()) {
      const Value* earlier = properties.find(name);
      properties.set(name, earlier == nullptr || *earlier == field ? field : merge_branches({*earlier, field}));
    }
  }
  if (properties.size() > 0) combine(merged, Dict{{"properties", properties}, {"required", required}});
}

Value merge_branches(Items branches) {
  Dict merged;
  const auto is_null = [](const Value& branch) { return member(branch, "type") == "null"; };
  if (std::erase_if(branches, is_null) > 0) merged.set("nullable", true);
  if (branches.size() == 1) combine(merged, branches.front());
  if (branches.size() <= 1) return merged;

  Items types;
  Items values;
  for (const Value& branch : branches) {
    types = united(std::move(types), items_of(member(branch, "type")));
    values = united(std::move(values), listed_values(branch));
  }
  const bool all_listed = std::ranges::none_of(branches, [](const Value& each) { return listed_values(each).empty(); });
  if (all_listed) merged.set("enum", values);
  if (all_listed && types.empty()) types = {jinja::Text(schema_type(values.front()))};
  merged.set("type", types.size() == 1 ? types.front() : Value(types));
  if (types.size() == 1) merge_fields(merged, branches);
  const auto has_details = [](const Value& branch) { return branch.is_dict() && branch.dict().size() > 1; };
  if (!all_listed && !merged.find_name("properties") && std::ranges::any_of(branches, has_details)) {
    jinja::Text text("One of: ");
    text.append(jinja::to_json(branches));
    if (text.size() <= kMaxDescribedBytes) merged.set("description", std::move(text));
  }
  return merged;
}

// Templates show values, items and fields only beside the one type that can have them.
void settle_type(Dict& schema) {
  if (const Value only = schema.get("const"); !only.is_undefined()) schema.set("enum", Items{only});
  Items values = items_of(schema.get("enum"));
  if (std::erase_if(values, [](const Value& value) { return value.is_none(); }) > 0) {  // it would read "None"
    schema.set("enum", values);
    schema.set("nullable", true);
  }
  const bool has_fields = !schema.get("properties").is_undefined();
  if (values.empty() && !has_fields && schema.get("items").is_undefined()) return;
  Items types = items_of(schema.get("type"));
  if (types.empty())
    types = {jinja::Text(!values.empty() ? schema_type(values.front()) : has_fields ? "object" : "array")};
  const bool nullable = std::erase_if(types, [](const Value& type) { return type == "null"; }) > 0;
  if (types.size() != 1) return;
  schema.set("type", types.front());
  if (nullable) schema.set("nullable", true);
}

bool is_keyword(const Value& name) {
  return name == "description" || name == "type" || name == "properties" || name == "required" || name == "nullable";
}

class Flattener {
 public:
  Flattener(Value root, SchemaHabits habits) : references_(std::move(root)), habits_(habits) {}

  Value flatten(const Value& schema, bool is_root = false) {
    if (!schema.is_dict()) return schema;

    Dict result;
    Dict own;
    for (const auto& [key, value] : schema.dict()) {
      const bool is_short_list = value.is_list() && value.items().size() <= kMaxMerged;
      if (key == "$ref" && value.is_string()) {
        combine(result, follow(references_.target_of(schema), is_root));
      } else if (key == "allOf" && is_short_list) {
        for (const Value& part : flatten_all(value)) combine(result, part);
      } else if ((key == "anyOf" || (key == "oneOf" && (is_root || !habits_.shows_one_of))) && is_short_list) {
        combine(result, merge_branches(flatten_all(value)));
      } else if (key != "$defs" && key != "definitions") {
        own.set(key, flatten_member(key, value));
      }
    }
    const Value inner = result.get("description");
    combine(result, own);
    if (inner.is_string() && own.get("description").is_string() && inner != own.get("description")) {
      jinja::Text both = own.get("description").text();
      both.append(" ");
      both.append(inner.text());
      result.set("description", std::move(both));
    }
    settle_type(result);
    return result;
  }

 private:
  Items flatten_all(const Value& schemas) {
    Items items = items_of(schemas);
    for (Value& item : items) item = flatten(item);
    return items;
  }

  Value flatten_member(const Value& key, const Value& value) {
    if ((key == "oneOf" || key == "prefixItems" || key == "items") && value.is_list()) return flatten_all(value);
    if (key == "items" || key == "additionalProperties") return flatten(value);
    if (key != "properties" || !value.is_dict()) return value;
    Dict properties;
    for (const auto& [name, property] : value.dict()) {
      const bool is_hidden = habits_.hides_keyword_names && is_keyword(name);
      properties.set(is_hidden ? Value(with_shield_at_end(name.text())) : name, flatten(property));
    }
    return properties;
  }

  Value follow(const Value& target, bool is_root) {
    if (!target.is_dict()) return Dict();
    const bool recurs = std::ranges::count(chain_, &target.dict()) > 0;
    if (recurs || copied_bytes_ > kMaxCopiedBytes || chain_.size() == kMaxChain) {
      return member(target, "type").is_undefined() ? Dict() : Dict{{"type", member(target, "type")}};
    }
    copied_bytes_ += json_of(target).size();
    chain_.push_back(&target.dict());
    Value flat = flatten(target, is_root);
    chain_.pop_back();
    return flat;
  }

  References references_;
  SchemaHabits habits_;
  std::vector<const Dict*> chain_;
  size_t copied_bytes_ = 0;
};

}  // namespace

Value flatten_schema(const Value& schema, SchemaHabits habits) {
  return Flattener(schema, habits).flatten(schema, true);
}

}  // namespace sluice
