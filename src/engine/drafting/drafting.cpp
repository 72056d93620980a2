#include "engine/drafting/drafting.h"

#include <algorithm>

#include "engine/drafting/lookup_drafter.h"

namespace sluice {
namespace {

// When rows are short, each sequence leaves this many for each of the others, or else an equal share.
constexpr int kReservedTokens = 3;

}  // namespace

Drafting::Drafting(std::unique_ptr<Drafter> trained, const EngineOptions& options, int sequences)
    : options_(options.draft), launches_ahead_(options.launch_ahead), last_drafter_(sequences) {
  if (trained) sources_.push_back({std::move(trained)});
  if (options_.uses_lookup()) sources_.push_back({std::make_unique<LookupDrafter>(sequences)});
  if (options_.synthetic_length) synthetic_.emplace(*options_.synthetic_length, options_.max_tokens);
}

void Drafting::start(const Sequence& sequence) {
  for (Source& source : sources_) source.drafter->start(sequence);
}

void Drafting::stop(const Sequence& sequence) {
  for (Source& source : sources_) source.drafter->stop(sequence);
}

bool Drafting::shares_program() const {
  return std::ranges::any_of(sources_, [](const Source& source) { return source.drafter->shares_program(); });
}

bool Drafting::would_draft(const Sequence& sequence, int batch) {
  // With a minimum it always waits: the token in flight may be the one that makes a draft possible.
  return !sources_.empty() &&
         (options_.min_tokens > 0 || choose(sequence, batch, options_.max_tokens, false).tokens > 0);
}

Drafting::Choice Drafting::choose(const Sequence& sequence, int batch, int room, bool device_is_busy) {
  int most = std::min({room, options_.max_tokens, sequence.draws_to_launch() - 1});
  if (cost_.needs_plain_step(batch)) most = std::min(most, options_.min_tokens);
  Choice best;
  if (most <= 0 || sequence.penalties.needs_last_token()) return best;
  for (Source& source : sources_) {
    if (device_is_busy && source.drafter->shares_program()) continue;
    source.drafter->follow(sequence);
    const Choice choice = best_of(source, sequence, batch, most);
    if (choice.speed > best.speed) best = choice;
  }
  return best;
}

// The time that a token adds to the model's step is lost to the whole batch. A drafter's own steps serve all of it.
Drafting::Choice Drafting::best_of(Source& source, const Sequence& sequence, int batch, int most) const {
  const double fixed_cost = 1 + (launches_ahead_ ? batch * cost_.wait() : 0);
  Choice best;
  double chance = 1;
  double expected = 1;
  for (int tokens = 1; tokens <= most; ++tokens) {
    chance *= source.drafter->chance(sequence, tokens - 1);
    if (chance == 0) break;
    expected += chance;
    const double drafter_cost = source.drafter->steps_for(tokens) * cost_.per_drafter_step();
    const double speed = expected / (fixed_cost + drafter_cost + batch * tokens * cost_.per_token());
    if (tokens <= options_.min_tokens || speed > std::max(best.speed, 1.0)) best = {&source, tokens, speed};
  }
  return best;
}

void Drafting::append_drafts(std::span<const SequencePtr> batch, int room, bool device_is_busy) {
  if (sources_.empty() || batch.empty()) return;
  const int count = static_cast<int>(batch.size());
  const int reserved = std::min(kReservedTokens, room / count);
  int others = count;
  for (const SequencePtr& sequence : batch) {
    --others;
    if (sequence->draws_in_flight > 0) continue;
    const Choice choice = choose(*sequence, count, room - others * reserved, device_is_busy);
    if (choice.tokens == 0) continue;
    choice.source->orders.push_back({sequence.get(), choice.tokens});
    last_drafter_[sequence->seat] = choice.source->drafter.get();
    room -= choice.tokens;
  }
  for (Source& source : sources_) fill_orders(source);
}

void Drafting::fill_orders(Source& source) {
  if (source.orders.empty()) return;
  const Clock::time_point begun = Clock::now();
  const bool is_usual = source.drafter->append(source.orders);
  const double seconds = seconds_between(begun, Clock::now());
  drafting_seconds_ += seconds;
  const int steps = source.drafter->steps_for(std::ranges::max(source.orders, {}, &Drafter::Order::tokens).tokens);
  if (is_usual && steps > 0) cost_.record_drafter(steps, seconds);
  source.orders.clear();
}

int Drafting::count_agreed(std::span<const Token> drafts, std::span<const OutputResult> draws) {
  if (synthetic_ && !drafts.empty()) return synthetic_->next(static_cast<int>(drafts.size()));
  return static_cast<int>(std::ranges::mismatch(drafts, draws, {}, {}, &OutputResult::token).in1 - drafts.begin());
}

void Drafting::record_draft(const Sequence& sequence, int drafted, int accepted) {
  last_drafter_[sequence.seat]->record(sequence, drafted, accepted);
}

}  // namespace sluice
