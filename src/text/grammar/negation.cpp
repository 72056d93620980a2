// `not`, `if` and `oneOf` need the values that a shape refuses. They are a choice with one branch for each way to break
// one of its keywords. Where no shape can say that, the branch allows too much and records whose fault it is, which is
// reported only if a value can really take that branch.

#include <algorithm>
#include <map>
#include <utility>

#include "text/grammar/cases.h"

namespace sluice::grammar {
namespace {

constexpr int kMaxDepth = 64;
constexpr int kProofDepth = 4;
constexpr size_t kMaxExclusiveBranches = 300;  // each is compared with each
constexpr size_t kMaxOverlaps = 8;

// The ways to be outside of a count.
std::vector<Count> outside(Count count) {
  std::vector<Count> ways;
  if (count.min > 0) ways.push_back({0, count.min - 1});
  if (count.max != Count::kUnlimited) ways.push_back({count.max + 1, Count::kUnlimited});
  return ways;
}

bool allows_all(const Shape* shape) {
  return shape == nullptr ||
         (shape->types == kAnyType && shape->numbers == NumberRanges{NumberRange()} && shape->step == 0 &&
          shape->strings.texts.unlimited() && shape->strings.length == Count{} && shape->item_count == Count{} &&
          shape->property_count == Count{} && shape->all_of.empty() && shape->choices.empty() &&
          shape->none_of.empty() && shape->prefix_items.empty() && shape->other_items == nullptr &&
          !shape->unique_items && shape->properties.empty() && shape->pattern_properties.empty() &&
          shape->other_properties == nullptr && shape->property_names == nullptr && shape->required.empty() &&
          !shape->partial && shape->stands_for.keyword.empty());
}

class Negator {
 public:
  explicit Negator(ShapeSet& set) : set_(set) {}

  // False if the shape is being rewritten already, further up the stack.
  bool rewrite(Shape* shape, int depth) {
    const auto [entry, added] = rewritten_.try_emplace(shape, false);
    if (!added) return entry->second;
    for (Choice& choice : shape->choices) {
      if (choice.exclusive) make_exclusive(shape, choice, depth);
    }
    for (const auto& [keyword, other] : shape->none_of) {
      Shape* negated = negation(other, {keyword, shape->place}, depth + 1);
      shape->all_of.push_back(negated);
    }
    shape->none_of.clear();
    return entry->second = true;
  }

 private:
  Shape* stand_in(const Origin& origin, unsigned types) {
    Shape* shape = set_.add(origin.place, types);
    shape->stands_for = origin;
    return shape;
  }

  unsigned implied_types(const Shapes& shapes) try {
    return common_limits(set_, gather(set_, shapes)).implied_types;
  } catch (const TooComplex&) {
    return kAnyType;
  }

  // Most often the branches differ in a type or a tag, and nothing needs to be added.
  void make_exclusive(Shape* shape, Choice& choice, int depth) {
    const Origin origin{choice.keyword, shape->place};
    Shapes exclusive;
    for (Shape* branch : choice.branches) {
      Shape* alone = exclusive.emplace_back(set_.add(branch->place, implied_types({shape, branch})));
      alone->all_of = {branch};
      Shapes overlapping;
      for (size_t i = 0; i < choice.branches.size() && choice.branches.size() <= kMaxExclusiveBranches; ++i) {
        Shape* other = choice.branches[i];
        if (i + 1 != exclusive.size() && !contradict(set_, {shape, branch, other}, kProofDepth, alone->types)) {
          overlapping.push_back(other);
        }
      }
      if (choice.branches.size() > kMaxExclusiveBranches || overlapping.size() > kMaxOverlaps) {
        alone->all_of.push_back(stand_in(origin, kAnyType));
      } else {
        for (Shape* other : overlapping) alone->all_of.push_back(negation(other, origin, depth + 1));
      }
    }
    choice = {choice.keyword, std::move(exclusive)};
  }

