#include "text/grammar/automaton.h"

#include <algorithm>
#include <bit>
#include <bitset>
#include <utility>

#include "base/log.h"

namespace sluice::grammar {
namespace {

// An ambiguous schema can double its readings at every level of nesting. Past this many steps the later readings are
// dropped, which narrows what may be written but never admits anything wrong.
constexpr int kMaxClosureSteps = 8192;

}  // namespace

size_t Automaton::FrameHash::operator()(const Frame& frame) const {
  return (frame.rule * 0x9e3779b97f4a7c15U + frame.below) * 0xc2b2ae3d27d4eb4fU + frame.position;
}

Automaton::Automaton(const Rules& rules, Rule root) : rules_(rules), frames_(1), last_closure_(1) {
  find_byte_classes();
  close({});
  if (rules[root].possible) start_ = close({push(root, kEmpty)});
}

void Automaton::find_byte_classes() {
  std::bitset<257> starts_class;
  for (Rule rule = 0; rule < rules_.size(); ++rule) {
    const Node& node = rules_[rule];
    if (node.kind == Node::Kind::Byte) starts_class.set(node.count.min).set(node.count.max + 1);
    if (node.kind != Node::Kind::Literal) continue;
    for (const uint8_t byte : node.text) starts_class.set(byte).set(byte + 1);
  }
  for (int byte = 1; byte < 256; ++byte) class_of_[byte] = class_of_[byte - 1] + (starts_class[byte] ? 1 : 0);
  classes_ = class_of_.back() + 1;
}

Automaton::Stack Automaton::push(Rule rule, Stack below, uint64_t position) {
  const auto [entry, added] = stack_of_frame_.try_emplace({rule, below, position}, static_cast<Stack>(frames_.size()));
  if (added) {
    frames_.push_back(entry->first);
    last_closure_.push_back(0);
  }
  return entry->second;
}

// Adds the stacks that the frame turns into without reading a byte.
void Automaton::expand(const Frame& frame, std::vector<Stack>& pending) {
  const Node& node = rules_[frame.rule];
  const uint64_t done = frame.position;
  const auto enter = [&](Rule part, Stack below) {
    if (rules_[part].possible) pending.push_back(push(part, below));
  };
  const auto resume_at = [&](uint64_t position) { return push(frame.rule, frame.below, position); };
  switch (node.kind) {
    case Node::Kind::Sequence:
      if (node.parts.empty()) return pending.push_back(frame.below);
      return enter(node.parts[done], done + 1 == node.parts.size() ? frame.below : resume_at(done + 1));
    case Node::Kind::Choice:
      for (const Rule part : node.parts) enter(part, frame.below);
      return;
    case Node::Kind::Repeat:
      if (done >= node.count.min) pending.push_back(frame.below);  // first, so that the limit keeps the way out
      if (done < node.count.max) {
        const bool counts = node.count.max != Count::kUnlimited || done < node.count.min;
        enter(node.parts[0], resume_at(counts ? done + 1 : done));
      }
      return;
    case Node::Kind::Shuffle:
      for (size_t i = 0; i < node.parts.size(); ++i) {
        if ((done >> i & 1) == 0) enter(node.parts[i], resume_at(done | uint64_t{1} << i));
      }
      if (std::cmp_greater_equal(std::countr_one(done), node.count.min)) pending.push_back(frame.below);
      return;
    default: return expand_through(frame, pending);
  }
}

void Automaton::expand_through(const Frame& frame, std::vector<Stack>& pending) {
  const Node& node = rules_[frame.rule];
  const size_t classes = node.parts.size();
  const uint64_t terminator = node.text.size() / classes;
  const uint64_t seen = frame.position & 0xff;
  for (size_t i = 0; i < classes; ++i) {
    const uint64_t progress = static_cast<uint8_t>(node.text[seen * classes + i]);
    uint64_t characters = (frame.position >> 8) + seen + 1 - progress;  // that cannot be the terminator's
    // A text that is too short may not get far into its terminator, from where there might be no way on.
    const bool too_early = characters < node.count.min && progress > std::min<uint64_t>(1, terminator - 1);
    if (too_early || characters > node.count.max) continue;
    if (node.count.max == Count::kUnlimited) characters = std::min<uint64_t>(characters, node.count.min);
    const Stack after =
        progress == terminator ? frame.below : push(frame.rule, frame.below, characters << 8 | progress);
    pending.push_back(push(node.parts[i], after));
  }
}

// Depth first, and the result is left in that order: sorting by id would let history decide what the limit drops.
Automaton::State Automaton::close(std::vector<Stack> pending) {
  std::reverse(pending.begin(), pending.end());
  std::vector<Stack> ready;
  ++closures_;
  for (int steps = 0; !pending.empty() && steps < kMaxClosureSteps; ++steps) {
    const Stack stack = pending.back();
    pending.pop_back();
    if (std::exchange(last_closure_[stack], closures_) == closures_) continue;
    const Frame frame = frames_[stack];
    if (stack == kEmpty || rules_[frame.rule].kind <= Node::Kind::Literal) {
      ready.push_back(stack);
    } else {
      const auto before = std::ssize(pending);
      expand(frame, pending);
      std::reverse(pending.begin() + before, pending.end());
    }
  }
  if (!pending.empty() && !std::exchange(warned_, true)) {
    log::warn("a schema has too many readings at once; some of the outputs that it allows are ruled out");
  }
  return state_of(std::move(ready));
}

Automaton::State Automaton::state_of(std::vector<Stack> ready) {
  const auto [entry, added] = state_of_stacks_.try_emplace(std::move(ready), static_cast<State>(stacks_.size()));
  if (added) {
    stacks_.push_back(&entry->first);
    listed_stacks_ += entry->first.capacity();
    transitions_.resize(transitions_.size() + classes_, kUnknown);
  }
  return entry->second;
}

Automaton::State Automaton::find_transition(State state, uint8_t byte) {
  std::vector<Stack> moved;
  for (const Stack stack : *stacks_[state]) {
    if (stack == kEmpty) continue;
    const Frame frame = frames_[stack];
    const Node& node = rules_[frame.rule];
    if (node.kind == Node::Kind::Byte) {
      if (node.count.min <= byte && byte <= node.count.max) moved.push_back(frame.below);
    } else if (static_cast<uint8_t>(node.text[frame.position]) == byte) {
      const bool last = frame.position + 1 == node.text.size();
      moved.push_back(last ? frame.below : push(frame.rule, frame.below, frame.position + 1));
    }
  }
  if (moved != last_moved_) {
    last_moved_ = moved;
    last_target_ = moved.empty() ? kDead : close(std::move(moved));
  }
  return transitions_[static_cast<size_t>(state) * classes_ + class_of_[byte]] = last_target_;
}

Automaton::State Automaton::adopt(const Automaton& other, State state) {
  std::unordered_map<Stack, Stack> copies = {{kEmpty, kEmpty}};
  std::vector<Stack> missing;
  std::vector<Stack> ready = *other.stacks_[state];
  for (Stack& stack : ready) {
    for (Stack at = stack; !copies.contains(at); at = other.frames_[at].below) missing.push_back(at);
    for (; !missing.empty(); missing.pop_back()) {
      const Frame& frame = other.frames_[missing.back()];
      copies[missing.back()] = push(frame.rule, copies[frame.below], frame.position);
    }
    stack = copies[stack];
  }
  return state_of(std::move(ready));
}

Automaton::State Automaton::next(State state, std::string_view bytes) {
  for (const uint8_t byte : bytes) state = next(state, byte);
  return state;
}

bool Automaton::accepts(State state) const {
  return std::find(stacks_[state]->begin(), stacks_[state]->end(), kEmpty) != stacks_[state]->end();
}

size_t Automaton::memory_bytes() const {
  constexpr size_t kEntryBytes = 80;  // about, with the allocator's share
  return (frames_.size() + stacks_.size()) * kEntryBytes + (transitions_.size() + listed_stacks_) * sizeof(State);
}

}  // namespace sluice::grammar
