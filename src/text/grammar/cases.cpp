#include "text/grammar/cases.h"

#include <algorithm>
#include <deque>
#include <numeric>
#include <utility>

namespace sluice::grammar {
namespace {

constexpr size_t kMaxCombined = 256;
constexpr size_t kMaxCases = 512;  // unless they are the branches of a single choice

bool has(const Shapes& shapes, const Shape* shape) {
  return std::find(shapes.begin(), shapes.end(), shape) != shapes.end();
}

// A choice is met by a list that has one of its branches.
bool is_open(ShapeSet& set, const Choice& choice, const Shapes& shapes) {
  set.work() += choice.branches.size() * shapes.size() / 16 + 1;
  return std::none_of(shapes.begin(), shapes.end(), [&](const Shape* shape) { return has(choice.branches, shape); });
}

Shapes with(Shapes shapes, Shape* another) {
  shapes.push_back(another);
  return shapes;
}

uint64_t common_step(uint64_t a, uint64_t b) {
  if (a == 0 || b == 0) return a + b;
  const uint64_t factor = b / std::gcd(a, b);
  return a > kMaxMultiple / factor ? kMaxMultiple + 1 : a * factor;
}

}  // namespace

Shapes gather(ShapeSet& set, const Shapes& given) {
  Shapes all;
  const auto add = [&](Shape* shape) {
    set.work() += all.size() / 16 + 1;
    if (has(all, shape)) return;
    if (all.size() == kMaxCombined) throw TooComplex();
    all.push_back(shape);
  };
  for (Shape* shape : given) add(shape);
  for (size_t i = 0; i < all.size(); ++i) {  // it grows
    for (Shape* part : all[i]->all_of) add(part);
  }
  return all;
}

Limits common_limits(ShapeSet& set, const Shapes& shapes) {
  Limits all;
  unsigned named = kAnyType;
  for (const Shape* shape : shapes) named &= shape->types;
  all.types = named;
  for (const Shape* shape : shapes) {
    set.work() += shape->numbers.size() + all.numbers.size() + 4;
    if (named == kAnyType && shape->implied_types != kAnyType) all.implied_types = shape->implied_types;
    all.numbers = intersect(all.numbers, shape->numbers);
    all.step = common_step(all.step, shape->step);
    all.item_count = all.item_count & shape->item_count;
    all.property_count = all.property_count & shape->property_count;
    if ((named & kString) == 0) continue;
    const bool multiplies = !all.strings.texts.unlimited() && !shape->strings.texts.unlimited();
    all.strings = {all.strings.texts & shape->strings.texts, all.strings.length & shape->strings.length};
    if (multiplies) set.work() += 8 * all.strings.texts.size();
    if (multiplies && set.exhausted()) throw TooComplex();
  }
  const auto is_whole_point = [](const NumberRange& range) {
    return range.low == range.high && !multiples_in({range}, 1).empty();
  };
  if (all.step > 0 || std::all_of(all.numbers.begin(), all.numbers.end(), is_whole_point)) all.types &= ~kFraction;
  if (multiples_in(all.numbers, std::max<uint64_t>(all.step, 1)).empty()) all.types &= ~kInteger;
  if (all.strings.texts.empty() || all.strings.length.empty()) all.types &= ~kString;
  if (all.item_count.empty()) all.types &= ~kArray;
  if (all.property_count.empty()) all.types &= ~kObject;
  return all;
}

Shapes property_shapes(const Shapes& shapes, const std::string* name,
                       const std::function<bool(const Language&)>& matches) {
  Shapes applying;
  for (const Shape* shape : shapes) {
    const size_t before = applying.size();
    if (name != nullptr && shape->properties.contains(*name)) applying.push_back(shape->properties.at(*name));
    for (const auto& [pattern, value] : shape->pattern_properties) {
      if (matches(pattern)) applying.push_back(value);
    }
    if (applying.size() == before && shape->other_properties != nullptr) applying.push_back(shape->other_properties);
  }
  return applying;
}

Shapes property_shapes(const Shapes& shapes, const std::string& name) {
  return property_shapes(shapes, &name, [&](const Language& pattern) { return pattern.contains(to_characters(name)); });
}

bool contradict(ShapeSet& set, const Shapes& given, int depth, unsigned types) try {
  if (set.exhausted()) return false;
  const Shapes shapes = gather(set, given);
  types &= common_limits(set, shapes).types;
  if (types == 0) return true;
  if (depth == 0) return false;
  for (const Shape* shape : shapes) {
    for (const std::string& name : shape->required) {
      if (types == kObject && contradict(set, property_shapes(shapes, name), depth - 1)) return true;
    }
  }
  const auto fails = [&](Shape* branch) { return contradict(set, with(shapes, branch), depth - 1, types); };
  for (const Shape* shape : depth > 1 ? shapes : Shapes()) {
    for (const Choice& choice : shape->choices) {
      if (is_open(set, choice, shapes) && std::all_of(choice.branches.begin(), choice.branches.end(), fails))
        return true;
    }
  }
  return false;
} catch (const TooComplex&) {
  return false;
}

std::vector<Shapes> cases_of(ShapeSet& set, const Shapes& given) {
  std::vector<Shapes> cases;
  std::deque<Shapes> pending = {gather(set, given)};
  const auto split = [&](const Shapes& shapes) {
    const size_t others = cases.size() + pending.size();
    for (const Shape* shape : shapes) {
      for (const Choice& choice : shape->choices) {
        if (!is_open(set, choice, shapes)) continue;
        if (others > 0 && others + choice.branches.size() > kMaxCases) {
          set.cannot_enforce({choice.keyword, shape->place}, "makes too many cases with the keywords beside it");
          continue;
        }
        for (Shape* branch : choice.branches) {
          if (!contradict(set, with(shapes, branch), 1)) pending.push_back(gather(set, with(shapes, branch)));
        }
        return true;
      }
    }
    return false;
  };
  while (!pending.empty()) {
    if (set.exhausted()) throw TooComplex();
    Shapes shapes = std::move(pending.front());
    pending.pop_front();
    if (!split(shapes)) cases.push_back(std::move(shapes));
  }
  return cases;
}

}  // namespace sluice::grammar
