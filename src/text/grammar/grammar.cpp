#include "text/grammar/grammar.h"

#include <algorithm>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/error.h"
#include "text/grammar/expression.h"
#include "text/grammar/pattern.h"
#include "text/grammar/schema.h"
#include "text/grammar/token_trie.h"

namespace sluice::grammar {
namespace {

constexpr size_t kCachedGrammars = 16;
constexpr size_t kExploredBytes = 32 << 20;  // of one grammar, beyond what a reply's own nesting needs
// A mask from a shorter walk is found again about as fast as it is copied, and would only crowd out the others.
constexpr size_t kWalkWorthKeeping = 2048;

class FormCompiler {
 public:
  Rule compile(const Form& form) {
    Rules& rules = target.rules;
    const std::vector<std::string>& texts = form.texts;
    for (const std::string& text : texts) note_marks(text);
    std::vector<Rule> parts(form.parts.size());
    for (size_t i = 0; i < parts.size(); ++i) parts[i] = compile(form.parts[i]);
    switch (form.kind) {
      case Form::Kind::Literal: return rules.literal(texts[0]);
      case Form::Kind::Json: return compile_schema(target, form, target.notation(Notation::Kind::Json));
      case Form::Kind::RawJson: return compile_schema(target, form, target.notation(Notation::Kind::Raw, texts[0]));
      case Form::Kind::TaggedMembers:
      case Form::Kind::KeywordMembers:
        return compile_tagged_members(target, form,
                                      {parts[0], parts[1], parts[2], parts[3], parts[4], parts[5], parts[6],
                                       without(texts), form.kind == Form::Kind::TaggedMembers});
      case Form::Kind::TextWithout: return rules.text({{without(texts)}, {}});
      case Form::Kind::Identifier:
        return rules.text({{compile_pattern(R"(^[\w.:-]*$)", target.work).value(), {1, 64}}, {}});
      case Form::Kind::Space: return target.notation(Notation::Kind::Json).space();
      case Form::Kind::Sequence: return rules.sequence(std::move(parts));
      case Form::Kind::Choice: return rules.choice(std::move(parts));
      case Form::Kind::Optional: return rules.optional(parts[0]);
      case Form::Kind::Repeat: break;
    }
    return rules.repeat(parts[0]);
  }

  SchemaTarget target;
  std::set<std::string_view> marked;  // what follows each kTagMark in the form's texts

 private:
  void note_marks(std::string_view text) {
    for (size_t at = text.find(kTagMark); at != std::string_view::npos; at = text.find(kTagMark, at + 1)) {
      marked.insert(text.substr(at + 1));
    }
  }

  // Each tool's form repeats the same few lists.
  const Language& without(const std::vector<std::string>& parts) {
    if (!without_.contains(parts)) without_.emplace(parts, texts_without(parts));
    return without_.at(parts);
  }

  std::map<std::vector<std::string>, Language> without_;
};

struct Vocabulary {
  explicit Vocabulary(const Tokenizer& source) : tokenizer(source), trie(source) {
    for (Token token = 0; token < tokenizer.size(); ++token) {
      const bool is_added = tokenizer.is_control(token) || tokenizer.kind(token) == TokenKind::UserDefined;
      if (is_added && !tokenizer.ends_generation(token) && !tokenizer.bytes(token).empty()) added.push_back(token);
    }
  }

  // The added token with the longest spelling that begins the text, or -1.
  Token tag_at(std::string_view text) const {
    Token longest = -1;
    for (const Token token : added) {
      const std::string_view bytes = tokenizer.bytes(token);
      if (text.starts_with(bytes) && bytes.size() > tokenizer.bytes(longest).size()) longest = token;
    }
    return longest;
  }

  Tokenizer tokenizer;
  TokenTrie trie;
  std::vector<Token> added;
};

}  // namespace

// What has been found out about a grammar so far.
struct Explored {
  Explored(const Rules& rules, Rule root) : automaton(rules, root) {}

  size_t memory_bytes() const { return automaton.memory_bytes() + masks.size() * last_mask.size() * sizeof(uint32_t); }

  std::mutex mutex;
  size_t memory_limit = kExploredBytes;
  Automaton automaton;
  std::unordered_map<Automaton::State, Mask> masks;
  Mask last_mask;
};

// The caller of a function that takes an Explored holds its lock.
class Grammar {
 public:
  using State = Automaton::State;

  Grammar(const Form& form, std::shared_ptr<const Vocabulary> vocabulary) : vocabulary_(std::move(vocabulary)) {
    FormCompiler compiler;
    root_ = compiler.compile(form);
    rules_ = std::move(compiler.target.rules);
    rules_.settle();
    explored_ = std::make_shared<Explored>(rules_, root_);
    for (const std::string_view text : compiler.marked) {
      if (const Token tag = vocabulary_->tag_at(text); tag >= 0) tags_.insert(tag);
    }
    relaxed_ = std::move(compiler.target.relaxed);
  }

  const Tokenizer& tokenizer() const { return vocabulary_->tokenizer; }
  const std::vector<std::string>& relaxed() const { return relaxed_; }

  std::shared_ptr<Explored> explored() const {
    const std::lock_guard lock(mutex_);
    return explored_;
  }

