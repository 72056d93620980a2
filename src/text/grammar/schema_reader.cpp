// JSON Schema to shapes. Each keyword is read on its own, so that a fault in one leaves the others in force.

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>
#include <tuple>

#include "text/grammar/pattern.h"
#include "text/grammar/schema_document.h"
#include "text/grammar/shape.h"

namespace sluice::grammar {
namespace {

constexpr size_t kMaxProperties = 4096;

constexpr auto kUnsupported = std::to_array<std::string_view>(
    {"contains", "unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"});

struct Fault {
  bool is_mistake;
  std::string reason;
};

void expect(bool condition, std::string_view otherwise) {
  if (!condition) throw Fault{true, std::string(otherwise)};
}

const std::string& text_of(const Json& value) {
  expect(value.is_string(), "has something else in place of a string");
  return value.get_ref<const std::string&>();
}

unsigned types_named(const std::string& name) {
  static const std::map<std::string, unsigned> types = {
      {"null", kNull},     {"boolean", kTrue | kFalse}, {"integer", kInteger}, {"number", kNumber},
      {"string", kString}, {"array", kArray},           {"object", kObject}};
  expect(types.contains(name), fmt::format("names the unknown type '{}'", printable(name)));
  return types.at(name);
}

class Reader {
 public:
  Reader(const SchemaDocument& document, ShapeSet& shapes) : document_(document), shapes_(shapes) {}

  // A queue rather than recursion: references can chain without limit, and what is cut at the limit is the deepest.
  Shape* read_all() {
    Shape* root = shape_at(document_.root(), false);
    for (; !pending_.empty(); pending_.pop_front()) {
      std::tie(here_, in_condition_, shape_) = pending_.front();
      read_shape();
    }
    return root;
  }

 private:
  // In a condition, `properties` tests some of an object's properties and does not list them.
  Shape* shape_at(const Location& location, bool in_condition) {
    const auto [entry, added] = known_.try_emplace({location.json, in_condition});
    if (added) {
      entry->second = shapes_.add(location.place);
      pending_.emplace_back(location, in_condition, entry->second);
    }
    return entry->second;
  }
  Shape* shape_at(const Location& location) { return shape_at(location, in_condition_); }

  Shapes shapes_at(const Location& list) {
    expect(list.json->is_array(), "is not an array");
    Shapes shapes(list.json->size());
    for (size_t i = 0; i < shapes.size(); ++i) shapes[i] = shape_at(list.at(i));
    return shapes;
  }

  const Json* find(const char* keyword) const {
    const auto found = here_.json->find(keyword);
    return found == here_.json->end() ? nullptr : &*found;
  }
  bool is_true(const char* keyword) const { return find(keyword) != nullptr && *find(keyword) == true; }

  void report(std::string_view keyword, const Fault& fault) {
    shape_->partial = true;
    if (fault.is_mistake) return shapes_.mistake({keyword, shape_->place}, fault.reason);
    shapes_.cannot_enforce({keyword, shape_->place}, fault.reason);
  }

  // Calls `read` with the keyword's value, if it is there. Generators write null for a keyword that is not set.
  template <class Read>
  void with(const char* keyword, const Read& read) try {
    const Json* value = find(keyword);
    if (value != nullptr && (!value->is_null() || std::string_view(keyword) == "const")) read(here_.at(keyword));
  } catch (const Fault& fault) {
    report(keyword, fault);
  }

  void read_shape() {
    const Json& json = *here_.json;
    if (json == false) shape_->types = 0;
    if (json.is_boolean()) return;
    if (!json.is_object()) return report("", {true, "is not a schema"});
    if (shapes_.exhausted()) return report("", {false, "is past the limit on the size of schemas"});
    read_types();
    read_numbers();
    read_strings();
    read_arrays();
    read_objects();
    read_logic();
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) read_dependencies(keyword);
    for (const std::string_view keyword : kUnsupported) {
      const bool says_nothing = keyword.starts_with("unevaluated") && is_true(keyword.data());
      if (json.contains(keyword) && !says_nothing) report(keyword, {false, "is not supported"});
    }
  }

