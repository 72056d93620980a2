#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "text/grammar/numbers.h"
#include "text/grammar/text_scanner.h"

namespace sluice::grammar {

using Rule = int32_t;

// What an object, or an array of distinct items, may hold: parts in any order, with a separator between two.
struct Members {
  struct Part {
    Rule rule;
    bool required = false;
    // A listed part comes at most once. Another begins with a Name, and may come once for each name that there is.
    bool listed = true;
    uint32_t capacity = 1;
  };

  std::vector<Part> parts;
  Count count;
  Rule separator = 0;
};

struct Node {
  // The first four read bytes.
  enum class Kind : uint8_t {
    Literal,   // a string, which is not empty
    Number,    // what a NumberScanner allows
    Text,      // what a TextScanner allows
    Name,      // a Text that no earlier member has, then the one part; it is the last of its member's rule
    Sequence,  // all the parts
    Choice,    // one of them
    Repeat,    // the one part, `count` times
    Members,
  };

  Kind kind;
  bool possible = false;  // whether any finite text matches; set by Rules::settle
  Count count;
  uint32_t member = 0;  // of a Name: the index of its part in the Members
  std::vector<Rule> parts;
  std::variant<std::string, NumberScanner, TextScanner, Members> detail;
};

// A grammar over bytes. Repetitions are counted while matching, so their size does not depend on their bounds.
class Rules {
 public:
  Rule literal(std::string_view text);
  Rule one_of(const std::vector<std::string>& texts);
  Rule number(NumberScanner scanner) { return add({.kind = Node::Kind::Number, .detail = std::move(scanner)}); }
  Rule text(TextScanner scanner) { return add({.kind = Node::Kind::Text, .detail = std::move(scanner)}); }
  Rule name(TextScanner scanner, size_t member, Rule rest);
  Rule members(Members members);
  Rule sequence(std::vector<Rule> parts) { return add({.kind = Node::Kind::Sequence, .parts = std::move(parts)}); }
  Rule choice(std::vector<Rule> parts) { return add({.kind = Node::Kind::Choice, .parts = std::move(parts)}); }
  Rule repeat(Rule part, Count count = {}) {
    return add({.kind = Node::Kind::Repeat, .count = count, .parts = {part}});
  }
  Rule optional(Rule part) { return repeat(part, {0, 1}); }

  // A rule may refer to itself through a choice that is made empty and filled later.
  void add_alternative(Rule choice, Rule alternative) { nodes_[choice].parts.push_back(alternative); }
  // Finds which of the rules from `first` on are possible. Those before it are settled, and have not changed since.
  void settle(Rule first = 0);

  const Node& operator[](Rule rule) const { return nodes_[rule]; }
  Rule size() const { return static_cast<Rule>(nodes_.size()); }

 private:
  Rule add(Node node);
  bool is_possible(const Node& node) const;

  std::vector<Node> nodes_;
};

}  // namespace sluice::grammar