  // Counts, names and nesting make new states without end. Past the limit, this forgets all but the given state. Other
  // matchers keep the old states alive until they move.
  void limit_memory(std::shared_ptr<Explored>& explored, State& state) const {
    if (explored->memory_bytes() <= explored->memory_limit) return;
    auto fresh = std::make_shared<Explored>(rules_, root_);
    state = fresh->automaton.adopt(explored->automaton, state);
    fresh->memory_limit += 2 * fresh->memory_bytes();
    const std::lock_guard lock(mutex_);
    explored = explored_ = fresh;
  }

  // Valid until the next call.
  const Mask& mask(Explored& explored, State state) const {
    if (const auto found = explored.masks.find(state); found != explored.masks.end()) return found->second;
    Automaton& automaton = explored.automaton;
    Mask& mask = explored.last_mask;
    const size_t walk = vocabulary_->trie.find_allowed(automaton, state, mask);
    for (const Token tag : tags_) {
      if (after_tag(automaton, state, tag) != Automaton::kDead) allow(mask, tag);
    }
    // A vocabulary may lack a byte that the form needs. The reply then ends where it is.
    if (automaton.accepts(state) || std::all_of(mask.begin(), mask.end(), [](uint32_t word) { return word == 0; })) {
      for (const Token token : tokenizer().end_tokens()) allow(mask, token);
    }
    if (walk >= kWalkWorthKeeping) explored.masks.emplace(state, mask);
    return mask;
  }

  bool allows(Explored& explored, State state, Token token) const {
    if (token < 0 || token >= tokenizer().size()) return false;
    if (tokenizer().ends_generation(token)) return grammar::allows(mask(explored, state), token);
    return after_tag(explored.automaton, state, token) != Automaton::kDead ||
           vocabulary_->trie.allows(explored.automaton, state, token);
  }

  // An allowed token is its tag where that fits, and otherwise its bytes.
  State after(Automaton& automaton, State state, Token token) const {
    if (tokenizer().ends_generation(token)) return state;
    const State tagged = after_tag(automaton, state, token);
    return tagged != Automaton::kDead ? tagged : automaton.advance(state, tokenizer().bytes(token));
  }

 private:
  State after_tag(Automaton& automaton, State state, Token token) const {
    if (!tags_.contains(token)) return Automaton::kDead;
    return automaton.advance(automaton.next(state, static_cast<uint8_t>(kTagMark)), tokenizer().bytes(token));
  }

  std::shared_ptr<const Vocabulary> vocabulary_;
  Rules rules_;
  Rule root_ = 0;
  std::set<Token> tags_;
  std::vector<std::string> relaxed_;
  mutable std::mutex mutex_;
  mutable std::shared_ptr<Explored> explored_;
};

const std::vector<std::string>& relaxed_keywords(const Grammar& grammar) { return grammar.relaxed(); }

struct Compiler::State {
  Tokenizer tokenizer;
  std::mutex mutex;
  std::shared_ptr<const Vocabulary> vocabulary;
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
  if (!state_->vocabulary) state_->vocabulary = std::make_shared<const Vocabulary>(state_->tokenizer);

  lock.unlock();
  auto grammar = std::make_shared<const Grammar>(form, state_->vocabulary);
  lock.lock();
  recent.emplace_front(form, grammar);
  if (recent.size() > kCachedGrammars) recent.pop_back();
  return grammar;
}

Matcher::Matcher(std::shared_ptr<const Grammar> grammar)
    : grammar_(std::move(grammar)), explored_(grammar_->explored()), state_(explored_->automaton.start()) {}

void Matcher::fill_mask(std::span<uint32_t> mask) const {
  const std::lock_guard lock(explored_->mutex);
  const Mask& allowed = grammar_->mask(*explored_, state_);
  std::fill(std::copy_n(allowed.begin(), std::min(allowed.size(), mask.size()), mask.begin()), mask.end(), 0);
}

bool Matcher::allows(Token token) const {
  const std::lock_guard lock(explored_->mutex);
  return grammar_->allows(*explored_, state_, token);
}

bool Matcher::accept(Token token) {
  const std::shared_ptr<Explored> explored = explored_;  // the lock may outlive our use of it
  const std::lock_guard lock(explored->mutex);
  if (!grammar_->allows(*explored, state_, token)) return false;
  state_ = grammar_->after(explored->automaton, state_, token);
  grammar_->limit_memory(explored_, state_);
  return true;
}

bool Matcher::accept(std::string_view bytes) {
  Matcher moved = *this;
  for (size_t i = 0; i < bytes.size(); ++i) {
    const std::shared_ptr<Explored> explored = moved.explored_;
    const std::lock_guard lock(explored->mutex);
    moved.state_ = explored->automaton.advance(moved.state_, bytes.substr(i, 1));
    if (moved.state_ == Automaton::kDead) return false;
    grammar_->limit_memory(moved.explored_, moved.state_);
  }
  *this = std::move(moved);
  return true;
}

bool Matcher::complete() const {
  const std::lock_guard lock(explored_->mutex);
  return explored_->automaton.accepts(state_);
}

}  // namespace sluice::grammar
