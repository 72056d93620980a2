#include "text/chat/guide.h"

#include <algorithm>
#include <optional>
#include <span>
#include <utility>

#include "base/error.h"
#include "text/chat/characters.h"
#include "text/chat/reply_parser.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

bool is_allowed(std::span<const uint32_t> mask, Token token) {
  return static_cast<size_t>(token / 32) < mask.size() && (mask[token / 32] >> token % 32 & 1) != 0;
}

void set_allowed(std::span<uint32_t> mask, std::span<const Token> tokens, bool allowed) {
  for (const Token token : tokens) {
    if (static_cast<size_t>(token / 32) >= mask.size()) continue;
    const uint32_t bit = 1U << token % 32;
    mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
  }
}

void allow_below(std::span<uint32_t> mask, int size) {
  for (size_t word = 0; word < mask.size(); ++word) {
    const auto bits = std::clamp<int64_t>(size - static_cast<int64_t>(word) * 32, 0, 32);
    mask[word] = static_cast<uint32_t>((uint64_t{1} << bits) - 1);
  }
}

// Each token is the longest that fits. Encoding could put a space first.
void spell(const Tokenizer& tokenizer, std::string_view text, std::vector<Token>& tokens) {
  while (!text.empty()) {
    std::optional<Token> token;
    for (size_t size = text.size(); size > 0 && !token; --size) token = tokenizer.find(text.substr(0, size));
    if (!token) fail("the vocabulary has no token for the byte {:#04x}", static_cast<unsigned char>(text.front()));
    tokens.push_back(*token);
    text.remove_prefix(tokenizer.bytes(*token).size());
  }
}

std::vector<Token> reasoning_end(const Tokenizer& tokenizer, const ReplyRules& rules) {
  const ReplyFormat& format = *rules.format;
  std::vector<Token> tokens;
  spell(tokenizer, rules.budget_message, tokens);
  if (!format.has_headers()) spell(tokenizer, "\n", tokens);
  for (const Piece& piece : format.reasoning_closes.front()) {
    spell(tokenizer, piece.token ? piece.text.substr(0, piece.text.find(grammar::kTagMark)) : piece.text, tokens);
    if (piece.token) tokens.push_back(*piece.token);
  }
  return tokens;
}

class Guide final : public TokenGuide {
 public:
  Guide(const GuideMaker& maker, std::shared_ptr<const ReplyRules> rules)
      : maker_(maker), tokenizer_(maker.tokenizer()), rules_(std::move(rules)), parser_(tokenizer_, *rules_) {
    if (rules_->reasoning_budget >= 0) closing_ = reasoning_end(tokenizer_, *rules_);
    if (rules_->reply_grammar) {
      require(reply_.emplace(rules_->reply_grammar).accept(rules_->begun),
              "the last assistant message does not begin as response_format requires");
    }
    find_bans();
  }

  bool constrains() const override { return matcher() != nullptr || !banned_.empty() || !forced().empty(); }

  bool fill_mask(std::span<uint32_t> mask) override {
    if (!constrains()) return false;
    if (const std::span<const Token> tokens = forced(); !tokens.empty()) {
      std::ranges::fill(mask, 0);
      set_allowed(mask, tokens, true);
      return true;
    }
    matcher() != nullptr ? matcher()->fill_mask(mask) : allow_below(mask, tokenizer_.size());
    if (may_end_call()) set_allowed(mask, tokenizer_.end_tokens(), true);
    const std::span<const uint32_t> others = prose();
    for (size_t word = 0; word < std::min(mask.size(), others.size()); ++word) mask[word] |= others[word];
    set_allowed(mask, banned_, false);
    return true;
  }

  bool allows(Token token) const override {
    if (!constrains()) return true;
    if (const std::span<const Token> tokens = forced(); !tokens.empty()) return std::ranges::count(tokens, token) > 0;
    if (token < 0 || token >= tokenizer_.size() || std::ranges::count(banned_, token) > 0) return false;
    return matcher() == nullptr || matcher()->allows(token) || is_allowed(prose(), token) ||
           (tokenizer_.ends_generation(token) && may_end_call());
  }

  void accept(Token token) override {
    if (must_close() && token == closing_[closed_]) ++closed_;
    if (reply_) reply_->accept(token);
    if (parser_.phase() == ReplyPhase::Reasoning) ++reasoning_tokens_;
    parser_.push(token);
    find_bans();
  }

  std::unique_ptr<TokenGuide> clone() const override { return std::make_unique<Guide>(*this); }

 private:
  const grammar::Matcher* matcher() const {
    if (reply_) return &*reply_;
    return parser_.call() != nullptr ? &parser_.call()->matcher() : nullptr;
  }

  bool budget_is_spent() const {
    return rules_->reasoning_budget >= 0 && reasoning_tokens_ >= rules_->reasoning_budget;
  }
  bool must_close() const {
    return parser_.phase() == ReplyPhase::Reasoning && closed_ < closing_.size() && budget_is_spent();
  }

  // The only tokens that may come next, if there are few.
  std::span<const Token> forced() const {
    // A grammar may first want the rest of a character.
    if (must_close() && (!reply_ || reply_->allows(closing_[closed_]))) return {&closing_[closed_], 1};
    const bool has_its_call = rules_->single_call && parser_.has_called() && parser_.call() == nullptr;
    return has_its_call || parser_.is_broken() ? tokenizer_.end_tokens() : std::span<const Token>();
  }

