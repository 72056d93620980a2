#include "engine/drafting/head_drafter.h"

namespace sluice {

HeadDrafter::HeadDrafter(Program& program, Cache& cache, const Workload& model)
    : TrainedDrafter(model.limits.sequences, model.plan->vocabulary()),
      program_(program),
      cache_(cache),
      limits_(model.limits) {}

double HeadDrafter::chance(const Sequence& sequence, int index) const {
  const bool has_state_before = sequence.draws_in_flight > 0 || (sequence.port_row >= 0 && sequence.to_replay() == 0);
  return has_state_before ? TrainedDrafter::chance(sequence, index) : 0;
}

bool HeadDrafter::append(std::span<const Order> orders) {
  draw_drafts(program_, Pass::Kind::Draft, orders);
  return true;
}

// The rows that it stores are past the sequence's last fed position, where the text pass will overwrite them.
std::optional<TrainedDrafter::Guess> HeadDrafter::next_guess(Sequence& sequence, int depth) {
  const int position = sequence.known - 1 + depth;
  if (!cache_.extend_rows(sequence.seat, position + 1)) return std::nullopt;
  const int own_row = own_port_row(limits_, sequence);
  return Guess{.run = {.sequence = sequence.seat,
                       .position = position,
                       .tokens = std::span(sequence.tokens).last(1),
                       .page_tables = cache_.page_tables(sequence.seat),
                       .port_row = depth == 0 ? sequence.port_row : own_row},
               .port_row = own_row};
}

}  // namespace sluice
