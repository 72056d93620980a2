#include "engine/drafting/stepwise_drafter.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace sluice {

void StepwiseDrafter::draw_drafts(Program& program, Pass::Kind pass, std::span<const Order> orders, VocabularyGap gap) {
  step_.pass = pass;
  step_.gap = gap;
  std::vector<Order> open(orders.begin(), orders.end());  // one that stops early gets fewer tokens
  std::vector<Order*> in_flight = submit(program, open, 0, false);
  for (int depth = 0; !in_flight.empty(); ++depth) {
    const bool goes_ahead =
        std::ranges::none_of(in_flight, [](const Order* order) { return order->sequence->is_masked(); });
    std::vector<Order*> next;
    if (goes_ahead) next = submit(program, open, depth + 1, true);
    const std::span<const OutputResult> results = program.collect();
    for (size_t index = 0; index < in_flight.size(); ++index) {
      Order& order = *in_flight[index];
      if (depth >= order.tokens) continue;
      const OutputResult& result = results[index];
      if (result.status != OutputResult::Status::Ok || !order.sequence->add_draft(result.token)) order.tokens = depth;
    }
    in_flight = goes_ahead ? std::move(next) : submit(program, open, depth + 1, false);
  }
}

// Returns the orders that are in the step. `is_ahead` if their last guesses are still in flight.
std::vector<Drafter::Order*> StepwiseDrafter::submit(Program& program, std::span<Order> orders, int depth,
                                                     bool is_ahead) {
  std::vector<Order*> included;
  step_.runs.clear();
  step_.outputs.clear();
  int rows = 0;
  for (Order& order : orders) {
    if (depth >= order.tokens) continue;
    Sequence& sequence = *order.sequence;
    if (is_ahead) sequence.tokens.push_back(kLastDrawn);
    std::optional<Guess> guess = next_guess(sequence, depth);
    if (!guess) {
      if (is_ahead) sequence.tokens.pop_back();
      order.tokens = depth;
      continue;
    }
    Draw draw = sequence.draw_at(sequence.known - 1 + depth);
    if (std::ssize(draw.mask) < ceil_div(vocabulary_, 32)) draw.mask = {};
    rows += static_cast<int>(guess->run.tokens.size());
    step_.runs.push_back(std::move(guess->run));
    step_.outputs.push_back(
        {.row = rows - 1, .draw = draw, .port_row = guess->port_row, .noise_shift = guess->noise_shift});
    included.push_back(&order);
  }
  if (!included.empty()) program.submit(step_);
  for (Order* order : included) {
    if (is_ahead) order->sequence->tokens.pop_back();
    submitted(*order->sequence, depth);
  }
  return included;
}

}  // namespace sluice