  Shape* negation(Shape* shape, const Origin& origin, int depth) {
    if (const auto found = negations_.find(shape); found != negations_.end()) return found->second;
    if (depth > kMaxDepth || set_.exhausted() || !rewrite(shape, depth)) return stand_in(origin, kAnyType);
    Shape* result = negations_[shape] = set_.add(origin.place);
    Shapes ways;
    try {
      ways = ways_to_break(*shape, origin, depth + 1);
    } catch (const TooComplex&) {
      ways = {stand_in(origin, kAnyType)};
    }
    if (ways.size() == 1) {
      result->all_of = ways;
    } else if (ways.empty()) {
      result->types = 0;
    } else {
      result->choices.push_back({origin.keyword, ways});
    }
    return result;
  }

  Shapes ways_to_break(const Shape& shape, const Origin& origin, int depth) {
    Shapes ways;
    // A value of a type that the shape refuses anyway takes the first way.
    const auto way = [&](unsigned types) { return ways.emplace_back(set_.add(origin.place, types & shape.types)); };
    const auto unknown_way = [&](unsigned types) { way(types)->stands_for = origin; };
    if (shape.types != kAnyType) ways.push_back(set_.add(origin.place, kAnyType & ~shape.types));
    if ((shape.types & kNumber) == kInteger) {  // no scanner tells the fractions alone
      ways[0]->types &= ~kFraction;
      ways.push_back(stand_in(origin, kFraction));
    }
    if (shape.partial || !shape.stands_for.keyword.empty()) unknown_way(kAnyType);
    for (Shape* part : shape.all_of) way(kAnyType)->all_of = {negation(part, origin, depth)};
    for (const Choice& choice : shape.choices) {
      Shape* no_branch = way(kAnyType);
      for (Shape* branch : choice.branches) no_branch->all_of.push_back(negation(branch, origin, depth));
    }

    if (shape.numbers != NumberRanges{NumberRange()}) way(kNumber)->numbers = complement(shape.numbers);
    if (shape.step > 0) unknown_way(kNumber);
    if (!shape.strings.texts.unlimited()) way(kString)->strings.texts = Language() - shape.strings.texts;
    set_.work() += 8 * shape.strings.texts.size();
    for (const Count length : outside(shape.strings.length)) way(kString)->strings.length = length;

    for (const Count count : outside(shape.item_count)) way(kArray)->item_count = count;
    for (size_t i = 0; i < shape.prefix_items.size() && (shape.types & kArray) != 0; ++i) {
      if (i > kMaxDepth) throw TooComplex();
      Shape* wrong_item = way(kArray);
      wrong_item->item_count.min = static_cast<uint32_t>(i + 1);
      wrong_item->prefix_items.assign(i, set_.add(origin.place));
      wrong_item->prefix_items.push_back(negation(shape.prefix_items[i], origin, depth));
    }
    if (!allows_all(shape.other_items) || shape.unique_items) unknown_way(kArray);

    for (const Count count : outside(shape.property_count)) way(kObject)->property_count = count;
    for (const std::string& name : shape.required) way(kObject)->properties[name] = set_.add(origin.place, 0);
    for (const auto& [name, value] : shape.properties) {
      if (allows_all(value)) continue;
      Shape* wrong_value = way(kObject);
      wrong_value->required = {name};
      wrong_value->properties[name] = negation(value, origin, depth);
    }
    if (!shape.pattern_properties.empty() || !allows_all(shape.other_properties) || !allows_all(shape.property_names)) {
      unknown_way(kObject);
    }
    std::erase_if(ways, [](const Shape* branch) { return branch->types == 0; });
    return ways;
  }

  ShapeSet& set_;
  std::map<const Shape*, bool> rewritten_;  // false while under way
  std::map<const Shape*, Shape*> negations_;
};

}  // namespace

void remove_negations(ShapeSet& set) {
  Negator negator(set);
  for (size_t i = 0, read = set.size(); i < read; ++i) negator.rewrite(set[i], 0);
}

}  // namespace sluice::grammar