  void read_types() {
    with("type", [&](const Location& names) {
      expect(!names.json->empty(), "is empty");
      unsigned types = is_true("nullable") ? kNull : 0;  // OpenAPI's
      for (const Json& name : *names.json) types |= types_named(text_of(name));
      shape_->types = types;
    });
    with("const", [&](const Location& value) { allow_only("const", {value.json, 1}); });
    with("enum", [&](const Location& values) {
      expect(values.json->is_array(), "is not an array");
      expect(!values.json->empty(), "is empty");
      allow_only("enum", values.json->get_ref<const Json::array_t&>());
    });
  }

  void allow_only(std::string_view keyword, std::span<const Json> values) {
    const Shapes branches = shapes_of(values);
    const auto fits = [&](const Shape* branch) { return (branch->types & shape_->types) != 0; };
    expect(std::any_of(branches.begin(), branches.end(), fits), "has no value of the given type");
    if (branches.size() == 1) return shape_->all_of.push_back(branches[0]);
    shape_->choices.push_back({keyword, branches});
  }

  // One shape for all the scalars, and one for each array or object, so that every spelling of a value is allowed.
  Shapes shapes_of(std::span<const Json> values) {
    Shapes branches;
    unsigned types = 0;
    std::set<long double> numbers;
    std::vector<std::u32string> texts;
    for (const Json& value : values) {
      if (value.is_structured()) {
        branches.push_back(shape_of_structure(value));
      } else {
        types |= value.is_boolean() ? (value == true ? kTrue : kFalse) : types_named(value.type_name());
      }
      if (value.is_number()) numbers.insert(value.get<long double>());
      if (value.is_string()) texts.push_back(to_characters(text_of(value)));
    }
    if (types == 0) return branches;
    Shape* scalars = branches.emplace_back(shapes_.add(shape_->place, types));
    scalars->numbers.clear();
    for (const long double number : numbers) scalars->numbers.push_back({number, number});
    scalars->strings.texts = Language::of(std::move(texts));
    shapes_.work() += scalars->strings.texts.size();
    return branches;
  }

  Shape* shape_of_structure(const Json& value) {
    if (shapes_.exhausted()) throw Fault{false, "is past the limit on the size of schemas"};
    Shape* shape = shapes_.add(shape_->place, value.is_array() ? kArray : kObject);
    const auto size = static_cast<uint32_t>(value.size());
    (value.is_array() ? shape->item_count : shape->property_count) = {size, size};
    for (auto item = value.begin(); item != value.end(); ++item) {
      Shape* part = shapes_of({&*item, 1})[0];
      if (value.is_array()) {
        shape->prefix_items.push_back(part);
      } else {
        shape->properties[item.key()] = part;
        shape->required.insert(item.key());
      }
    }
    return shape;
  }

  // In draft 4 `exclusive` is a flag on the other keyword. Since then it is a bound of its own.
  void read_bound(const char* inclusive, const char* exclusive, bool lower) {
    const auto narrow = [&](const Json& value, bool excluded) {
      expect(value.is_number(), "is not a number");
      const auto bound = value.get<long double>();
      NumberRange range;
      if (lower) range.low = excluded ? just_above(bound) : bound;
      if (!lower) range.high = excluded ? just_below(bound) : bound;
      NumberRanges narrowed = intersect(shape_->numbers, {range});
      expect(!narrowed.empty(), "leaves no number in the range");
      shape_->numbers = std::move(narrowed);
    };
    with(inclusive, [&](const Location& bound) { narrow(*bound.json, is_true(exclusive)); });
    with(exclusive, [&](const Location& bound) {
      if (!bound.json->is_boolean()) narrow(*bound.json, true);
    });
  }

  void read_numbers() {
    read_bound("minimum", "exclusiveMinimum", true);
    read_bound("maximum", "exclusiveMaximum", false);
    with("multipleOf", [&](const Location& value) {
      expect(value.json->is_number() && *value.json > 0, "is not a number above zero");
      // Validators divide doubles, and so disagree on whether 0.07 is a multiple of 0.01.
      const auto step = value.json->get<double>();
      if (step != std::floor(step) || step > kMaxMultiple) throw Fault{false, "is not a whole number below 2^53"};
      shape_->step = static_cast<uint64_t>(step);
    });
  }

