#include "text/grammar/grammar.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "base/error.h"
#include "base/log.h"
#include "text/grammar/schema.h"
#include "text/grammar/token_trie.h"

namespace sluice::grammar {
namespace {

constexpr size_t kCachedGrammars = 16;
constexpr size_t kExploredBytes = 16 << 20;  // of one grammar, beyond what a reply's own nesting needs

// Also collects the form's own texts, in which control tokens may be spelled.
Rule compile_form(SchemaTarget& target, const Form& form, std::string& spelled) {
  Rules& rules = target.rules;
  const std::vector<std::string>& texts = form.texts;
  const bool has_schema =
      form.kind == Form::Kind::Json || form.kind == Form::Kind::RawJson || form.kind == Form::Kind::TaggedMembers;
  for (size_t i = has_schema ? 1 : 0; i < texts.size(); ++i) spelled += texts[i] + '\0';
  std::vector<Rule> parts(form.parts.size());
  for (size_t i = 0; i < parts.size(); ++i) parts[i] = compile_form(target, form.parts[i], spelled);
  switch (form.kind) {
    case Form::Kind::Literal: return rules.literal(texts[0]);
    case Form::Kind::Json: return compile_schema(target, texts[0]);
    case Form::Kind::RawJson: return compile_raw_schema(target, texts[0], texts[1]);
    case Form::Kind::TaggedMembers: return compile_tagged_members(target, texts[0], {texts[1], texts[2], texts[3]});
    case Form::Kind::TextThrough: return rules.through(texts[0]);
    case Form::Kind::Word:
      return rules.sequence(std::vector(texts[0].size(), rules.character({{'0', '9'}, {'A', 'Z'}, {'a', 'z'}})));
    case Form::Kind::Space: return target.json.space();
    case Form::Kind::Choice: return rules.choice(std::move(parts));
    case Form::Kind::Optional: return rules.optional(parts[0]);
    case Form::Kind::Repeat: return rules.repeat(parts[0]);
    default: return rules.sequence(std::move(parts));
  }
}

// What has been found out about a grammar so far.
struct Explored {
  Explored(const Rules& rules, Rule root) : automaton(rules, root) {}

  size_t memory_bytes() const {
    return automaton.memory_bytes() +
           (masks.empty() ? 0 : masks.size() * masks.begin()->second.size() * sizeof(uint32_t));
  }

  std::mutex mutex;
  size_t memory_limit = kExploredBytes;
  Automaton automaton;
  std::unordered_map<Automaton::State, Mask> masks;
};

}  // namespace

class Grammar {
 public:
  Grammar(const Form& form, Tokenizer tokenizer, std::shared_ptr<const TokenTrie> trie)
      : tokenizer_(std::move(tokenizer)), trie_(std::move(trie)) {
    SchemaTarget target;
    std::string spelled;
    root_ = compile_form(target, form, spelled);
    rules_ = std::move(target.rules);
    rules_.settle();
    explored_ = std::make_shared<Explored>(rules_, root_);

    for (Token token = 0; token < tokenizer_.size(); ++token) {
      if (!tokenizer_.is_control(token) || tokenizer_.ends_generation(token) || tokenizer_.bytes(token).empty())
        continue;
      if (spelled.find(tokenizer_.bytes(token)) != std::string::npos) spelled_controls_.push_back(token);
    }
    std::string relaxed;
    for (const std::string& what : target.relaxed) relaxed += (relaxed.empty() ? "" : "; ") + what;
    if (!relaxed.empty()) log::warn("constrained output does not enforce: {}", relaxed);
  }

  const Tokenizer& tokenizer() const { return tokenizer_; }

  std::shared_ptr<Explored> explored() const {
    const std::lock_guard lock(mutex_);
    return explored_;
  }

  // Forgets all but this state of `old`, which the caller has locked. Its other matchers keep it alive.
  std::shared_ptr<Explored> explore_afresh(const Explored& old, Automaton::State& state) const {
    auto fresh = std::make_shared<Explored>(rules_, root_);
    state = fresh->automaton.adopt(old.automaton, state);
    fresh->memory_limit += 2 * fresh->memory_bytes();
    const std::lock_guard lock(mutex_);
    return explored_ = fresh;
  }

