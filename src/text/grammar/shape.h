#pragma once

// A JSON Schema once it is read: each subschema is a Shape, and references are pointers.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/grammar/form.h"
#include "text/grammar/numbers.h"
#include "text/grammar/text_scanner.h"

namespace sluice::grammar {

constexpr unsigned kNull = 1, kTrue = 2, kFalse = 4, kInteger = 8, kFraction = 16, kString = 32, kArray = 64;
constexpr unsigned kObject = 128, kNumber = kInteger | kFraction, kAnyType = 255;

struct Shape;
using Shapes = std::vector<Shape*>;

// A keyword of a schema, for messages.
struct Origin {
  std::string_view keyword;
  std::string place;  // a JSON pointer, as a URI's fragment
};

// A value must meet at least one branch; exactly one if it is exclusive.
struct Choice {
  std::string_view keyword;
  Shapes branches;
  bool exclusive = false;
};

// The limits that combine by intersection. Each holds only for the values of its own type.
struct Limits {
  unsigned types = kAnyType;
  unsigned implied_types = kAnyType;  // who lists properties means an object, even without saying so
  NumberRanges numbers = {NumberRange()};
  uint64_t step = 0;  // multipleOf, or 0
  Strings strings;
  Count item_count;
  Count property_count;
};

struct Shape : Limits {
  std::string place;

  Shapes all_of;
  std::vector<Choice> choices;
  std::vector<std::pair<std::string_view, Shape*>> none_of;  // each with the keyword that asks for it

  Shapes prefix_items;
  Shape* other_items = nullptr;
  bool unique_items = false;

  std::map<std::string, Shape*, std::less<>> properties;
  std::vector<std::pair<Language, Shape*>> pattern_properties;
  Shape* other_properties = nullptr;
  Shape* property_names = nullptr;
  std::set<std::string> required;
  bool lists_properties = false;  // they are taken to be all, unless the schema asks for more

  bool partial = false;  // a keyword was left out, so it allows too much
  Origin stands_for;  // if it has a keyword: this allows all values of its types in place of some that cannot be told
};

// The shapes of one schema, and where its faults go.
class ShapeSet {
 public:
  // All the schemas of a form share the notices and the count of work.
  ShapeSet(const SchemaUse& use, std::vector<std::string>& relaxed, size_t& work)
      : use_(use), relaxed_(relaxed), work_(work) {}

  Shape* add(const std::string& place, unsigned types = kAnyType);
  size_t size() const { return shapes_.size(); }
  Shape* operator[](size_t index) { return &shapes_[index]; }

  // Each throws an Error or leaves a notice, as the schema's Rigor says. `reason` ends a sentence about the keyword.
  void mistake(const Origin& origin, std::string_view reason);
  void cannot_enforce(const Origin& origin, std::string_view reason);

  size_t& work() { return work_; }
  bool exhausted() const;

 private:
  void relax(const std::string& notice);

  const SchemaUse& use_;
  std::vector<std::string>& relaxed_;
  size_t& work_;
  std::deque<Shape> shapes_;
};

// The root of the schema's shapes.
Shape* read_schema(std::string_view text, ShapeSet& shapes);

}  // namespace sluice::grammar
