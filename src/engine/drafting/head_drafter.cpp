#include "engine/drafting/head_drafter.h"

#include <algorithm>

#include "plan/properties.h"

namespace sluice {
namespace {

bool fills_cache(const Op& op) { return properties(op).reach == OpProperties::Reach::FillsCache; }

}  // namespace

HeadDrafter::HeadDrafter(Program& program, Cache& cache, const Workload& model, const DraftOptions& options)
    : StepwiseDrafter(model.limits.sequences, model.plan->vocabulary()),
      program_(program),
      cache_(cache),
      limits_(model.limits),
      pools_(model.plan->pools),
      // A synthetic acceptance stands for real text, and the tokens that random weights draw say nothing of that.
      shortlist_(*model.plan, model.limits.sequences, /*adapts=*/!options.synthetic_length),
      has_own_cache_(std::ranges::any_of((*model.plan)[model.plan->find(Pass::Kind::Draft)->ops], fills_cache)) {}

void HeadDrafter::start(const Sequence& sequence) {
  StepwiseDrafter::start(sequence);
  shortlist_.start(sequence);
}

void HeadDrafter::follow(const Sequence& sequence) {
  StepwiseDrafter::follow(sequence);
  shortlist_.follow(sequence);
}

double HeadDrafter::chance(const Sequence& sequence, int index) const {
  const bool has_state_before = sequence.draws_in_flight > 0 || (sequence.port_row >= 0 && sequence.to_replay() == 0);
  return has_state_before ? StepwiseDrafter::chance(sequence, index) : 0;
}

bool HeadDrafter::append(std::span<const Order> orders) {
  draw_drafts(program_, Pass::Kind::Draft, orders, shortlist_.gap_for(orders));
  return true;
}

// A head with a cache stores its rows past the sequence's last fed position, where the text pass will overwrite them.
// One without makes every guess from that position, turned by RoPE as the token after it.
std::optional<StepwiseDrafter::Guess> HeadDrafter::next_guess(Sequence& sequence, int depth) {
  const int guessing_at = sequence.known - 1 + depth;
  const int position = has_own_cache_ ? guessing_at : sequence.known - 2;
  if (!cache_.extend_rows(sequence.seat, position + 1)) return std::nullopt;
  const int own_row = own_port_row(limits_, sequence);
  Run run{.sequence = sequence.seat,
          .position = position,
          .tokens = std::span(sequence.tokens).last(1),
          .page_tables = cache_.page_tables(sequence.seat),
          .rope_shift = sequence.images.rope_shift(sequence.known) + (has_own_cache_ ? 0 : 1),
          .port_row = depth == 0 ? sequence.port_row : own_row};
  if (!still_has_window(run)) return std::nullopt;
  return Guess{.run = std::move(run), .port_row = own_row, .noise_shift = guessing_at - position};
}

// The cache keeps a window for the next position, which once a page is not enough for the last one.
bool HeadDrafter::still_has_window(const Run& run) const {
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    if (pools_[pool].rule != Retention::Rule::Window) continue;
    if (run.page_tables[pool][std::max(0, run.position - pools_[pool].window + 1) / kPageTokens] == kNoPage)
      return false;
  }
  return true;
}

}  // namespace sluice