  // The caller holds the lock of `explored`.
  const Mask& mask(Explored& explored, Automaton::State state) const {
    if (const auto found = explored.masks.find(state); found != explored.masks.end()) return found->second;
    Automaton& automaton = explored.automaton;
    Mask mask = trie_->allowed_tokens(automaton, state);
    for (const Token token : spelled_controls_) {
      if (automaton.next(state, tokenizer_.bytes(token)) != Automaton::kDead) allow(mask, token);
    }
    // A vocabulary may lack a byte that the form needs. The reply then ends where it is.
    if (automaton.accepts(state) || std::all_of(mask.begin(), mask.end(), [](uint32_t word) { return word == 0; })) {
      for (const Token token : tokenizer_.end_tokens()) allow(mask, token);
    }
    return explored.masks[state] = std::move(mask);
  }

 private:
  Tokenizer tokenizer_;
  std::shared_ptr<const TokenTrie> trie_;
  Rules rules_;
  Rule root_ = 0;
  std::vector<Token> spelled_controls_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<Explored> explored_;
};

struct Compiler::State {
  Tokenizer tokenizer;
  std::mutex mutex;
  std::shared_ptr<const TokenTrie> trie;
  std::list<std::pair<Form, std::shared_ptr<const Grammar>>> recent;  // the last used first
};

Compiler::Compiler(Tokenizer tokenizer) : state_(new State{std::move(tokenizer)}) {}
Compiler::~Compiler() = default;

std::shared_ptr<const Grammar> Compiler::compile(const Form& form) const {
  require(!state_->tokenizer.end_tokens().empty(),
          "the model has no token that ends a reply, so none can be constrained");
  auto& recent = state_->recent;
  std::unique_lock lock(state_->mutex);
  const auto found = std::find_if(recent.begin(), recent.end(), [&](const auto& entry) { return entry.first == form; });
  if (found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
    return found->second;
  }
  if (!state_->trie) state_->trie = std::make_shared<const TokenTrie>(state_->tokenizer);

  lock.unlock();
  auto grammar = std::make_shared<const Grammar>(form, state_->tokenizer, state_->trie);
  lock.lock();
  recent.emplace_front(form, grammar);
  if (recent.size() > kCachedGrammars) recent.pop_back();
  return grammar;
}

struct Matcher::State {
  std::shared_ptr<const Grammar> grammar;
  std::shared_ptr<Explored> explored = grammar->explored();
  Automaton::State current = explored->automaton.start();
};

Matcher::Matcher(std::shared_ptr<const Grammar> grammar) : state_(new State{std::move(grammar)}) {}
Matcher::Matcher(Matcher&& other) noexcept = default;
Matcher& Matcher::operator=(Matcher&& other) noexcept = default;
Matcher::~Matcher() = default;

void Matcher::fill_mask(std::span<uint32_t> mask) {
  const std::lock_guard lock(state_->explored->mutex);
  const Mask& allowed = state_->grammar->mask(*state_->explored, state_->current);
  std::fill(std::copy_n(allowed.begin(), std::min(allowed.size(), mask.size()), mask.begin()), mask.end(), 0);
}

bool Matcher::accept(Token token) {
  const Grammar& grammar = *state_->grammar;
  const Tokenizer& tokenizer = grammar.tokenizer();
  Automaton::State& current = state_->current;
  const std::shared_ptr<Explored> explored = state_->explored;
  const std::lock_guard lock(explored->mutex);
  if (token < 0 || token >= tokenizer.size() || !allows(grammar.mask(*explored, current), token)) return false;
  if (!tokenizer.ends_generation(token)) current = explored->automaton.next(current, tokenizer.bytes(token));
  // Counted repetitions and nesting make new states without end.
  if (explored->memory_bytes() > explored->memory_limit) state_->explored = grammar.explore_afresh(*explored, current);
  return true;
}

bool Matcher::complete() const {
  const std::lock_guard lock(state_->explored->mutex);
  return state_->explored->automaton.accepts(state_->current);
}

}  // namespace sluice::grammar
