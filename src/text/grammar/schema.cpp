// Shapes to rules.

#include "text/grammar/schema.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <set>

#include "text/grammar/cases.h"
#include "text/grammar/expression.h"

namespace sluice::grammar {
namespace {

constexpr Rule kMaxRules = 400'000;
constexpr size_t kMaxNameClasses = 32;
constexpr size_t kMaxDistinctNumbers = 1024;
constexpr int kMaxRepairs = 16;

class SchemaCompiler {
 public:
  enum class Style : uint8_t {
    Value,          // in the notation
    TaggedValue,    // with the tags around it
    TaggedMembers,  // an object's members in their tags
  };

  SchemaCompiler(SchemaTarget& target, const Form& form, Notation& notation, const MemberTags* tags = nullptr)
      : target_(target), form_(form), notation_(notation), tags_(tags), set_(form.use, target.relaxed, target.work) {}

  Rule compile(Style style) {
    Shape* shape = read_schema(form_.schema, set_);
    remove_negations(set_);
    Task& root = task_for({shape}, style);
    finish_tasks();
    for (int repairs = 0; !rules_[root.rule].possible; ++repairs) {
      Task& culprit = repairs < kMaxRepairs ? culprit_of(root) : root;
      set_.mistake({"", place_of(culprit)}, "has a schema that nothing satisfies");
      rules_.add_alternative(culprit.rule, task_for({}, culprit.style).rule);
      finish_tasks();
    }
    target_.settled = rules_.size();
    return root.rule;
  }

 private:
  // The rule for the values that meet all the shapes.
  struct Task {
    Shapes shapes;
    Style style;
    Rule rule;
    std::vector<Task*> needs;  // of the required properties and items
  };

  static std::string place_of(const Task& task) { return task.shapes.empty() ? "#" : task.shapes[0]->place; }

  Task& task_for(const Shapes& shapes, Style style) {
    set_.work() += shapes.size() + 8;
    const auto [entry, added] = tasks_.try_emplace({shapes, style});
    if (added) {
      entry->second = {shapes, style, rules_.choice({})};
      pending_.push_back(&entry->second);
    }
    return entry->second;
  }

  Rule rule_for(const Shapes& shapes, Style style, bool needed) {
    Task& task = task_for(shapes, style);
    if (needed) current_->needs.push_back(&task);
    return task.rule;
  }

  // A queue rather than recursion: references can chain without limit, and what is cut at the limit is the deepest.
  void finish_tasks() {
    for (; !pending_.empty(); pending_.pop_front()) {
      current_ = pending_.front();
      rules_.add_alternative(current_->rule, build(*current_));
    }
    rules_.settle(target_.settled);
  }

  // The innermost of the values that an impossible one needs, and that are impossible too.
  Task& culprit_of(Task& root) const {
    std::set<const Task*> seen;
    for (Task* task = &root;;) {
      seen.insert(task);
      const auto found = std::find_if(task->needs.begin(), task->needs.end(), [&](const Task* need) {
        return !rules_[need->rule].possible && !seen.contains(need);
      });
      if (found == task->needs.end()) return *task;
      task = *found;
    }
  }

  Rule build(const Task& task) try {
    if (task.shapes.empty()) return task.style == Style::Value ? notation_.any_value() : build_case({}, task.style);
    std::vector<Rule> ways;
    for (const Shapes& shapes : cases_of(set_, task.shapes)) {
      if (rules_.size() > kMaxRules || set_.exhausted()) throw TooComplex();
      ways.push_back(build_case(shapes, task.style));
    }
    return rules_.choice(std::move(ways));
  } catch (const TooComplex&) {
    set_.cannot_enforce({"", place_of(task)}, "has a schema that is too complex");
    return task_for({}, task.style).rule;
  }

  // What may be written for a case. One that rests on a stand-in is reported here.
  Limits limits_of(const Shapes& shapes, unsigned types = kAnyType) {
    Limits limits = common_limits(set_, shapes);
    limits.types &= limits.implied_types & types;
    for (const Shape* shape : limits.types != 0 ? shapes : Shapes()) {
      if (shape->stands_for.keyword.empty()) continue;
      set_.cannot_enforce(shape->stands_for,
                          "rules out values in a way that cannot be followed while they are written");
    }
    return limits;
  }

  Rule build_case(const Shapes& shapes, Style style) {
    const Limits limits = limits_of(shapes, style == Style::TaggedMembers ? kObject : kAnyType);
    const auto allows = [&](unsigned type) { return (limits.types & type) != 0; };
    if (style == Style::TaggedMembers) {
      return allows(kObject) ? rules_.members(members(shapes, limits, true)) : rules_.choice({});
    }
    const bool raw = style == Style::TaggedValue && tags_->raw_strings;
    std::vector<Rule> ways = constants(limits.types);
    if (allows(kObject)) ways.push_back(notation_.object(members(shapes, limits, false)));
    if (allows(kArray)) ways.push_back(array(shapes, limits.item_count));
    if (allows(kNumber)) ways.push_back(rules_.number({limits.numbers, step_of(limits)}));
    if (allows(kString)) set_.work() += limits.strings.texts.size() * (limits.strings.length.min > 0 ? 8 : 1);
    if (allows(kString) && !raw) ways.push_back(notation_.string(limits.strings));
    const Rule value = rules_.choice(std::move(ways));
    if (style == Style::Value) return value;
    const Rule tagged = rules_.sequence({tags_->before_value, value, tags_->after_value});
    return allows(kString) && raw ? rules_.choice({raw_string(limits.strings), tagged}) : tagged;
  }

