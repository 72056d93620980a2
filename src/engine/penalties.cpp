#include "engine/penalties.h"

#include <algorithm>

namespace sluice {
namespace {

constexpr int kTallyInterval = 256;  // tokens that are passed as they are before they are tallied

// Both ascend by token. Deductions add up, and only `tallies` has counts.
void add_deductions(std::vector<Tally>& tallies, std::span<const Tally> deductions) {
  std::vector<Tally> merged;
  auto next = tallies.begin();
  for (const Tally& deduction : deductions) {
    while (next != tallies.end() && next->token <= deduction.token) merged.push_back(*next++);
    if (merged.empty() || merged.back().token != deduction.token) merged.push_back({.token = deduction.token});
    merged.back().deduction += deduction.deduction;
  }
  merged.insert(merged.end(), next, tallies.end());
  tallies = std::move(merged);
}

}  // namespace

void Penalties::Counter::move_to(std::span<const Token> tokens, int new_begin, int new_end) {
  for (; begin < std::min(new_begin, end); ++begin) {
    if (--counts[tokens[begin]] == 0) counts.erase(tokens[begin]);
  }
  begin = new_begin;
  for (end = std::max(begin, end); end < new_end; ++end) ++counts[tokens[end]];
}

Penalties::Penalties(const Request& request, std::span<const Token> prompt)
    : settings_(request.sampler), prompt_length_(static_cast<int>(prompt.size())) {
  if (settings_.penalises()) window_ = request.penalty_window;
  const bool counts = settings_.frequency_penalty != 0 || settings_.presence_penalty != 0;
  if (counts && request.penalty_scope == PenaltyScope::Reply) {
    counts_reply_apart_ = settings_.repeat_penalty != 1;
    if (!counts_reply_apart_) {
      first_ = prompt_length_;
      window_ = kUnlimited;
    }
  }
  if (request.dry.enabled()) dry_.emplace(request.dry);
  update(prompt);
}

void Penalties::update(std::span<const Token> known) {
  const int length = static_cast<int>(known.size());
  const bool tallies_due = window_ > kMaxPenaltyWindow && (needs_last_token() || length - older_.end >= kTallyInterval);
  if (!tallies_due && !needs_last_token()) return;
  if (tallies_due) older_.move_to(known, first_counted(length), length);
  tallies_.clear();
  for (const auto& [token, count] : older_.counts) tallies_.push_back({.token = token, .count = count});

  if (counts_reply_apart_) {
    reply_.move_to(known, prompt_length_, length);
    std::vector<Tally> deductions;
    for (const auto& [token, count] : reply_.counts) {
      deductions.push_back({.token = token, .deduction = -settings_.penalised(0, count)});
    }
    add_deductions(tallies_, deductions);
  }
  if (dry_) add_deductions(tallies_, dry_->deductions(known));
}

void Penalties::add_to(Draw& draw, std::span<const Token> tokens) const {
  draw.recent = tokens.subspan(std::max(older_.end, first_counted(static_cast<int>(tokens.size()))));
  draw.tallies = tallies_;
  if (counts_reply_apart_) draw.settings.frequency_penalty = draw.settings.presence_penalty = 0;
}

}  // namespace sluice
