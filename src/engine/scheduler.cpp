#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "engine/drafting/block_drafter.h"
#include "engine/drafting/head_drafter.h"
#include "engine/drafting/model_drafter.h"

namespace sluice {
namespace {

std::unique_ptr<Drafter> trained_drafter(Backend& backend, Program& program, Cache& cache, const Workload& model,
                                         const Workload& draft_model, const DraftOptions& options) {
  if (options.source == DraftOptions::Source::Model) return std::make_unique<ModelDrafter>(backend, draft_model);
  if (options.source != DraftOptions::Source::Head) return nullptr;
  if (model.plan->blocks) return std::make_unique<BlockDrafter>(program, cache, model, options.max_tokens);
  return std::make_unique<HeadDrafter>(program, cache, model, options);
}

std::shared_ptr<TieredCache> tiers_for(Program& program, const Workload& model, const EngineOptions& options,
                                       KeptConversations kept) {
  if (!kept) return std::make_shared<TieredCache>(program, model, options);
  kept->attach(program);
  return kept;
}

void require_finite(const OutputResult& result, int position) {
  require(result.status != OutputResult::Status::NotFinite,
          "the {} at position {} are not finite; the model's weights may be corrupt",
          result.vector.empty() ? "logits" : "outputs", position);
}

}  // namespace

Scheduler::Scheduler(Backend& backend, const Workload& model, const EngineOptions& options, const Workload& draft_model,
                     KeptConversations&& kept)
    : options_(options),
      program_(backend.compile(*model.plan, model.limits)),
      tiers_(tiers_for(*program_, model, options, std::move(kept))),
      drafting_(trained_drafter(backend, *program_, cache_, model, draft_model, options.draft), options,
                model.limits.sequences),
      roster_(model.limits.sequences, backend.device().roles_agree, *tiers_, drafting_, counters_),
      builder_(model, backend.device().roles_agree, cache_, roster_, drafting_),
      encoder_(*program_, model) {}

void Scheduler::launch() {
  roster_.end_cancelled();
  if (tiers_->advance_restore(/*may_wait=*/false)) roster_.review_admission();
  while (std::ssize(flights_) < (options_.launch_ahead ? Program::kMaxStepsInFlight : 1)) {
    if (roster_.is_starved()) {
      if (!flights_.empty()) return;  // they may end a sequence, and none can be paused in flight
      roster_.pause_youngest();
    }
    roster_.admit();
    if (!launch_step()) return;
  }
}

// A step has one role. The roles take turns, so that a long prompt stalls a stream by one chunk at most.
bool Scheduler::launch_step() {
  const auto any = [&](auto test) { return std::ranges::any_of(roster_.running(), test); };
  const bool prompts_turn = last_role_ == Role::Generated || options_.prompts_first || !any(&Sequence::generating);
  const Role role = prompts_turn && any(&Sequence::in_prompt) ? Role::Prompt : Role::Generated;
  if (role == Role::Prompt && awaits_images()) return false;
  if (!builder_.build(role, !flights_.empty())) return false;

  program_->submit(builder_.step());
  for (const Flight::Part& part : flights_.emplace_back(builder_.take_flight()).parts) {
    Sequence& sequence = *part.sequence;
    if (role == Role::Prompt) sequence.images.drop_rows_before(part.end);
    // A state that has taken in a token which is still in flight may have to be dropped.
    const bool is_ahead = part.end - sequence.drafted > sequence.known;
    if (!is_ahead || !cache_.has_state()) roster_.commit(sequence, std::min(part.end, sequence.known));
  }
  last_role_ = role;
  if (role == Role::Prompt) roster_.review_admission();
  return true;
}

// Encoding one tile takes the prompts' turn, once the steps in flight have ended.
bool Scheduler::awaits_images() {
  for (const SequencePtr& sequence : roster_.running()) {
    PromptImages::Tile* tile = sequence->in_prompt() ? encoder_.next_missing(*sequence) : nullptr;
    if (tile == nullptr) continue;
    if (!flights_.empty()) return true;
    const Clock::time_point begun = Clock::now();
    encoder_.encode(*sequence, *tile);
    const double seconds = seconds_between(begun, Clock::now());
    ++sequence->news.usage.encoded_tiles;
    sequence->news.usage.image_seconds += seconds;
    counters_.prompt_seconds += seconds;
    last_role_ = Role::Prompt;
    return true;
  }
  return false;
}

void Scheduler::end_all(FinishReason reason, const std::string& error) {
  roster_.end_all(reason, error);
  if (reason == FinishReason::Failed) flights_.clear();
}

void Scheduler::collect() {
  if (flights_.empty()) {
    if (tiers_->advance_restore(/*may_wait=*/true)) roster_.review_admission();
    return tiers_->catch_up();
  }
  std::span<const OutputResult> results = program_->collect();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();
  count_step(flight);
  for (const Flight::Part& part : flight.parts) {
    try {
      if (!part.sequence->news.finish) take_in(part, results.first(part.outputs));
    } catch (const std::exception& error) {
      roster_.end(part.sequence, FinishReason::Failed, error.what());
    }
    results = results.subspan(part.outputs);
  }
  tiers_->prepare_memory();
}

void Scheduler::count_step(const Flight& flight) {
  const Clock::time_point free_since = std::exchange(last_collected_, Clock::now());
  const double seconds = seconds_between(std::max(flight.begun, free_since), last_collected_);
  if (flight.role == Role::Prompt) {
    ++counters_.prompt_steps;
    counters_.prompt_seconds += seconds;
    return;
  }
  ++counters_.generated_steps;
  counters_.generated_seconds += seconds + drafting_.take_drafting_seconds();
  const int sequences = static_cast<int>(flight.parts.size());
  if (flight.rows == sequences + flight.drafted) drafting_.record_step(sequences, flight.drafted, seconds);
}

void Scheduler::take_in(const Flight::Part& part, std::span<const OutputResult> results) {
  Sequence& sequence = *part.sequence;
  const int first = part.end - part.outputs;
  for (int position = first; position < part.end && sequence.scores(position); ++position) {
    require_finite(results[position - first], position);
    sequence.request.on_logits(position, results[position - first].logits);
    sequence.request.logits_from = position + 1;  // in case it is paused
  }

  Usage& usage = sequence.news.usage;
  usage.prompt_done = std::clamp(part.end, usage.prompt_done, usage.prompt_tokens);
  roster_.announce(part.sequence);
  const bool is_complete = sequence.is_complete_at(part.end);
  if (part.draws == 0 && !is_complete) return;
  if (usage.generated_tokens == 0) usage.first_token = last_collected_;
  usage.last_token = last_collected_;
  if (is_complete && !results.empty()) {
    require_finite(results.back(), part.end - 1);
    sequence.news.vector.assign(results.back().vector.begin(), results.back().vector.end());
  }
  const auto finish = is_complete ? FinishReason::Length : take_draws(part, results.last(part.draws));
  if (finish) roster_.end(part.sequence, *finish);
}

// Each draw after the first stands only if the one before it gave the token that was drafted in its place.
std::optional<FinishReason> Scheduler::take_draws(const Flight::Part& part, std::span<const OutputResult> draws) {
  Sequence& sequence = *part.sequence;
  sequence.draws_in_flight -= part.draws;
  if (std::exchange(sequence.draw_is_void, false)) return std::nullopt;

  const int drafted = std::exchange(sequence.drafted, 0);
  const int agreed = drafting_.count_agreed(std::span(sequence.tokens).subspan(sequence.known, drafted), draws);
  std::optional<FinishReason> finish;
  int taken = 0;
  for (; taken <= agreed && !finish; ++taken) {
    OutputResult draw = draws[taken];
    require_finite(draw, sequence.known - 1);
    if (taken < agreed) draw.token = sequence.tokens[sequence.known];
    finish = sequence.accept(draw);
    ++counters_.generated_tokens;
  }
  sequence.port_row = part.first_port_row < 0 ? -1 : part.first_port_row + taken - 1;

  if (drafted > 0) settle_draft(sequence, drafted, std::min(taken, agreed));
  // A step launched past the end is left uncommitted, which rolls it back when the sequence closes.
  if (finish) return finish;
  sequence.update_mask();
  if (sequence.draws_in_flight > 0) settle_step_ahead(sequence);
  return std::nullopt;
}

void Scheduler::settle_draft(Sequence& sequence, int drafted, int accepted) {
  sequence.drop_drafts();
  sequence.fed = sequence.known - 1;
  if (cache_.has_state()) {
    sequence.unabsorbed = sequence.fed - cache_.committed(sequence.seat);
  } else {
    roster_.commit(sequence, sequence.fed);
    cache_.roll_back(sequence.seat);
  }
  drafting_.record_draft(sequence, drafted, accepted);
  sequence.news.usage.drafted_tokens += drafted;
  sequence.news.usage.accepted_tokens += accepted;
  counters_.drafted_tokens += drafted;
  counters_.accepted_tokens += accepted;
}

// The step in flight has the token that has just come. It stands, unless that token has made the guide constrain.
void Scheduler::settle_step_ahead(Sequence& sequence) {
  if (!sequence.is_masked()) return roster_.commit(sequence, sequence.known);
  sequence.draw_is_void = true;
  sequence.fed = sequence.known - 1;
  sequence.port_row = -1;
  cache_.roll_back(sequence.seat);
}

KeptConversations Scheduler::keep_conversations() {
  tiers_->detach();
  return tiers_;
}

EngineMetrics Scheduler::metrics() const {
  EngineMetrics metrics = counters_;
  const Cache::Occupancy occupancy = cache_.occupancy();
  metrics.running = static_cast<int>(roster_.running().size());
  metrics.pages = occupancy.pages;
  metrics.used_pages = occupancy.used;
  metrics.cached_pages = occupancy.idle;
  metrics.cache_ram_bytes = tiers_->ram_bytes();
  metrics.cache_ram_limit = tiers_->ram_limit();
  return metrics;
}

}  // namespace sluice