  static uint64_t step_of(const Limits& limits) {
    return (limits.types & kFraction) != 0 ? 0 : std::max<uint64_t>(limits.step, 1);
  }

  std::vector<Rule> constants(unsigned types) {
    std::vector<Rule> ways;
    if ((types & kNull) != 0) ways.push_back(notation_.null());
    if ((types & kTrue) != 0) ways.push_back(notation_.boolean(true));
    if ((types & kFalse) != 0) ways.push_back(notation_.boolean(false));
    return ways;
  }

  Rule raw_string(const Strings& strings) {
    if (strings.texts.unlimited() && strings.length == Count{}) return tags_->any_text;
    auto known = raw_texts_.find(strings.texts.identity());
    if (known == raw_texts_.end()) {
      known = raw_texts_.try_emplace(strings.texts.identity(), strings.texts, strings.texts & tags_->texts).first;
    }
    const Rule text = rules_.text({{known->second.second, strings.length}, {}});
    return rules_.sequence({tags_->before_text, text, tags_->after_text});
  }

  // The strings that any of the cases allows.
  Strings strings_of(const std::vector<Shapes>& cases) {
    Strings all{Language::of({})};
    for (const Shapes& shapes : cases) {
      const Limits limits = limits_of(shapes, kString);
      if (limits.types == 0) continue;
      if (cases.size() == 1) return limits.strings;
      all.texts = all.texts | (limits.strings.texts & texts_of_length(limits.strings.length, set_.work()));
      set_.work() += 8 * all.texts.size();
      if (set_.exhausted()) throw TooComplex();
    }
    return all;
  }

  Rule array(const Shapes& shapes, Count size) {
    size_t longest = 0;
    for (const Shape* shape : shapes) longest = std::max(longest, shape->prefix_items.size());
    const auto item_shapes = [&](size_t index) {
      Shapes applying;
      for (const Shape* shape : shapes) {
        Shape* item = index < shape->prefix_items.size() ? shape->prefix_items[index] : shape->other_items;
        if (item != nullptr) applying.push_back(item);
      }
      return applying;
    };
    const auto unique =
        std::find_if(shapes.begin(), shapes.end(), [](const Shape* shape) { return shape->unique_items; });
    if (unique != shapes.end() && size.max > 1) {
      if (const std::optional<Rule> rule = longest == 0 ? distinct_items(item_shapes(0), size) : std::nullopt)
        return *rule;
      set_.cannot_enforce({"uniqueItems", (*unique)->place}, "is for items other than strings or a few listed values");
    }
    std::vector<Rule> prefix(longest);
    for (size_t i = 0; i < longest; ++i) prefix[i] = rule_for(item_shapes(i), Style::Value, i < size.min);
    return notation_.array(prefix, rule_for(item_shapes(longest), Style::Value, longest < size.min), size);
  }

  // Strings are kept apart as an object's names are, and each other value is a listed member.
  std::optional<Rule> distinct_items(const Shapes& item, Count size) {
    const std::vector<Shapes> cases = cases_of(set_, item);
    unsigned types = 0;
    std::map<long double, uint64_t> numbers;  // each with the step that its spelling keeps to
    for (const Shapes& shapes : cases) {
      const Limits limits = limits_of(shapes);
      types |= limits.types;
      if ((limits.types & kNumber) == 0) continue;
      const uint64_t step = step_of(limits);
      for (const NumberRange& range : step > 0 ? multiples_in(limits.numbers, step) : limits.numbers) {
        if (range.high - range.low > static_cast<long double>(step) * kMaxDistinctNumbers) return std::nullopt;
        const auto last = static_cast<uint64_t>(step > 0 ? (range.high - range.low) / step : 0);
        for (uint64_t i = 0; i <= last; ++i) numbers.emplace(range.low + static_cast<long double>(i) * step, step);
        if (numbers.size() > kMaxDistinctNumbers) return std::nullopt;
      }
    }
    if ((types & (kArray | kObject)) != 0) return std::nullopt;
    Members items{.count = size};
    items.parts.push_back(notation_.distinct_string(strings_of(cases), 0, rules_.sequence({})));
    for (const Rule constant : constants(types)) items.parts.push_back({constant});
    for (const auto& [number, step] : numbers) items.parts.push_back({rules_.number({{{number, number}}, step})});
    return notation_.distinct_items(std::move(items));
  }

