#include "text/grammar/language.h"

#include <algorithm>
#include <map>
#include <utility>

namespace sluice::grammar {
namespace {

using Edge = Language::Edge;
using State = Language::State;

constexpr size_t kMaxProductEdges = 1 << 20;
constexpr State kOutside = Count::kUnlimited;

Language every_text() {
  const Characters all = Characters::all();
  Language::Node node{.accepts = true};
  for (const Interval& interval : all.intervals()) node.edges.push_back({interval.first, interval.last, 0});
  return Language({node});
}

// Calls `visit` with each part of the interval and the state that the edges give it, or kOutside.
template <class Visit>
void for_each_part(Interval interval, std::span<const Edge> edges, const Visit& visit) {
  char32_t next = interval.first;
  for (const Edge& edge : edges) {
    if (edge.first > next) visit(Interval{next, edge.first - 1}, kOutside);
    visit(Interval{std::max(next, edge.first), std::min(interval.last, edge.last)}, edge.target);
    next = edge.last + 1;
  }
  if (next <= interval.last) visit(Interval{next, interval.last}, kOutside);
}

std::span<const Edge> overlapping(std::span<const Edge> edges, Interval interval) {
  const auto begin =
      std::partition_point(edges.begin(), edges.end(), [&](const Edge& edge) { return edge.last < interval.first; });
  return {begin,
          std::partition_point(begin, edges.end(), [&](const Edge& edge) { return edge.first <= interval.last; })};
}

}  // namespace

Language::Language() {
  static const Language all = every_text();
  data_ = all.data_;
}

Language::Language(std::vector<Node> nodes) {
  Data data{.nodes = std::move(nodes)};
  trim(data);
  find_open_states(data);
  data_ = std::make_shared<const Data>(std::move(data));
}

void Language::trim(Data& data) {
  std::vector<std::vector<State>> sources(data.nodes.size());
  std::vector<State> reached;
  data.distances.assign(data.nodes.size(), Count::kUnlimited);
  for (State state = 0; state < data.nodes.size(); ++state) {
    for (const Edge& edge : data.nodes[state].edges) sources[edge.target].push_back(state);
    if (!data.nodes[state].accepts) continue;
    data.distances[state] = 0;
    reached.push_back(state);
  }
  for (size_t i = 0; i < reached.size(); ++i) {  // it grows
    for (const State source : sources[reached[i]]) {
      if (data.distances[source] != Count::kUnlimited) continue;
      data.distances[source] = data.distances[reached[i]] + 1;
      reached.push_back(source);
    }
  }
  for (Node& node : data.nodes) {
    std::vector<Edge> kept;
    for (const Edge& edge : node.edges) {
      if (data.distances[edge.target] == Count::kUnlimited) continue;
      if (!kept.empty() && kept.back().target == edge.target && kept.back().last + 1 == edge.first) {
        kept.back().last = edge.last;
      } else {
        kept.push_back(edge);
      }
    }
    data.size += kept.size() + 1;
    node.edges = std::move(kept);
  }
}

// A state is closed if a plain character has no edge there, or leads to a closed state.
void Language::find_open_states(Data& data) {
  std::vector<std::vector<State>> sources(data.nodes.size());
  std::vector<State> closed;
  data.open.assign(data.nodes.size(), true);
  const auto close = [&](State state) {
    if (data.open[state]) closed.push_back(state);
    data.open[state] = false;
  };
  for (State state = 0; state < data.nodes.size(); ++state) {
    for (const Interval& plain : plain_characters().intervals()) {
      if (!data.open[state]) break;
      for_each_part(plain, overlapping(data.nodes[state].edges, plain), [&](Interval /*part*/, State target) {
        if (target == kOutside) return close(state);
        sources[target].push_back(state);
      });
    }
  }
  while (!closed.empty()) {
    const State state = closed.back();
    closed.pop_back();
    for (const State source : sources[state]) close(source);
  }
  for (State state = 0; state < data.nodes.size(); ++state) {
    if (data.open[state]) data.open_distance = std::max(data.open_distance, data.distances[state]);
  }
}

Language Language::of(std::vector<std::u32string> texts) {
  std::sort(texts.begin(), texts.end());
  std::vector<Node> nodes(1);
  for (const std::u32string& text : texts) {
    State state = kStart;
    for (const char32_t c : text) {
      if (nodes[state].edges.empty() || nodes[state].edges.back().first != c) {
        nodes[state].edges.push_back({c, c, static_cast<State>(nodes.size())});
        nodes.emplace_back();
      }
      state = nodes[state].edges.back().target;
    }
    nodes[state].accepts = true;
  }
  return Language(std::move(nodes));
}

Language Language::operator&(const Language& other) const {
  if (other.unlimited() || data_ == other.data_) return *this;
  return unlimited() ? other : product(other, false);
}

Language Language::operator-(const Language& other) const { return other.empty() ? *this : product(other, true); }

// Runs both automata at once. In a difference the other one may have died, and is then at kOutside.
Language Language::product(const Language& other, bool subtract) const {
  std::vector<std::pair<State, State>> pairs = {{kStart, kStart}};
  std::map<std::pair<State, State>, State> state_of_pair = {{pairs[0], kStart}};
  std::vector<Node> nodes;
  size_t edge_count = 0;
  while (nodes.size() < pairs.size()) {
    const auto [ours, theirs] = pairs[nodes.size()];
    Node& node = nodes.emplace_back();
    node.accepts = accepts(ours) && (theirs != kOutside && other.accepts(theirs)) != subtract;
    for (const Edge& edge : edges(ours)) {
      const Interval interval{edge.first, edge.last};
      const std::span<const Edge> beside = theirs == kOutside ? std::span<const Edge>() : other.edges(theirs, interval);
      for_each_part(interval, beside, [&](Interval part, State target) {
        if (++edge_count > kMaxProductEdges) throw TooComplex();
        if (target == kOutside && !subtract) return;
        const auto [entry, added] = state_of_pair.try_emplace({edge.target, target}, static_cast<State>(pairs.size()));
        if (added) pairs.push_back(entry->first);
        node.edges.push_back({part.first, part.last, entry->second});
      });
    }
  }
  return Language(std::move(nodes));
}

std::span<const Edge> Language::edges(State state, Interval interval) const {
  return overlapping(edges(state), interval);
}

bool Language::contains(std::u32string_view text) const {
  State state = kStart;
  for (const char32_t c : text) {
    const std::span<const Edge> found = edges(state, {c, c});
    if (found.empty()) return false;
    state = found[0].target;
  }
  return accepts(state);
}

}  // namespace sluice::grammar
