#include "text/grammar/automaton.h"

#include <algorithm>

#include "base/log.h"

namespace sluice::grammar {
namespace {

using NodeKind = Node::Kind;

// An ambiguous schema can double its readings at every level of nesting. Past this many steps the later readings are
// dropped, which narrows what may be written but never admits anything wrong.
constexpr int kMaxClosureSteps = 32768;

bool reads_bytes(const Node& node) { return node.kind <= NodeKind::Name; }

}  // namespace

size_t Automaton::FrameHash::operator()(const Frame& frame) const {
  return (frame.rule * 0x9e3779b97f4a7c15U + frame.below) * 0xc2b2ae3d27d4eb4fU + frame.position;
}

Automaton::Automaton(const Rules& rules, Rule root)
    : rules_(rules), frames_(1), last_closure_(1), transitions_(256, kDead) {
  std::vector<Stack> pending;
  enter(root, kEmpty, pending);
  start_ = close(std::move(pending));
}

Automaton::Stack Automaton::push(Rule rule, Stack below, uint32_t position) {
  const auto [entry, added] = stack_of_frame_.try_emplace({rule, below, position}, static_cast<Stack>(frames_.size()));
  if (added) {
    frames_.push_back(entry->first);
    last_closure_.push_back(0);
  }
  return entry->second;
}

uint32_t Automaton::number_of(Cursor cursor) {
  listed_bytes_ += cursor.text.size() * sizeof(char32_t);
  return cursors_.number(std::move(cursor));
}

uint32_t Automaton::number_of(Written written) {
  listed_bytes_ += written.name.size() * sizeof(char32_t);
  return written_.number(std::move(written));
}

// Below a Name's frame lies that of its Members.
const Automaton::Taken& Automaton::taken_before(const Frame& name) const {
  const auto [entry, added] = taken_.try_emplace(frames_[name.below].position / 2);
  Taken& taken = entry->second;
  if (!added) return taken;
  for (uint32_t at = entry->first; at != 0; at = written_[at].earlier) {
    if (written_[at].named) taken.names.emplace_back(written_[at].name);
    taken.unknown = taken.unknown || written_[at].forgotten;
  }
  std::sort(taken.names.begin(), taken.names.end());
  listed_bytes_ += taken.names.capacity() * sizeof(std::u32string_view);
  return taken;
}

void Automaton::enter(Rule rule, Stack below, std::vector<Stack>& pending) {
  if (!rules_[rule].possible) return;
  pending.push_back(push(rule, below, rules_[rule].kind == NodeKind::Name ? number_of(Cursor{.knows_text = true}) : 0));
}

// Adds the stacks that the frame turns into without reading a byte.
void Automaton::expand(const Frame& frame, std::vector<Stack>& pending) {
  const Node& node = rules_[frame.rule];
  const uint32_t done = frame.position;
  const auto resume_at = [&](uint32_t position) { return push(frame.rule, frame.below, position); };
  switch (node.kind) {
    case NodeKind::Literal: return;
    case NodeKind::Number:
      if (std::get<NumberScanner>(node.detail).allows(cursors_[done].pending)) pending.push_back(frame.below);
      return;
    case NodeKind::Text:
      if (std::get<TextScanner>(node.detail).may_end(cursors_[done], {})) pending.push_back(frame.below);
      return;
    case NodeKind::Name: return expand_name(frame, pending);
    case NodeKind::Sequence:
      if (node.parts.empty()) return pending.push_back(frame.below);
      return enter(node.parts[done], done + 1 == node.parts.size() ? frame.below : resume_at(done + 1), pending);
    case NodeKind::Choice:
      for (const Rule part : node.parts) enter(part, frame.below, pending);
      return;
    case NodeKind::Repeat:
      if (done >= node.count.min) pending.push_back(frame.below);  // first, so that the limit keeps the way out
      if (done < node.count.max) {
        const bool counts = node.count.max != Count::kUnlimited || done < node.count.min;
        enter(node.parts[0], resume_at(counts ? done + 1 : done), pending);
      }
      return;
    case NodeKind::Members: return expand_members(frame, pending);
  }
}

void Automaton::expand_name(const Frame& frame, std::vector<Stack>& pending) {
  const Node& node = rules_[frame.rule];
  const Cursor& cursor = cursors_[frame.position];
  const Taken& taken = taken_before(frame);
  if (taken.unknown || !std::get<TextScanner>(node.detail).may_end(cursor, taken.names)) return;
  const Frame members = frames_[frame.below];
  const uint32_t written = number_of(Written{members.position / 2, node.member, true, !cursor.knows_text, cursor.text});
  enter(node.parts[0], push(members.rule, members.below, 2 * written), pending);
}

void Automaton::expand_members(const Frame& frame, std::vector<Stack>& pending) {
  const auto& members = std::get<Members>(rules_[frame.rule].detail);
  const uint32_t written = frame.position / 2;
  const bool separated = frame.position % 2 == 1;
  std::vector<uint32_t> uses(members.parts.size());
  uint32_t count = 0;
  for (uint32_t at = written; at != 0; at = written_[at].earlier, ++count) ++uses[written_[at].part];
  uint32_t missing = 0;
  for (size_t i = 0; i < uses.size(); ++i) missing += members.parts[i].required && uses[i] == 0 ? 1 : 0;

  if (!separated && missing == 0 && count >= members.count.min) pending.push_back(frame.below);
  for (uint32_t i = 0; i < uses.size(); ++i) {
    const Members::Part& part = members.parts[i];
    const bool has_room = part.required || count + missing < members.count.max;
    if (!has_room || uses[i] == part.capacity || !rules_[part.rule].possible) continue;
    if (count > 0 && !separated) {
      return enter(members.separator, push(frame.rule, frame.below, frame.position + 1), pending);
    }
    const uint32_t after = part.listed ? number_of(Written{written, i}) : written;
    enter(part.rule, push(frame.rule, frame.below, 2 * after), pending);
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
    if (stack == kEmpty || reads_bytes(rules_[frame.rule])) ready.push_back(stack);
    if (stack == kEmpty) continue;
    const auto before = std::ssize(pending);
    expand(frame, pending);
    std::reverse(pending.begin() + before, pending.end());
  }
  if (!pending.empty() && !std::exchange(warned_, true)) {
    log::warn("a schema has too many readings at once; some of the outputs that it allows are ruled out");
  }
  return state_of(std::move(ready));
}

Automaton::State Automaton::state_of(std::vector<Stack> ready) {
  const size_t known = states_.size();
  const uint32_t state = states_.number(std::move(ready));
  if (state == known) {
    listed_bytes_ += states_[state].capacity() * sizeof(Stack);
    transitions_.resize(transitions_.size() + 256, kUnknown);
  }
  return static_cast<State>(state);
}

// The stack after the frame on its top has read the byte, if it can.
std::optional<Automaton::Stack> Automaton::read(const Frame& frame, uint8_t byte, bool forgetful) {
  const Node& node = rules_[frame.rule];
  if (node.kind == NodeKind::Literal) {
    const auto& text = std::get<std::string>(node.detail);
    if (static_cast<uint8_t>(text[frame.position]) != byte) return std::nullopt;
    return frame.position + 1 == text.size() ? frame.below : push(frame.rule, frame.below, frame.position + 1);
  }
  if (node.kind == NodeKind::Number && (byte < '+' || byte > 'e')) return std::nullopt;
  Cursor cursor = cursors_[frame.position];
  if (node.kind == NodeKind::Number) {
    cursor.pending += static_cast<char>(byte);
    if (!std::get<NumberScanner>(node.detail).may_begin(cursor.pending)) return std::nullopt;
  } else {
    const Taken none;
    const Taken& taken = node.kind == NodeKind::Name ? taken_before(frame) : none;
    const auto forget = [&] {
      if (!forgetful || any_starts_with(taken.names, cursor.text)) return;
      cursor.knows_text = false;
      cursor.text.clear();
    };
    forget();
    if (taken.unknown || !std::get<TextScanner>(node.detail).step(cursor, byte, taken.names)) return std::nullopt;
    forget();
  }
  return push(frame.rule, frame.below, number_of(std::move(cursor)));
}

Automaton::State Automaton::move(State state, uint8_t byte, bool forgetful) {
  std::vector<Stack> moved;
  for (const Stack stack : states_[state]) {
    if (stack == kEmpty) continue;
    const Frame frame = frames_[stack];
    if (const std::optional<Stack> after = read(frame, byte, forgetful)) moved.push_back(*after);
  }
  if (moved.empty()) return kDead;
  if (moved != last_moved_) {
    last_moved_ = moved;
    last_target_ = close(std::move(moved));
  }
  return last_target_;
}

Automaton::State Automaton::find_transition(State state, uint8_t byte) {
  const State target = move(state, byte, true);
  return transitions_[static_cast<size_t>(state) * 256 + byte] = target;
}

Automaton::State Automaton::advance(State state, std::string_view bytes) {
  const auto is_name = [&](Stack stack) {
    return stack != kEmpty && rules_[frames_[stack].rule].kind == NodeKind::Name;
  };
  for (const uint8_t byte : bytes) {
    const bool in_name = std::any_of(states_[state].begin(), states_[state].end(), is_name);
    state = in_name ? move(state, byte, false) : next(state, byte);
  }
  return state;
}

bool Automaton::accepts(State state) const {
  return std::find(states_[state].begin(), states_[state].end(), kEmpty) != states_[state].end();
}

uint32_t Automaton::plain_run(State state) const {
  uint32_t run = 0;
  for (const Stack stack : states_[state]) {
    if (stack == kEmpty) continue;
    if (const auto* scanner = std::get_if<TextScanner>(&rules_[frames_[stack].rule].detail)) {
      run = std::max(run, scanner->plain_run(cursors_[frames_[stack].position]));
    }
  }
  return run;
}

// `written_copies` has, for each Written of the other automaton, its number here, or 0 if it has none yet.
uint32_t Automaton::adopt_position(const Automaton& other, const Frame& frame, std::vector<uint32_t>& written_copies) {
  const Node& node = rules_[frame.rule];
  if (reads_bytes(node) && node.kind != NodeKind::Literal) return number_of(other.cursors_[frame.position]);
  if (node.kind != NodeKind::Members) return frame.position;
  std::vector<uint32_t> missing;
  for (uint32_t at = frame.position / 2; at != 0 && written_copies[at] == 0; at = other.written_[at].earlier) {
    missing.push_back(at);
  }
  for (; !missing.empty(); missing.pop_back()) {
    Written written = other.written_[missing.back()];
    written.earlier = written_copies[written.earlier];
    written_copies[missing.back()] = number_of(std::move(written));
  }
  return 2 * written_copies[frame.position / 2] + frame.position % 2;
}

Automaton::State Automaton::adopt(const Automaton& other, State state) {
  std::unordered_map<Stack, Stack> copies = {{kEmpty, kEmpty}};
  std::vector<uint32_t> written_copies(other.written_.size());
  std::vector<Stack> missing;
  std::vector<Stack> ready = other.states_[state];
  for (Stack& stack : ready) {
    for (Stack at = stack; !copies.contains(at); at = other.frames_[at].below) missing.push_back(at);
    for (; !missing.empty(); missing.pop_back()) {
      const Frame& frame = other.frames_[missing.back()];
      copies[missing.back()] = push(frame.rule, copies[frame.below], adopt_position(other, frame, written_copies));
    }
    stack = copies[stack];
  }
  return state_of(std::move(ready));
}

size_t Automaton::memory_bytes() const {
  constexpr size_t kEntryBytes = 100;  // about, with the allocator's share
  return (frames_.size() + states_.size() + cursors_.size() + written_.size()) * kEntryBytes +
         transitions_.size() * sizeof(State) + listed_bytes_;
}

}  // namespace sluice::grammar
