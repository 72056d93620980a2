// The part of the scheduler that decides what goes into each step.

#include <algorithm>

#include "base/arithmetic.h"
#include "engine/scheduler.h"

namespace sluice {

// A step has one role. The roles take turns, so that a long prompt stalls a stream by one chunk at most.
bool Scheduler::launch_step() {
  const auto any = [&](auto test) { return std::ranges::any_of(running_, test); };
  const bool prompts_turn = last_role_ == Role::Generated || options_.prompts_first || !any(&Sequence::generating);
  const Role role = prompts_turn && any(&Sequence::in_prompt) ? Role::Prompt : Role::Generated;

  batch_.clear();
  std::ranges::copy_if(running_, std::back_inserter(batch_),
                       role == Role::Prompt ? &Sequence::in_prompt : &Sequence::generating);
  if (batch_.empty()) return false;
  step_.role = role;
  step_.runs.clear();
  step_.outputs.clear();
  flight_ = {.role = role, .begun = Clock::now()};
  spare_outputs_ = limits_.outputs - static_cast<int>(batch_.size());
  if (role == Role::Prompt) {
    fill_prompt_step();
  } else {
    fill_generated_step();
  }
  batch_.clear();
  if (step_.runs.empty()) return false;

  program_->submit(step_);
  for (const LaunchedRun& run : flight_.runs) {
    const int known = run.sequence->known;
    if (run.end <= known || !cache_.has_state()) commit(*run.sequence, std::min(run.end, known));
  }
  flights_.push_back(std::move(flight_));
  last_role_ = role;
  if (role == Role::Prompt) admission_due_ = true;
  return true;
}

// The shortest prompts go first, but the oldest is sure of half the step.
void Scheduler::fill_prompt_step() {
  const auto rest = [](const SequencePtr& sequence) { return sequence->generated_from - sequence->fed; };
  const SequencePtr oldest = batch_.front();
  const bool ends_at_edges = cache_.has_state() && options_.same_bits;
  int reserved = std::min(rest(oldest), round_up(ceil_div(limits_.prompt_rows, 2), ends_at_edges ? kPageTokens : 1));
  std::ranges::stable_sort(batch_, {}, rest);
  for (const SequencePtr& sequence : batch_) {
    if (sequence == oldest) reserved = 0;
    int most = std::min(rows_with_outputs(*sequence, rest(sequence)), limits_.prompt_rows - flight_.rows - reserved);
    if (ends_at_edges) most = stateful_step_end(*sequence, sequence->fed + most) - sequence->fed;
    if (most > 0) add_known_tokens(sequence, most);
  }
}

// A state can resume only where a step ended at a page's edge. So a step ends at the edge before each resume point, and
// at an edge too wherever else it must end early, since a back end's chunks of the delta rule start with the step.
int Scheduler::stateful_step_end(const Sequence& sequence, int furthest) const {
  const int next_edge = round_down(sequence.fed, kPageTokens) + kPageTokens;
  const auto point = std::ranges::lower_bound(sequence.resume_points, next_edge);
  if (point != sequence.resume_points.end()) furthest = std::min(furthest, *point);
  return furthest < sequence.generated_from ? round_down(furthest, kPageTokens) : furthest;
}

void Scheduler::fill_generated_step() {
  // A step without such a sequence would halve its speed, which costs more than the device's short wait.
  if (std::ranges::any_of(batch_, [&](const SequencePtr& sequence) { return needs_its_token(*sequence); })) return;

  // Those that replay known tokens take the spare rows before any draft does. One that catches up may draft too.
  int spare_rows = limits_.generated_rows - static_cast<int>(batch_.size());
  size_t caught_up = 0;
  for (const SequencePtr& sequence : batch_) {
    const int replayed = sequence->to_replay();
    if (replayed == 0 || (replayed <= spare_rows && sequence->fed >= sequence->prompt_length())) {
      spare_rows -= replayed;
      batch_[caught_up++] = sequence;
    } else {
      spare_rows -= std::max(0, add_known_tokens(sequence, 1 + std::min(replayed, spare_rows)) - 1);
    }
  }
  batch_.resize(caught_up);

  drafting_.append_drafts(batch_, std::min(spare_rows, spare_outputs_));
  for (const SequencePtr& sequence : batch_) {
    if (add_draft_run(sequence)) continue;
    sequence->tokens.resize(sequence->known);
    if (sequence->fed == sequence->known) sequence->tokens.push_back(kLastDrawn);
    if (!add_run(sequence, 1 + sequence->to_replay())) sequence->tokens.resize(sequence->known);
  }
}

bool Scheduler::add_draft_run(const SequencePtr& sequence) {
  int end = static_cast<int>(sequence->tokens.size());
  // Where the next turn may resume within this reply, a state must be left at each page's edge.
  if (cache_.has_state() && roles_agree_) end = std::min(end, round_up(sequence->known, kPageTokens));
  if (end == sequence->known || !add_run(sequence, end - sequence->fed)) return false;
  sequence->drafted = end - sequence->known;
  flight_.drafted += sequence->drafted;
  return true;
}

// Whether its next run cannot be made with kLastDrawn.
bool Scheduler::needs_its_token(const Sequence& sequence) {
  return sequence.draws_in_flight > 0 &&
         (sequence.request.guide || sequence.penalties.needs_last_token() || sequence.drafted > 0 ||
          drafting_.would_draft(sequence, static_cast<int>(batch_.size())));
}

// Fewer than `most` if their logits are wanted and there are not enough outputs.
int Scheduler::rows_with_outputs(const Sequence& sequence, int most) const {
  if (!sequence.request.on_logits || sequence.request.logits_from >= sequence.prompt_length()) return most;
  return std::min(most, std::max(0, sequence.request.logits_from - sequence.fed) + 1 + spare_outputs_);
}

// Returns how many it added.
int Scheduler::add_known_tokens(const SequencePtr& sequence, int most) {
  most = rows_with_outputs(*sequence, most);
  return add_run(sequence, most) ? most : 0;
}

bool Scheduler::add_run(const SequencePtr& sequence, int rows) {
  const int begin = sequence->fed;
  const int end = begin + rows;
  if (!cache_.extend(sequence->slot, end)) {
    if (end <= std::max(sequence->known, begin + 1)) starved_ = true;  // a draft is simply dropped
    return false;
  }
  Run& run = step_.runs.emplace_back(Run{sequence->slot, begin, std::span(sequence->tokens).subspan(begin, rows)});
  for (int pool = 0; pool < std::ssize(limits_.pages); ++pool) {
    run.page_tables.push_back(cache_.page_table(sequence->slot, pool));
  }

  const Request& request = sequence->request;
  LaunchedRun& launched = flight_.runs.emplace_back(LaunchedRun{sequence, end});
  for (int position = request.on_logits ? begin : std::max(begin, sequence->known - 1); position < end; ++position) {
    const bool draws = position >= sequence->known - 1 && request.max_tokens > 0;
    const bool scores = sequence->scores(position);
    if (!draws && !scores) continue;
    step_.outputs.push_back({.row = flight_.rows + position - begin,
                             .keep_logits = scores || request.top_logprobs.has_value(),
                             .draw = draws ? std::optional(sequence->draw_at(position)) : std::nullopt});
    ++launched.outputs;
    if (draws) ++launched.draws;
  }
  spare_outputs_ -= std::max(0, launched.outputs - 1);
  flight_.rows += rows;
  sequence->fed = end;
  sequence->draws_in_flight += launched.draws;
  return true;
}

}  // namespace sluice
