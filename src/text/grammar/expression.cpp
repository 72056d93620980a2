// Thompson's construction, and then the subset construction.

#include "text/grammar/expression.h"

#include <algorithm>
#include <map>
#include <utility>

#include "base/utf8.h"

namespace sluice::grammar {
namespace {

using Kind = Expression::Kind;

constexpr size_t kMaxSteps = 2'000'000;
constexpr size_t kStepsOfPlace = 16;

Expression repeated_character(Count times) {
  return {.kind = Kind::Repeat, .parts = {{.kind = Kind::Character, .characters = Characters::all()}}, .times = times};
}

class Determinizer {
 public:
  explicit Determinizer(size_t& work) : work_(work), limit_(work + kMaxSteps) {}

  Language run(const Expression& expression) {
    const Expression anything = repeated_character({});
    const Expression& any = anything.parts[0];
    // Once there is a match, any text may follow.
    add({Kind::Character, {kMatched}, &any.characters});
    subsets_.push_back(closure({build(anything, build(expression, kMatched))}, true, false));
    std::vector<Language::Node> nodes;
    while (nodes.size() < subsets_.size()) {
      const Subset subset = subsets_[nodes.size()];
      const bool accepts = closure(subset, nodes.empty(), true) == Subset{kMatched};
      nodes.push_back({accepts, edges_of(subset)});
    }
    return Language(std::move(nodes));
  }

 private:
  using Subset = std::vector<uint32_t>;
  static constexpr uint32_t kMatched = 0;

  // A state of the nondeterministic automaton. A Choice goes to all of `next` without reading.
  struct Place {
    Kind kind;
    Subset next;
    const Characters* characters = nullptr;
    size_t last_closure = 0;
  };

  void spend(size_t steps) {
    work_ += steps;
    if (work_ > limit_) throw TooComplex();
  }

  uint32_t add(Place place) {
    places_.push_back(std::move(place));
    return static_cast<uint32_t>(places_.size() - 1);
  }

  // The place from which a match of the expression leads to `next`.
  uint32_t build(const Expression& expression, uint32_t next) {
    spend(kStepsOfPlace);
    switch (expression.kind) {
      case Kind::Sequence:
        for (auto part = expression.parts.rbegin(); part != expression.parts.rend(); ++part) next = build(*part, next);
        return next;
      case Kind::Choice: {
        Subset ways;
        for (const Expression& part : expression.parts) ways.push_back(build(part, next));
        return add({Kind::Choice, ways});
      }
      case Kind::Repeat: return build_repeat(expression.parts[0], expression.times, next);
      default: return add({expression.kind, {next}, &expression.characters});
    }
  }

  uint32_t build_repeat(const Expression& part, Count times, uint32_t next) {
    uint32_t first = next;
    if (times.max == Count::kUnlimited) {
      first = add({Kind::Choice, {next}});
      const uint32_t again = build(part, first);
      places_[first].next.push_back(again);
    } else {
      for (uint32_t i = times.min; i < times.max; ++i) first = add({Kind::Choice, {build(part, first), next}});
    }
    for (uint32_t i = 0; i < times.min; ++i) first = build(part, first);
    return first;
  }

  Subset closure(Subset pending, bool at_start, bool at_end) {
    Subset reached;
    ++closures_;
    while (!pending.empty()) {
      const uint32_t index = pending.back();
      pending.pop_back();
      if (index == kMatched) return {kMatched};
      Place& place = places_[index];
      if (std::exchange(place.last_closure, closures_) == closures_) continue;
      spend(1);
      if (place.kind == Kind::Character || (place.kind == Kind::End && !at_end)) {
        reached.push_back(index);
      } else if (place.kind != Kind::Start || at_start) {
        pending.insert(pending.end(), place.next.begin(), place.next.end());
      }
    }
    std::sort(reached.begin(), reached.end());
    return reached;
  }

  std::vector<Language::Edge> edges_of(Subset subset) {
    std::erase_if(subset, [&](uint32_t index) { return places_[index].kind != Kind::Character; });
    std::vector<char32_t> cuts;
    for (const uint32_t index : subset) {
      for (const Interval& interval : places_[index].characters->intervals()) {
        cuts.push_back(interval.first);
        cuts.push_back(interval.last + 1);
      }
    }
    spend(cuts.size());
    std::sort(cuts.begin(), cuts.end());
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

    std::vector<Language::Edge> edges;
    for (size_t i = 0; i + 1 < cuts.size(); ++i) {
      Subset moved;
      spend(subset.size());
      for (const uint32_t index : subset) {
        if (places_[index].characters->contains(cuts[i])) moved.push_back(places_[index].next[0]);
      }
      if (moved.empty()) continue;
      const auto [entry, added] =
          state_of_subset_.try_emplace(closure(moved, false, false), static_cast<Language::State>(subsets_.size()));
      if (added) subsets_.push_back(entry->first);
      edges.push_back({cuts[i], cuts[i + 1] - 1, entry->second});
    }
    return edges;
  }

  size_t& work_;
  const size_t limit_;
  size_t closures_ = 0;
  std::vector<Place> places_;
  std::vector<Subset> subsets_;  // by state
  std::map<Subset, Language::State> state_of_subset_;
};

}  // namespace

Language texts_matching(const Expression& expression, size_t& work) { return Determinizer(work).run(expression); }

Language texts_without(const std::vector<std::string>& parts) {
  Expression any_part{.kind = Kind::Choice};
  for (const std::string& part : parts) {
    if (valid_utf8_prefix(part) < part.size()) continue;
    Expression& text = any_part.parts.emplace_back();
    for (const char32_t c : to_characters(part))
      text.parts.push_back({.kind = Kind::Character, .characters = {{c, c}}});
  }
  size_t work = 0;
  return Language() - texts_matching(any_part, work);
}

Language texts_of_length(Count length, size_t& work) {
  if (length == Count{}) return {};
  if (length.empty()) return Language::of({});
  return texts_matching({.parts = {{.kind = Kind::Start}, repeated_character(length), {.kind = Kind::End}}}, work);
}

}  // namespace sluice::grammar