  void read_count(const char* least, const char* most, Count& count) {
    const auto read = [](const Json& value) {
      expect(value.is_number() && value >= 0, "is not a count");
      return static_cast<uint32_t>(std::min<double>(value.get<double>(), Count::kUnlimited));
    };
    with(most, [&](const Location& value) { count.max = read(*value.json); });
    with(least, [&](const Location& value) {
      expect(read(*value.json) <= count.max, fmt::format("is above '{}'", most));
      count.min = read(*value.json);
    });
  }

  Language language_of(const std::string& pattern) {
    const auto [entry, added] = patterns_.try_emplace(pattern);
    if (added) entry->second = compile_pattern(pattern, shapes_.work());
    if (entry->second) return *entry->second;
    throw Fault{false,
                "is malformed, is too complex, or has a back reference, a word boundary, a look-behind or a "
                "look-ahead that does not follow a leading ^"};
  }

  void read_strings() {
    Strings& strings = shape_->strings;
    read_count("minLength", "maxLength", strings.length);
    with("pattern", [&](const Location& pattern) { strings.texts = language_of(text_of(*pattern.json)); });
    with("format", [&](const Location& format) {
      if ((shape_->types & kString) == 0) return;  // such as OpenAPI's int32
      const std::optional<Language> texts = texts_of_format(text_of(*format.json));
      if (!texts) throw Fault{false, fmt::format("names the unknown format '{}'", printable(text_of(*format.json)))};
      Shape* formatted = shapes_.add(shape_->place);
      formatted->strings.texts = *texts;
      shape_->all_of.push_back(formatted);
    });
  }

  void read_arrays() {
    read_count("minItems", "maxItems", shape_->item_count);
    with("prefixItems", [&](const Location& items) { shape_->prefix_items = shapes_at(items); });
    with("items", [&](const Location& items) {
      if (!in_condition_) shape_->implied_types = kArray;
      if (!items.json->is_array()) {
        shape_->other_items = shape_at(items);
        return;
      }
      // Before draft 2020-12 an array under `items` was the prefix, and `additionalItems` the rest.
      shape_->prefix_items = shapes_at(items);
      with("additionalItems", [&](const Location& others) { shape_->other_items = shape_at(others); });
    });
    shape_->unique_items = is_true("uniqueItems");
  }

  static const Json::object_t& members_of(const Location& object) {
    expect(object.json->is_object(), "is not an object");
    return object.json->get_ref<const Json::object_t&>();
  }

  static std::set<std::string> names_in(const Json& list) {
    expect(list.is_array(), "is not an array");
    if (list.size() > kMaxProperties) throw Fault{false, fmt::format("has over {} names", kMaxProperties)};
    std::set<std::string> names;
    for (const Json& name : list) names.insert(text_of(name));
    return names;
  }

  void read_objects() {
    read_count("minProperties", "maxProperties", shape_->property_count);
    const bool was_partial = std::exchange(shape_->partial, false);
    with("properties", [&](const Location& listed) {
      if (members_of(listed).size() > kMaxProperties)
        throw Fault{false, fmt::format("has over {} names", kMaxProperties)};
      for (const auto& member : members_of(listed))
        shape_->properties[member.first] = shape_at(listed.at(member.first));
      if (in_condition_) return;
      shape_->implied_types = kObject;
      // At the root an empty list is a tool without parameters. Deeper down it is how generators write any object.
      shape_->lists_properties = !listed.json->empty() || here_.json == document_.root().json;
    });
    with("patternProperties", [&](const Location& patterns) {
      for (const auto& member : members_of(patterns)) {
        if (shapes_.exhausted()) throw Fault{false, "is past the limit on the size of schemas"};
        shape_->pattern_properties.emplace_back(language_of(member.first), shape_at(patterns.at(member.first)));
      }
    });
    // Which properties are the others is known only if those two keywords were read.
    if (shape_->partial) {
      shape_->other_properties = shapes_.add(shape_->place);
    } else {
      with("additionalProperties", [&](const Location& others) { shape_->other_properties = shape_at(others); });
    }
    const bool closed = !shape_->partial && shape_->pattern_properties.empty() &&
                        find("additionalProperties") != nullptr && *find("additionalProperties") == false;
    shape_->partial = shape_->partial || was_partial;
    with("propertyNames", [&](const Location& names) { shape_->property_names = shape_at(names); });
    with("required", [&](const Location& names) {
      for (const std::string& name : names_in(*names.json)) {
        if (closed && !shape_->properties.contains(name)) {
          report("required", {true, fmt::format("names '{}', which is not among the properties", printable(name))});
        } else {
          shape_->required.insert(name);
        }
      }
    });
  }

