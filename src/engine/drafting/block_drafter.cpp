#include "engine/drafting/block_drafter.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace sluice {
namespace {

std::vector<float> row_of(const Weight& table, Token token) {
  std::vector<float> row(table.columns);
  decode(table.format, table.row(token), row);
  for (float& x : row) x *= table.scale;
  return row;
}

}  // namespace

BlockDrafter::BlockDrafter(Program& program, Cache& cache, const Workload& model, int max_tokens)
    : TrainedDrafter(model.limits.sequences),
      program_(program),
      cache_(cache),
      limits_(model.limits),
      blocks_(*model.plan->blocks),
      most_tokens_(std::min(max_tokens, blocks_.size - 1)) {}

double BlockDrafter::chance(const Sequence& sequence, int index) const {
  return index < most_tokens_ && sequence.to_replay() == 0 ? TrainedDrafter::chance(sequence, index) : 0;
}

bool BlockDrafter::append(std::span<const Order> orders) {
  const std::vector<Order> submitted = submit(orders);
  if (submitted.empty()) return false;
  std::span<const OutputResult> results = program_.collect();
  for (const auto& [sequence, tokens] : submitted) {
    for (const OutputResult& result : results.first(tokens)) {
      if (result.status != OutputResult::Status::Ok) break;
      const int position = sequence->known + sequence->draft_length() - 1;
      const std::optional<Token> guess =
          draw_among(scored(result.vector, sequence->tokens[position]), sequence->draw_at(position), position);
      if (!guess || !sequence->add_draft(*guess)) break;
    }
    results = results.subspan(tokens);
  }
  return true;
}

// Returns the orders that are in the step. Each row sees the masks after it, as it did in training, so a block has as
// many as there is room for, even if fewer guesses are wanted.
std::vector<Drafter::Order> BlockDrafter::submit(std::span<const Order> orders) {
  int spare_rows = limits_.generated_rows;
  for (const Order& order : orders) spare_rows -= 1 + order.tokens;
  const int spare_each = spare_rows / static_cast<int>(orders.size());

  std::vector<Token> tokens;
  tokens.reserve(limits_.generated_rows);  // so that the runs' spans stay valid
  Step step{.role = Role::Generated, .pass = Pass::Kind::Draft};
  std::vector<Order> included;
  for (const Order& order : orders) {
    const Sequence& sequence = *order.sequence;
    const int masks = std::min({order.tokens + spare_each, most_tokens_, limits_.positions - sequence.known});
    if (masks < order.tokens || !cache_.extend_rows(sequence.seat, sequence.known + masks)) continue;
    const int first_row = static_cast<int>(tokens.size());
    tokens.push_back(sequence.tokens[sequence.known - 1]);
    tokens.insert(tokens.end(), masks, blocks_.mask);
    step.runs.push_back({.sequence = sequence.seat,
                         .position = sequence.known - 1,
                         .tokens = std::span(tokens).subspan(first_row),
                         .page_tables = cache_.page_tables(sequence.seat),
                         .rope_shift = sequence.images.rope_shift(sequence.known)});
    for (int guess = 1; guess <= order.tokens; ++guess) step.outputs.push_back({.row = first_row + guess});
    included.push_back(order);
  }
  if (!included.empty()) program_.submit(step);
  return included;
}

std::vector<Candidate> BlockDrafter::scored(std::span<const float> row, Token before) const {
  const size_t count = blocks_.candidates;
  std::vector<float> query;
  if (blocks_.selector) {
    query = row_of(blocks_.selector->predecessors, before);
    std::ranges::transform(query, row.subspan(2 * count), query.begin(), std::multiplies{});
  }
  std::vector<Candidate> candidates;
  for (size_t rank = 0; rank < count; ++rank) {
    const auto id = static_cast<Token>(row[rank]);
    const Token token = blocks_.tokens.empty() ? id : blocks_.tokens[id];
    float logit = row[count + rank] * blocks_.logit_scale;
    if (blocks_.softcap > 0) logit = blocks_.softcap * std::tanh(logit / blocks_.softcap);
    if (blocks_.selector)
      logit +=
          std::inner_product(query.begin(), query.end(), row_of(blocks_.selector->successors, token).begin(), 0.0F);
    candidates.push_back({token, logit});
  }
  return candidates;
}

}  // namespace sluice
