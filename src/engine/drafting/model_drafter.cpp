#include "engine/drafting/model_drafter.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace sluice {

ModelDrafter::ModelDrafter(Backend& backend, const Workload& model)
    : StepwiseDrafter(model.limits.sequences, model.plan->vocabulary()),
      limits_(model.limits),
      vocabulary_(model.plan->vocabulary()),
      program_(backend.compile(*model.plan, model.limits)),
      tiers_(*program_, model, {}),
      progress_(limits_.sequences) {}

void ModelDrafter::start(const Sequence& sequence) {
  StepwiseDrafter::start(sequence);
  progress_[sequence.seat] = {};
}

void ModelDrafter::stop(const Sequence& sequence) {
  if (progress_[sequence.seat].is_open) cache_.close(sequence.seat);
}

void ModelDrafter::follow(const Sequence& sequence) {
  StepwiseDrafter::follow(sequence);
  int& checked = progress_[sequence.seat].checked;
  while (checked < sequence.known && sequence.tokens[checked] < vocabulary_) ++checked;
}

double ModelDrafter::chance(const Sequence& sequence, int index) const {
  return progress_[sequence.seat].checked == sequence.known ? StepwiseDrafter::chance(sequence, index) : 0;
}

// The tokens that it lacks, which are usually the last draft's accepted ones, go with its first guess. More than fit
// there are read as a prompt, one chunk a round, so that a long one stalls no stream for longer than that.
bool ModelDrafter::append(std::span<const Order> orders) {
  int prompt_rows = limits_.prompt_rows;
  int spare_rows = limits_.generated_rows - static_cast<int>(orders.size());
  std::vector<Order> ready;
  for (const Order& order : orders) {
    const Sequence& sequence = *order.sequence;
    bool& is_open = progress_[sequence.seat].is_open;
    is_open = is_open || cache_.open(sequence.seat, sequence.prefix(sequence.known - 1), sequence.known).has_value();
    if (!is_open || lag(sequence) < 0) continue;  // a draft for these very tokens has found no room in a step
    while (lag(sequence) > spare_rows) {
      const int read = read_prompt(sequence, prompt_rows);
      if (read == 0) break;
      prompt_rows -= read;
    }
    if (lag(sequence) > spare_rows) continue;
    spare_rows -= lag(sequence);
    ready.push_back(order);
  }
  draw_drafts(*program_, Pass::Kind::Text, ready);
  for (const Order& order : ready) cache_.roll_back(order.sequence->seat);
  return prompt_rows == limits_.prompt_rows;
}

// Returns how many tokens it read. It stops at the last page's edge, where a later prompt can resume a state.
int ModelDrafter::read_prompt(const Sequence& sequence, int most) {
  const int begin = cache_.committed(sequence.seat);
  int end = begin + std::min(lag(sequence), most);
  if (cache_.has_state() && round_down(end, kPageTokens) > begin) end = round_down(end, kPageTokens);
  std::optional<Run> run = end > begin ? run_of(sequence, begin, end) : std::nullopt;
  if (!run) return 0;
  program_->submit({.role = Role::Prompt, .runs = {std::move(*run)}});
  program_->collect();
  commit(sequence, end);
  return end - begin;
}

std::optional<Run> ModelDrafter::run_of(const Sequence& sequence, int begin, int end) {
  if (!cache_.extend(sequence.seat, end)) return std::nullopt;
  return Run{sequence.seat, begin, std::span(sequence.tokens).subspan(begin, end - begin),
             cache_.page_tables(sequence.seat)};
}

// A state stays at the known tokens, so each step starts from there and takes all the drafts so far.
std::optional<StepwiseDrafter::Guess> ModelDrafter::next_guess(Sequence& sequence, int depth) {
  const int end = sequence.known + depth;
  if (cache_.has_state()) cache_.roll_back(sequence.seat);
  std::optional<Run> run =
      run_of(sequence, depth == 0 || cache_.has_state() ? cache_.committed(sequence.seat) : end - 1, end);
  return run ? std::optional(Guess{std::move(*run)}) : std::nullopt;
}

void ModelDrafter::submitted(const Sequence& sequence, int depth) {
  if (depth == 0) commit(sequence, sequence.known);
}

void ModelDrafter::commit(const Sequence& sequence, int end) {
  const int begin = cache_.committed(sequence.seat);
  cache_.commit(sequence.seat, sequence.known_tokens().subspan(begin, end - begin), true);
}

}  // namespace sluice
