#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "text/grammar/rules.h"

namespace sluice::grammar {

// Gives equal values one number. The default value has the number 0.
template <class Value>
class Numbering {
 public:
  Numbering() { number({}); }

  uint32_t number(Value value) {
    const auto [entry, added] = numbers_.try_emplace(std::move(value), static_cast<uint32_t>(values_.size()));
    if (added) values_.push_back(&entry->first);
    return entry->second;
  }
  const Value& operator[](size_t number) const { return *values_[number]; }
  size_t size() const { return values_.size(); }

 private:
  std::map<Value, uint32_t> numbers_;
  std::vector<const Value*> values_;
};

// A deterministic automaton over bytes, built as far as it is used. A state is the list of ways in which the text so
// far can go on, each a stack of unfinished rules. Stacks share their tails, and equal ones are the same object.
// Every state but kDead can be completed. What a state allows does not depend on what was built before it.
//
// To keep names distinct a state must know them, but then each token of the vocabulary would lead to a state of its
// own. So `next`, which looks ahead for masks, forgets a name as soon as it differs from those taken, and allows no
// further name after it. `advance`, which follows the reply, forgets nothing.
class Automaton {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;

  // Keeps a reference to the rules, which are settled.
  Automaton(const Rules& rules, Rule root);

  State start() const { return start_; }
  State next(State state, uint8_t byte) {
    const State known = transitions_[static_cast<size_t>(state) * 256 + byte];
    return known != kUnknown ? known : find_transition(state, byte);
  }
  State advance(State state, std::string_view bytes);
  bool accepts(State state) const;
  // At least so many plain characters may follow, whichever they are.
  uint32_t plain_run(State state) const;

  // The state of this automaton that equals one of another for the same rules.
  State adopt(const Automaton& other, State state);

  // The ways to go on. Finding a transition takes time in proportion.
  size_t width(State state) const { return states_[state].size(); }
  size_t memory_bytes() const;

 private:
  using Stack = int32_t;  // its top frame
  static constexpr Stack kEmpty = 0;
  static constexpr State kUnknown = -1;

  struct Frame {
    Rule rule;
    Stack below;
    // Bytes or parts done, or the number of a Cursor. In Members, twice the number of the last Written, plus one after
    // a separator.
    uint32_t position;

    bool operator==(const Frame&) const = default;
  };
  struct FrameHash {
    size_t operator()(const Frame& frame) const;
  };
  // A link in the list of the members that an object has so far. The number 0 is the empty list.
  struct Written {
    uint32_t earlier = 0;
    uint32_t part = Count::kUnlimited;  // no part, so that the empty list differs from every link
    bool named = false;
    bool forgotten = false;
    std::u32string name;

    auto operator<=>(const Written&) const = default;
  };
  struct Taken {
    std::vector<std::u32string_view> names;  // sorted
    bool unknown = false;                    // one was forgotten
  };

  Stack push(Rule rule, Stack below, uint32_t position);
  uint32_t number_of(Cursor cursor);
  uint32_t number_of(Written written);
  const Taken& taken_before(const Frame& name) const;
  void enter(Rule rule, Stack below, std::vector<Stack>& pending);
  void expand(const Frame& frame, std::vector<Stack>& pending);
  void expand_name(const Frame& frame, std::vector<Stack>& pending);
  void expand_members(const Frame& frame, std::vector<Stack>& pending);
  std::optional<Stack> read(const Frame& frame, uint8_t byte, bool forgetful);
  State close(std::vector<Stack> pending);
  State state_of(std::vector<Stack> ready);
  State move(State state, uint8_t byte, bool forgetful);
  State find_transition(State state, uint8_t byte);
  uint32_t adopt_position(const Automaton& other, const Frame& frame, std::vector<uint32_t>& written_copies);

  const Rules& rules_;

  std::vector<Frame> frames_;
  std::unordered_map<Frame, Stack, FrameHash> stack_of_frame_;
  std::vector<uint32_t> last_closure_;  // by stack: the last call of close() that met it
  uint32_t closures_ = 0;

  Numbering<Cursor> cursors_;
  Numbering<Written> written_;
  mutable std::map<uint32_t, Taken> taken_;  // by the number of a Written
  mutable size_t listed_bytes_ = 0;          // of what the entries of all these tables point to

  Numbering<std::vector<Stack>> states_;  // each stack is empty, or has on top a rule that reads bytes
  std::vector<State> transitions_;        // [state, byte]
  std::vector<Stack> last_moved_;         // many bytes in a row tend to move the same stacks
  State last_target_ = kDead;
  State start_ = kDead;
  bool warned_ = false;
};

}  // namespace sluice::grammar
