#include "text/chat/guide.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "base/error.h"
#include "text/chat/reply_parser.h"
#include "text/grammar/grammar.h"
#include "text/tokenizer/tokenizer.h"

namespace sluice {
namespace {

using Ban = GuideMaker::Ban;
using Bans = GuideMaker::Bans;

constexpr size_t kMaxSpelledBytes = 16;
constexpr size_t kTailBytes = 32;  // the longest tag that is banned

bool is_allowed(std::span<const uint32_t> mask, Token token) { return (mask[token / 32] >> token % 32 & 1) != 0; }

void set_allowed(std::span<uint32_t> mask, Token token, bool allowed) {
  if (static_cast<size_t>(token / 32) >= mask.size()) return;
  const uint32_t bit = 1U << token % 32;
  mask[token / 32] = allowed ? mask[token / 32] | bit : mask[token / 32] & ~bit;
}

void allow_only(std::span<uint32_t> mask, std::span<const Token> tokens) {
  std::fill(mask.begin(), mask.end(), 0);
  for (const Token token : tokens) set_allowed(mask, token, true);
}

void allow_below(std::span<uint32_t> mask, int size) {
  for (size_t word = 0; word < mask.size(); ++word) {
    const auto bits = std::clamp<int64_t>(size - static_cast<int64_t>(word) * 32, 0, 32);
    mask[word] = static_cast<uint32_t>((uint64_t{1} << bits) - 1);
  }
}

std::vector<Ban> find_bans(const Tokenizer& tokenizer, std::string_view tag) {
  std::vector<Ban> bans;
  for (size_t typed = 0; typed < tag.size(); ++typed) {
    Ban ban{tag.substr(0, typed)};
    for (Token token = 0; token < tokenizer.size(); ++token) {
      const std::string_view bytes = tokenizer.bytes(token);
      if (typed == 0 ? bytes.find(tag) != std::string_view::npos : bytes.starts_with(tag.substr(typed))) {
        ban.tokens.push_back(token);
      }
    }
    if (!ban.tokens.empty()) bans.push_back(std::move(ban));
  }
  return bans;
}

class Guide : public TokenGuide {
 public:
  Guide(const Tokenizer& tokenizer, std::shared_ptr<const ReplyRules> rules, Bans call_bans, Bans reasoning_bans)
      : tokenizer_(tokenizer),
        rules_(std::move(rules)),
        call_bans_(std::move(call_bans)),
        reasoning_bans_(std::move(reasoning_bans)),
        parser_(make_reply_parser(*rules_)) {
    if (rules_->reasoning_budget >= 0) {
      closing_ =
          spell(tokenizer, fmt::format("{}{}", rules_->has_channels() ? "" : "\n", rules_->reasoning_tags.close));
    }
    if (!rules_->grammar) return;
    matcher_.emplace(rules_->grammar);
    for (const Token token : rules_->continued) matcher_->accept(token);
  }

  bool constrains() const override {
    std::vector<uint32_t> mask(grammar::mask_words(tokenizer_.size()));
    return write_mask(mask);
  }

  bool allows(Token token) const override {
    std::vector<uint32_t> mask(grammar::mask_words(tokenizer_.size()));
    return !write_mask(mask) || (token < tokenizer_.size() && is_allowed(mask, token));
  }

  std::unique_ptr<TokenGuide> clone() const override {
    auto copy = std::make_unique<Guide>(tokenizer_, rules_, call_bans_, reasoning_bans_);
    for (const Token token : accepted_) copy->accept(token);
    return copy;
  }

  bool fill_mask(std::span<uint32_t> mask) override { return write_mask(mask); }

