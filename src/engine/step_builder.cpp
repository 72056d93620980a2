#include "engine/step_builder.h"

#include <algorithm>
#include <iterator>

#include "base/arithmetic.h"
#include "engine/drafting/head_drafter.h"

namespace sluice {
namespace {

// A step that is launched ahead is rolled back if the token in flight makes the guide constrain.
bool may_be_void(const Sequence& sequence) { return sequence.draws_in_flight > 0 && sequence.request.guide != nullptr; }

}  // namespace

StepBuilder::StepBuilder(const Workload& workload, bool roles_agree, Cache& cache, Roster& roster, Drafting& drafting)
    : limits_(workload.limits),
      generates_(workload.plan->generates()),
      needs_whole_runs_(workload.plan->needs_whole_runs()),
      tiles_are_runs_(workload.plan->image.bidirectional),
      roles_agree_(roles_agree),
      cache_(cache),
      roster_(roster),
      drafting_(drafting) {}

bool StepBuilder::build(Role role, bool device_is_busy) {
  std::ranges::copy_if(roster_.running(), std::back_inserter(batch_),
                       role == Role::Prompt ? &Sequence::in_prompt : &Sequence::generating);
  if (batch_.empty()) return false;
  step_.role = role;
  step_.runs.clear();
  step_.outputs.clear();
  flight_ = {.role = role};
  spare_outputs_ = limits_.outputs - static_cast<int>(batch_.size());
  if (role == Role::Prompt) {
    fill_prompt_step();
  } else {
    fill_generated_step(device_is_busy);
  }
  batch_.clear();
  flight_.begun = Clock::now();
  return !step_.runs.empty();
}

// The furthest position, up to `furthest`, at which the sequence's next run may end. If none may, it is not past `fed`.
int StepBuilder::legal_end(const Sequence& sequence, int furthest) const {
  const Request& request = sequence.request;
  if (needs_whole_runs_) return furthest < sequence.known ? sequence.fed : furthest;

  // Each row whose logits are wanted takes an output.
  if (request.on_logits && request.logits_from < sequence.prompt_length())
    furthest = std::min(furthest, std::max(request.logits_from, sequence.fed) + 1 + spare_outputs_);
  if (tiles_are_runs_) furthest = sequence.images.end_of_lone_run(sequence.fed, furthest);
  if (!cache_.has_state()) return furthest;

  // A state can resume only where a step left it at a page's edge. Where the next turn may resume within this reply, a
  // draft therefore stops so that the next run's state, which is one token further, is not past the next edge.
  if (step_.role == Role::Generated) {
    const int edge = round_down(sequence.known, kPageTokens) + kPageTokens;
    return roles_agree_ && furthest > sequence.known ? std::min(furthest, edge - 1) : furthest;
  }
  // A prompt's run ends at the edge before each resume point, and at an edge too wherever else it must end early, since
  // a back end's chunks of the delta rule start with the run.
  const auto point =
      std::ranges::lower_bound(sequence.resume_points, round_down(sequence.fed, kPageTokens) + kPageTokens);
  if (point != sequence.resume_points.end()) furthest = std::min(furthest, *point);
  return furthest < sequence.generated_from ? round_down(furthest, kPageTokens) : furthest;
}

// The shortest prompts go first, but the oldest is sure of half the step, or of all that it needs if it cannot be cut.
void StepBuilder::fill_prompt_step() {
  const auto rest = [](const SequencePtr& sequence) { return sequence->generated_from - sequence->fed; };
  const SequencePtr oldest = batch_.front();
  const int half = round_up(ceil_div(limits_.prompt_rows, 2), cache_.has_state() ? kPageTokens : 1);
  int reserved = needs_whole_runs_ ? rest(oldest) : std::min(rest(oldest), half);
  if (tiles_are_runs_) reserved = std::max(reserved, oldest->images.rest_of_tile(oldest->fed));
  std::ranges::stable_sort(batch_, {}, rest);
  for (const SequencePtr& sequence : batch_) {
    if (sequence == oldest) reserved = 0;
    const int room = limits_.prompt_rows - flight_.rows - reserved;
    const int end = legal_end(*sequence, sequence->fed + std::min(rest(sequence), room));
    if (end > sequence->fed) add_run(sequence, end);
  }
}

void StepBuilder::fill_generated_step(bool device_is_busy) {
  // A step without such a sequence would halve its speed, which costs more than the device's short wait.
  if (std::ranges::any_of(batch_, [&](const SequencePtr& sequence) { return must_wait(*sequence, device_is_busy); }))
    return;

  // Those that replay known tokens take the spare rows before any draft does. One that catches up may draft too.
  int spare_rows = limits_.generated_rows - static_cast<int>(batch_.size());
  size_t caught_up = 0;
  for (const SequencePtr& sequence : batch_) {
    const int replayed = sequence->to_replay();
    if (replayed == 0 || (replayed <= spare_rows && sequence->fed >= sequence->prompt_length())) {
      spare_rows -= replayed;
      batch_[caught_up++] = sequence;
      continue;
    }
    const int rows = legal_end(*sequence, sequence->fed + 1 + std::min(replayed, spare_rows)) - sequence->fed;
    if (add_run(sequence, sequence->fed + rows)) spare_rows -= rows - 1;
  }
  batch_.resize(caught_up);

  drafting_.append_drafts(batch_, std::min({spare_rows, spare_outputs_, limits_.draft_rows}), device_is_busy);
  for (const SequencePtr& sequence : batch_) add_next_tokens(sequence);
}

// Whether its next run needs the results of the steps in flight, and so cannot be made with kLastDrawn.
bool StepBuilder::must_wait(const Sequence& sequence, bool device_is_busy) {
  if (sequence.draws_in_flight > 0) {
    if (sequence.is_masked() || sequence.penalties.needs_last_token() || sequence.drafted > 0) return true;
    if (may_be_void(sequence) && cache_.spare_states() < std::ssize(batch_)) return true;
  } else if (!device_is_busy || !drafting_.shares_program()) {
    return false;
  }
  return drafting_.would_draft(sequence, static_cast<int>(batch_.size()));
}

// Up to the last known token and its draft, or else the token in flight.
void StepBuilder::add_next_tokens(const SequencePtr& sequence) {
  if (sequence->draft_length() > 0) {
    const int end = legal_end(*sequence, sequence->known + sequence->draft_length());
    if (end > sequence->known && add_run(sequence, end, end - sequence->known)) return;
  }
  sequence->drop_drafts();
  if (sequence->fed == sequence->known) sequence->tokens.push_back(kLastDrawn);
  if (add_run(sequence, sequence->known + sequence->draft_length())) return;
  sequence->drop_drafts();
  // Others will take its place in the program's journal and port, so it must compute its accepted drafts again.
  sequence->port_row = -1;
  sequence->fed -= std::exchange(sequence->unabsorbed, 0);
}

bool StepBuilder::add_run(const SequencePtr& sequence, int end, int drafted) {
  const int begin = sequence->fed;
  if (!cache_.extend(sequence->seat, end, drafted,
                     may_be_void(*sequence) ? Cache::Undo::Possible : Cache::Undo::Never)) {
    // A draft is simply dropped, and a state to write comes free with the steps of the others.
    if (drafted == 0 && cache_.spare_states() >= 0) roster_.note_starved();
    return false;
  }
  step_.runs.push_back({.sequence = sequence->seat,
                        .position = begin,
                        .tokens = std::span(sequence->tokens).subspan(begin, end - begin),
                        .page_tables = cache_.page_tables(sequence->seat),
                        .second_segment = sequence->request.second_segment,
                        .drafted = drafted,
                        .accepted = std::exchange(sequence->unabsorbed, 0)});
  sequence->images.describe(step_.runs.back());
  Flight::Part& part = flight_.parts.emplace_back(Flight::Part{sequence, end});
  add_outputs(*sequence, part);
  spare_outputs_ -= std::max(0, part.outputs - 1);
  flight_.rows += end - begin;
  flight_.drafted += drafted;
  sequence->fed = end;
  sequence->drafted = drafted;
  sequence->draws_in_flight += part.draws;
  return true;
}

void StepBuilder::add_outputs(const Sequence& sequence, Flight::Part& part) {
  const Request& request = sequence.request;
  const int last_known = sequence.known - 1;
  for (int position = request.on_logits ? sequence.fed : std::max(sequence.fed, last_known); position < part.end;
       ++position) {
    const bool draws = position >= last_known && request.max_tokens > 0;
    const bool scores = sequence.scores(position);
    if (!draws && !scores && (generates_ || position != last_known)) continue;
    Output output{.row = flight_.rows + position - sequence.fed,
                  .keep_logits = scores || request.top_logprobs.has_value()};
    if (draws) {
      output.draw = sequence.draw_at(position);
      if (limits_.port_rows > 0) {
        output.port_row =
            step_.role == Role::Prompt ? own_port_row(limits_, sequence) : static_cast<int>(step_.outputs.size());
      }
      if (part.draws++ == 0) part.first_port_row = output.port_row;
    }
    step_.outputs.push_back(output);
    ++part.outputs;
  }
}

}  // namespace sluice