  // A list of properties is taken to be complete unless the schema asks for more.
  static bool allows_other_names(const Shapes& shapes, bool needs_more) {
    const auto lists = [](const Shape* shape) { return shape->lists_properties; };
    const auto mentions_others = [](const Shape* shape) {
      return shape->other_properties != nullptr || !shape->pattern_properties.empty();
    };
    return needs_more || std::none_of(shapes.begin(), shapes.end(), lists) ||
           std::any_of(shapes.begin(), shapes.end(), mentions_others);
  }

  Members members(const Shapes& shapes, const Limits& limits, bool tagged) {
    std::map<std::string, bool> listed;  // whether each is required
    Shapes name_shapes;
    for (const Shape* shape : shapes) {
      for (const auto& property : shape->properties) listed.try_emplace(property.first, false);
      for (const std::string& name : shape->required) listed[name] = true;
      if (shape->property_names != nullptr) name_shapes.push_back(shape->property_names);
    }
    Strings names = name_shapes.empty() ? Strings() : strings_of(cases_of(set_, name_shapes));

    Members result{.count = limits.property_count, .separator = tagged ? tags_->separator : 0};
    std::vector<std::u32string> listed_names;
    for (const auto& [name, required] : listed) {
      set_.work() += name.size() + shapes.size();
      const std::u32string& characters = listed_names.emplace_back(to_characters(name));
      const bool allowed = names.texts.contains(characters) && characters.size() >= names.length.min &&
                           characters.size() <= names.length.max;
      const Rule value =
          allowed ? rule_for(property_shapes(shapes, name), tagged ? Style::TaggedValue : Style::Value, required)
                  : rules_.choice({});
      const Rule member =
          tagged ? rules_.sequence({tags_->before_name, rules_.literal(name), value}) : notation_.member(name, value);
      result.parts.push_back({member, required});
    }
    const auto refuses_others = [](const Shape* shape) {
      return shape->other_properties != nullptr && shape->other_properties->types == 0 &&
             shape->pattern_properties.empty();
    };
    if (allows_other_names(shapes, result.count.min > listed.size()) &&
        std::none_of(shapes.begin(), shapes.end(), refuses_others)) {
      names.texts = (tagged ? names.texts & bare_names() : names.texts) - Language::of(std::move(listed_names));
      add_other_members(shapes, names, tagged, result);
    }
    return result;
  }

  // One part for each set of patterns that a name can match.
  void add_other_members(const Shapes& shapes, const Strings& names, bool tagged, Members& members) {
    struct NameClass {
      Language texts;
      std::set<const Language*> matched;
    };
    std::vector<NameClass> classes = {{names.texts}};
    for (const Shape* shape : shapes) {
      for (const auto& property : shape->pattern_properties) {
        const Language& pattern = property.first;
        for (size_t i = 0, count = classes.size(); i < count; ++i) {
          classes.push_back({classes[i].texts & pattern, classes[i].matched});
          classes.back().matched.insert(&pattern);
          classes[i].texts = classes[i].texts - pattern;
          set_.work() += 8 * (classes[i].texts.size() + classes.back().texts.size());
        }
        std::erase_if(classes, [](const NameClass& name_class) { return name_class.texts.empty(); });
        if (classes.size() > kMaxNameClasses || set_.exhausted()) throw TooComplex();
      }
    }
    for (const NameClass& name_class : classes) {
      set_.work() += 8 * name_class.texts.size();
      const auto matches = [&](const Language& pattern) { return name_class.matched.contains(&pattern); };
      const Rule value =
          rule_for(property_shapes(shapes, nullptr, matches), tagged ? Style::TaggedValue : Style::Value, false);
      const Strings these{name_class.texts, names.length};
      const size_t index = members.parts.size();
      members.parts.push_back(
          tagged ? named_part(rules_.sequence({tags_->before_name, rules_.name({these, {}}, index, value)}), these)
                 : notation_.other_member(these, index, value));
    }
  }

  SchemaTarget& target_;
  Rules& rules_ = target_.rules;
  const Form& form_;
  Notation& notation_;
  const MemberTags* tags_;
  ShapeSet set_;
  std::map<std::pair<Shapes, Style>, Task> tasks_;
  // Many properties may share one large enum. By its identity: the language, and those of its texts that can be raw.
  std::map<const void*, std::pair<Language, Language>> raw_texts_;
  std::deque<Task*> pending_;
  Task* current_ = nullptr;
};

}  // namespace

Rule compile_schema(SchemaTarget& target, const Form& form, Notation& notation) {
  return SchemaCompiler(target, form, notation).compile(SchemaCompiler::Style::Value);
}

Rule compile_tagged_members(SchemaTarget& target, const Form& form, const MemberTags& tags) {
  return SchemaCompiler(target, form, target.notation(Notation::Kind::Python), &tags)
      .compile(SchemaCompiler::Style::TaggedMembers);
}

}  // namespace sluice::grammar