  bool write_mask(std::span<uint32_t> mask) const {
    if (matcher_) matcher_->fill_mask(mask);
    // A grammar may first want the rest of a character.
    if (must_close() && (!matcher_ || is_allowed(mask, closing_[closed_]))) {
      allow_only(mask, {&closing_[closed_], 1});
      return true;
    }
    if (matcher_) return true;
    if (rules_->single_call && parser_->call_is_closed() && !tokenizer_.end_tokens().empty()) {
      allow_only(mask, tokenizer_.end_tokens());
      return true;
    }
    bool restricted = false;
    if (parser_->may_call() && (rules_->forbid_calls || parser_->after_call())) apply(call_bans_, mask, restricted);
    if (parser_->phase() == ReplyPhase::Opening && budget_is_spent()) apply(reasoning_bans_, mask, restricted);
    return restricted;
  }

  void accept(Token token) override {
    accepted_.push_back(token);
    if (matcher_) matcher_->accept(token);
    if (must_close() && token == closing_[closed_]) ++closed_;
    if (parser_->phase() == ReplyPhase::Reasoning) ++reasoning_tokens_;
    const std::string_view bytes = parser_->bytes_of(tokenizer_, token);
    parser_->push(bytes);
    tail_ += bytes;
    tail_.erase(0, tail_.size() - std::min(tail_.size(), kTailBytes));
  }

 private:
  bool budget_is_spent() const { return reasoning_tokens_ >= rules_->reasoning_budget; }
  bool must_close() const {
    return parser_->phase() == ReplyPhase::Reasoning && closed_ < closing_.size() && budget_is_spent();
  }

  // Keeps a tag from being finished.
  void apply(const Bans& bans, std::span<uint32_t> mask, bool& restricted) const {
    for (const Ban* ban : bans) {
      if (!tail_.ends_with(ban->typed)) continue;
      if (!std::exchange(restricted, true)) allow_below(mask, tokenizer_.size());
      for (const Token token : ban->tokens) set_allowed(mask, token, false);
    }
  }

  const Tokenizer& tokenizer_;
  std::shared_ptr<const ReplyRules> rules_;
  Bans call_bans_;       // for when no call, or no further one, is wanted
  Bans reasoning_bans_;  // for when the budget is spent, in a format that can reason again
  std::unique_ptr<ReplyParser> parser_;
  mutable std::optional<grammar::Matcher> matcher_;
  std::vector<Token> accepted_;
  std::vector<Token> closing_;  // forced once the budget is spent
  size_t closed_ = 0;
  int reasoning_tokens_ = 0;
  std::string tail_;
};

}  // namespace

std::unique_ptr<TokenGuide> GuideMaker::make(std::shared_ptr<const ReplyRules> rules) const {
  const bool limits_calls = rules->forbid_calls || rules->single_call;
  if (!limits_calls && !rules->grammar && rules->reasoning_budget < 0) return nullptr;
  Bans call_bans;
  Bans reasoning_bans;
  if (limits_calls) {
    for (const std::string_view tag : call_syntax(rules->call_format).openers) add_bans(tag, call_bans);
    if (rules->call_format == CallFormat::QwenXml) add_bans(kFunctionOpen, call_bans);
  }
  if (rules->has_channels() && rules->reasoning_budget >= 0) add_bans(harmony::kAnalysis, reasoning_bans);
  return std::make_unique<Guide>(tokenizer_, std::move(rules), std::move(call_bans), std::move(reasoning_bans));
}

void GuideMaker::add_bans(std::string_view tag, Bans& bans) const {
  const std::lock_guard lock(mutex_);
  if (!bans_.contains(tag)) bans_.emplace(tag, find_bans(tokenizer_, tag));
  for (const Ban& ban : bans_.at(tag)) bans.push_back(&ban);
}

std::vector<Token> spell(const Tokenizer& tokenizer, std::string_view text) {
  std::vector<Token> tokens;
  while (!text.empty()) {
    std::optional<Token> token;
    for (size_t size = std::min(text.size(), kMaxSpelledBytes); size > 0 && !token; --size) {
      token = tokenizer.find(text.substr(0, size));
    }
    if (!token) fail("the vocabulary has no token for the byte {:#04x}", static_cast<unsigned char>(text.front()));
    tokens.push_back(*token);
    text.remove_prefix(tokenizer.bytes(*token).size());
  }
  return tokens;
}

}  // namespace sluice