  void read_logic() {
    with("$ref", [&](const Location& value) {
      const std::string& reference = text_of(*value.json);
      if (document_.is_foreign(reference)) throw Fault{false, "leads to another document"};
      const std::optional<Location> target = document_.resolve(reference, here_.resource);
      if (!target) throw Fault{true, fmt::format("leads to nothing: '{}'", printable(reference))};
      shape_->all_of.push_back(shape_at(*target));
    });
    with("allOf", [&](const Location& list) {
      for (Shape* part : shapes_at(list)) shape_->all_of.push_back(part);
    });
    for (const char* keyword : {"anyOf", "oneOf"}) {
      with(keyword, [&](const Location& list) {
        expect(!list.json->empty(), "is empty");
        shape_->choices.push_back({keyword, shapes_at(list), std::string_view(keyword) == "oneOf"});
      });
    }
    with("not", [&](const Location& other) { shape_->none_of.emplace_back("not", shape_at(other, true)); });
    with("if", [&](const Location& condition) {
      Shape* met = shapes_.add(shape_->place);
      Shape* unmet = shapes_.add(shape_->place);
      with("then", [&](const Location& then) { met->all_of.push_back(shape_at(then, true)); });
      with("else", [&](const Location& otherwise) { unmet->all_of.push_back(shape_at(otherwise, true)); });
      if (met->all_of.empty() && unmet->all_of.empty()) return;
      met->all_of.push_back(shape_at(condition, true));
      unmet->none_of.emplace_back("if", shape_at(condition, true));
      shape_->choices.push_back({"if", {met, unmet}});
    });
  }

  // For each name, the object either lacks it or has it with all that it needs.
  void read_dependencies(const char* keyword) {
    with(keyword, [&](const Location& dependencies) {
      for (const auto& [name, needs] : members_of(dependencies)) {
        Shape* absent = shapes_.add(shape_->place);
        absent->properties[name] = shapes_.add(shape_->place, 0);
        Shape* present = shapes_.add(shape_->place, kObject);
        if (needs.is_array()) {
          present->required = names_in(needs);
        } else {
          present->all_of = {shape_at(dependencies.at(name), true)};
        }
        present->required.insert(name);
        shape_->choices.push_back({keyword, {absent, present}});
      }
    });
  }

  const SchemaDocument& document_;
  ShapeSet& shapes_;
  std::map<std::pair<const Json*, bool>, Shape*> known_;
  std::deque<std::tuple<Location, bool, Shape*>> pending_;
  std::map<std::string, std::optional<Language>> patterns_;

  // What is being read.
  Location here_{};
  bool in_condition_ = false;
  Shape* shape_ = nullptr;
};

}  // namespace

Shape* read_schema(std::string_view text, ShapeSet& shapes) {
  const SchemaDocument document(text);
  if (document.is_too_large()) {
    shapes.cannot_enforce({"", "#"}, "is over 1 MiB or 200 levels deep");
  } else if (!document.is_json()) {
    shapes.mistake({"", "#"}, "is not JSON");
  } else {
    return Reader(document, shapes).read_all();
  }
  return shapes.add("#");
}

}  // namespace sluice::grammar
