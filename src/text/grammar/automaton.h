#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/grammar/rules.h"

namespace sluice::grammar {

// A deterministic automaton over bytes, built as far as it is used. A state is the list of ways in which the text so
// far can go on, each a stack of unfinished rules. Stacks share their tails, and equal ones are the same object.
// Every state but kDead can be completed. What a state allows does not depend on what was built before it.
class Automaton {
 public:
  using State = int32_t;
  static constexpr State kDead = 0;

  // Keeps a reference to the rules, which are settled.
  Automaton(const Rules& rules, Rule root);

  State start() const { return start_; }
  State next(State state, uint8_t byte) {
    const State known = transitions_[static_cast<size_t>(state) * classes_ + class_of_[byte]];
    return known != kUnknown ? known : find_transition(state, byte);
  }
  State next(State state, std::string_view bytes);
  bool accepts(State state) const;

  // The state of this automaton that equals one of another for the same rules.
  State adopt(const Automaton& other, State state);

  // The ways to go on. Finding a transition takes time in proportion.
  size_t width(State state) const { return stacks_[state]->size(); }
  size_t memory_bytes() const;

 private:
  using Stack = int32_t;  // its top frame
  static constexpr Stack kEmpty = 0;
  static constexpr State kUnknown = -1;

  struct Frame {
    Rule rule;
    Stack below;
    // Bytes or parts done; a bit for each part of a Shuffle; characters << 8 | progress in a Through.
    uint64_t position;

    bool operator==(const Frame&) const = default;
  };
  struct FrameHash {
    size_t operator()(const Frame& frame) const;
  };

  void find_byte_classes();
  Stack push(Rule rule, Stack below, uint64_t position = 0);
  void expand(const Frame& frame, std::vector<Stack>& pending);
  void expand_through(const Frame& frame, std::vector<Stack>& pending);
  State close(std::vector<Stack> pending);
  State state_of(std::vector<Stack> ready);
  State find_transition(State state, uint8_t byte);

  const Rules& rules_;
  std::array<uint8_t, 256> class_of_{};  // no rule tells the bytes of a class apart
  size_t classes_ = 0;

  std::vector<Frame> frames_;
  std::unordered_map<Frame, Stack, FrameHash> stack_of_frame_;
  std::vector<uint32_t> last_closure_;  // by stack: the last call of close() that met it
  uint32_t closures_ = 0;

  std::map<std::vector<Stack>, State> state_of_stacks_;
  std::vector<const std::vector<Stack>*> stacks_;  // by state; each is empty, or has a Byte or a Literal on top
  std::vector<State> transitions_;                 // [state, class]
  size_t listed_stacks_ = 0;
  std::vector<Stack> last_moved_;  // many bytes in a row tend to move the same stacks
  State last_target_ = kDead;
  State start_ = kDead;
  bool warned_ = false;
};

}  // namespace sluice::grammar