  // A model that wants to end in the middle of free text has given up. Made to go on, it would invent the rest.
  bool may_end_call() const {
    const CallReader* call = parser_.call();
    if (call == nullptr) return false;
    return call->is_whole() || (!reply_ && (parser_.call_is_in_doubt() || takes_free_text(call->matcher())));
  }

  std::span<const uint32_t> prose() const {
    if (reply_ || !parser_.call_is_in_doubt()) return {};
    return maker_.prose_tokens(!parser_.word_would_name_tool());
  }

  void find_bans() {
    banned_.clear();
    if (parser_.phase() == ReplyPhase::Reasoning) return;
    if (parser_.call() != nullptr) ban_dead_ends(*parser_.call());
    if (reply_) return;
    const ReplyFormat& format = *rules_->format;
    if (!rules_->tool_names.empty() && !rules_->call_grammar) {
      for (const Opener& opener : format.calls->openers) {
        if (parser_.could_open(opener)) ban(opener.unmistakable);
      }
    }
    if (format.has_headers() && budget_is_spent()) {
      const Markup& header = format.reasoning_opens.front();
      ban(first_pieces(header, common_prefix(header, format.text_opens.front()) + 1));
    }
  }

  // Keeps the markup from being finished.
  void ban(const Markup& markup) {
    const std::string pending(parser_.pending());
    if ((pending.empty() && markup.size() > 1) || !match_markup(markup, pending, rules_->tool_names).may_grow) return;
    const auto consider = [&](Token token) {
      if (match_markup(markup, pending + parser_.text_of(token), rules_->tool_names).size) banned_.push_back(token);
    };
    const Piece& last = markup.back();
    if (last.token) return consider(*last.token);
    for (size_t typed = 0; typed < last.text.size(); ++typed) {
      if (!pending.ends_with(std::string_view(last.text).substr(0, typed))) continue;
      std::ranges::for_each(maker_.tokens_starting(last.text.substr(typed)), consider);
    }
  }

  // After a value's closing tag, the next tag may be one that the schema rules out: the call's end while a required key
  // is missing, or another member when none is left. The grammar would take that for more of the value, up to its last
  // byte. So it is banned where it parts from the other, and the value is not left with half a tag.
  void ban_dead_ends(const CallReader& call) {
    const std::string_view typed = call.possible_value_end();
    if (typed.empty()) return;
    const MemberTags& tags = rules_->format->calls->members;
    const std::string member = marked_text(tags.before_name);
    const auto shared =
        static_cast<size_t>(std::ranges::mismatch(member, marked_text(tags.close)).in1 - member.begin());
    for (const MemberTags::ValueEnd& end : tags.value_ends) {
      const size_t fork = end.closing_size + shared + 1;
      const bool near = typed.size() + 2 >= end.closing_size && typed.size() < fork && end.text.starts_with(typed);
      if (!end.usual || !near || call.takes(std::string_view(end.text).substr(typed.size()))) continue;
      const std::vector<Token>& tokens = maker_.tokens_starting(end.text.substr(typed.size(), fork - typed.size()));
      banned_.insert(banned_.end(), tokens.begin(), tokens.end());
    }
  }

  const GuideMaker& maker_;
  const Tokenizer& tokenizer_;
  std::shared_ptr<const ReplyRules> rules_;
  ReplyParser parser_;
  std::optional<grammar::Matcher> reply_;
  std::vector<Token> banned_;   // as the next token
  std::vector<Token> closing_;  // forced once the budget is spent
  size_t closed_ = 0;
  int reasoning_tokens_ = 0;
};

}  // namespace

std::unique_ptr<TokenGuide> GuideMaker::make(std::shared_ptr<const ReplyRules> rules) const {
  if (rules->tool_names.empty() && !rules->reply_grammar && rules->reasoning_budget < 0) return nullptr;
  return std::make_unique<Guide>(*this, std::move(rules));
}

const std::vector<Token>& GuideMaker::tokens_starting(std::string_view start) const {
  const std::lock_guard lock(mutex_);
  const auto [entry, added] = by_start_.try_emplace(std::string(start));
  for (Token token = 0; added && token < tokenizer_.size(); ++token) {
    if (tokenizer_.bytes(token).starts_with(start)) entry->second.push_back(token);
  }
  return entry->second;
}

// A bracket may begin a call in another format, and then the model is better steered to its own.
const std::vector<uint32_t>& GuideMaker::prose_tokens(bool with_words) const {
  const std::lock_guard lock(mutex_);
  std::vector<uint32_t>& mask = prose_.at(with_words ? 1 : 0);
  if (!mask.empty()) return mask;
  mask.resize(grammar::mask_words(tokenizer_.size()));
  for (Token token = 0; token < tokenizer_.size(); ++token) {
    const std::string_view bytes = tokenizer_.bytes(token);
    const std::string_view text = trim_spaces(bytes);
    const bool prose = text.empty() ? bytes == " " : !is_one_of(text.front(), "{[<");
    if (prose && !tokenizer_.is_control(token) && (with_words || !is_word_byte(bytes.front()))) {
      set_allowed(mask, {&token, 1}, true);
    }
  }
  return mask;
}

}  // namespace sluice
