#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/characters.h"

namespace sluice::grammar {

// Thrown when an automaton, or the work of making it, would pass its limit.
struct TooComplex {};

// A regular set of texts, as a deterministic automaton over characters. Immutable, and cheap to copy.
class Language {
 public:
  using State = uint32_t;
  static constexpr State kStart = 0;

  struct Edge {
    char32_t first;
    char32_t last;
    State target;
  };
  struct Node {
    bool accepts = false;
    std::vector<Edge> edges;  // sorted, apart, and without surrogates
  };

  // Every text.
  Language();
  // Drops the edges that lead to no accepting state.
  explicit Language(std::vector<Node> nodes);
  static Language of(std::vector<std::u32string> texts);

  Language operator&(const Language& other) const;
  Language operator-(const Language& other) const;
  Language operator|(const Language& other) const { return Language() - ((Language() - *this) - other); }

  // Whether it was left as Language() made it. Another language may hold every text too.
  bool unlimited() const { return data_ == Language().data_; }
  // Its copies have the same, for as long as one of them lasts.
  const void* identity() const { return data_.get(); }
  bool empty() const { return !accepts(kStart) && edges(kStart).empty(); }
  bool contains(std::u32string_view text) const;

  size_t states() const { return data_->nodes.size(); }
  size_t size() const { return data_->size; }
  bool accepts(State state) const { return data_->nodes[state].accepts; }
  std::span<const Edge> edges(State state) const { return data_->nodes[state].edges; }
  // The edges that have a character of the interval.
  std::span<const Edge> edges(State state, Interval interval) const;
  // The fewest characters that lead to an accepting state.
  uint32_t distance(State state) const { return data_->distances[state]; }
  // Whether any run of plain characters may follow.
  bool is_open(State state) const { return data_->open[state]; }
  // The greatest distance of an open state.
  uint32_t open_distance() const { return data_->open_distance; }

 private:
  struct Data {
    std::vector<Node> nodes;
    std::vector<uint32_t> distances;
    std::vector<bool> open;
    uint32_t open_distance = 0;
    size_t size = 0;  // states and edges
  };

  static void trim(Data& data);
  static void find_open_states(Data& data);
  Language product(const Language& other, bool subtract) const;

  std::shared_ptr<const Data> data_;
};

}  // namespace sluice::grammar
