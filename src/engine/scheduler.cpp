#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice {

Scheduler::Scheduler(std::unique_ptr<Program> program, const Workload& workload, const EngineOptions& options,
                     bool roles_agree, std::unique_ptr<Drafter> drafter)
    : program_(std::move(program)),
      limits_(workload.limits),
      options_(options),
      roles_agree_(roles_agree),
      store_(*program_, workload.plan->pools, options),
      cache_({.pools = workload.plan->pools,
              .pages = limits_.pages,
              .host_pages = store_.capacities(),
              .sequences = limits_.sequences,
              .states_within_pages = !options.same_bits},
             store_),
      drafting_(std::move(drafter), options, cache_.has_state()),
      free_slots_(limits_.sequences) {
  std::iota(free_slots_.rbegin(), free_slots_.rend(), 0);
}

void Scheduler::add(SequencePtr sequence) {
  waiting_.push_back(std::move(sequence));
  admission_due_ = true;
}

void Scheduler::launch() {
  end_cancelled();
  while (std::ssize(flights_) < (options_.launch_ahead ? Program::kMaxStepsInFlight : 1)) {
    if (starved_) {
      if (!flights_.empty()) return;  // they may end a sequence, and none can be paused in flight
      pause_youngest();
    }
    admit();
    if (!launch_step()) return;
  }
}

void Scheduler::end_cancelled() {
  std::vector<SequencePtr> cancelled;
  const auto is_cancelled = [](const SequencePtr& sequence) { return sequence->channel->cancelled(); };
  std::ranges::copy_if(running_, std::back_inserter(cancelled), is_cancelled);
  std::ranges::copy_if(waiting_, std::back_inserter(cancelled), is_cancelled);
  for (const SequencePtr& sequence : cancelled) end(sequence, FinishReason::Cancelled);
}

// In order of arrival, so that a long prompt is not passed for ever by short ones that fit.
void Scheduler::admit() {
  if (!std::exchange(admission_due_, false) && !running_.empty()) return;
  for (size_t next = 0; next < waiting_.size() && !free_slots_.empty();) {
    const SequencePtr sequence = waiting_[next];
    if (awaits_shared_prompt(*sequence)) {
      ++next;
    } else if (!start(sequence)) {
      return require(!running_.empty(), "the cache is too small for one sequence");
    }
  }
}

// Whether a running sequence is about to compute a page that this one could then take from the cache.
bool Scheduler::awaits_shared_prompt(const Sequence& sequence) const {
  return sequence.request.reuse_cache && std::ranges::any_of(running_, [&](const SequencePtr& other) {
           const int page_end = (other->fed / kPageTokens + 1) * kPageTokens;
           return page_end <= other->generated_from && page_end < sequence.generated_from &&
                  other->prefix(page_end) == sequence.prefix(page_end);
         });
}

bool Scheduler::start(const SequencePtr& sequence) {
  const Request& request = sequence->request;
  int reusable = request.reuse_cache ? sequence->known - 1 : 0;  // the last token is computed for its logits
  if (!roles_agree_) reusable = std::min(reusable, sequence->generated_from);
  if (sequence->scores(request.logits_from)) reusable = std::min(reusable, request.logits_from);
  const Prefix prefix = sequence->prefix(reusable);
  sequence->add_resume_point(cache_.shared_length(prefix));  // where two prompts part, a third may well
  const auto hit = cache_.open(free_slots_.back(), prefix, sequence->known, sequence->resume_points);
  if (!hit) return false;

  sequence->slot = free_slots_.back();
  sequence->fed = *hit;
  free_slots_.pop_back();
  std::erase(waiting_, sequence);
  running_.push_back(sequence);
  drafting_.start(*sequence);
  if (std::exchange(sequence->started, true)) return true;

  Usage& usage = sequence->news.usage;
  usage.started = usage.first_token = usage.last_token = Clock::now();
  usage.cached_tokens = *hit;
  counters_.prompt_tokens += usage.prompt_tokens;
  counters_.cached_tokens += usage.cached_tokens;
  try {
    sequence->update_mask();
  } catch (const std::exception& error) {
    end(sequence, FinishReason::Failed, error.what());
  }
  return true;
}

// It will be replayed from what the cache then still has, with each token in the role it had, and so keep its bits.
void Scheduler::pause_youngest() {
  const SequencePtr sequence = running_.back();
  vacate(*sequence);
  waiting_.push_front(sequence);
  admission_due_ = false;
  ++counters_.pauses;
}

void Scheduler::vacate(Sequence& sequence) {
  cache_.close(sequence.slot);
  free_slots_.push_back(std::exchange(sequence.slot, -1));
  std::erase_if(running_, [&](const SequencePtr& other) { return other.get() == &sequence; });
  starved_ = false;
}

void Scheduler::end(const SequencePtr& sequence, FinishReason reason, const std::string& error) {
  if (sequence->slot >= 0) {
    vacate(*sequence);
  } else {
    std::erase(waiting_, sequence);
  }
  admission_due_ = true;
  sequence->news.finish = reason;
  sequence->news.error = error;
  announce(sequence);
  switch (reason) {
    case FinishReason::Cancelled: ++counters_.cancelled_requests; break;
    case FinishReason::Failed: ++counters_.failed_requests; break;
    default: ++counters_.completed_requests;
  }
}

void Scheduler::end_all(FinishReason reason, const std::string& error) {
  std::vector<SequencePtr> all = running_;
  all.insert(all.end(), waiting_.begin(), waiting_.end());
  for (const SequencePtr& sequence : all) end(sequence, reason, error);
  if (reason == FinishReason::Failed) flights_.clear();
}

void Scheduler::announce(const SequencePtr& sequence) {
  if (!std::exchange(sequence->has_news, true)) news_.push_back(sequence);
}

std::vector<Scheduler::SequencePtr> Scheduler::take_news() {
  for (const SequencePtr& sequence : news_) sequence->has_news = false;
  return std::exchange(news_, {});
}

// A step need not have run for its known tokens to be final: whatever reads their pages comes after it.
void Scheduler::commit(Sequence& sequence, int end) {
  const int begin = cache_.committed(sequence.slot);
  if (end <= begin) return;
  cache_.commit(sequence.slot, sequence.known_tokens().subspan(begin, end - begin),
                roles_agree_ || end <= sequence.generated_from);
}

void Scheduler::collect() {
  if (flights_.empty()) return;
  std::span<const OutputResult> results = program_->collect();
  const Flight flight = std::move(flights_.front());
  flights_.pop_front();

  const Clock::time_point begun = std::max(flight.begun, last_collected_);
  last_collected_ = Clock::now();
  const double seconds = seconds_between(begun, last_collected_);
  const int sequences = static_cast<int>(flight.runs.size());
  if (flight.role == Role::Prompt) {
    ++counters_.prompt_steps;
    counters_.prompt_seconds += seconds;
  } else {
    ++counters_.generated_steps;
    counters_.generated_seconds += seconds;
    if (flight.rows == sequences + flight.drafted) drafting_.record_step(sequences, flight.drafted, seconds);
  }

  for (const LaunchedRun& run : flight.runs) {
    try {
      if (!run.sequence->news.finish) take_in(run, results.first(run.outputs));
    } catch (const std::exception& error) {
      end(run.sequence, FinishReason::Failed, error.what());
    }
    results = results.subspan(run.outputs);
  }
}

namespace {

void require_finite(const OutputResult& result, int position) {
  require(result.status != OutputResult::Status::NotFinite,
          "the logits at position {} are not finite; the model's weights may be corrupt", position);
}

}  // namespace

void Scheduler::take_in(const LaunchedRun& run, std::span<const OutputResult> results) {
  Sequence& sequence = *run.sequence;
  for (int position = run.end - run.outputs; position < run.end && sequence.scores(position); ++position) {
    const OutputResult& result = results[position - (run.end - run.outputs)];
    require_finite(result, position);
    sequence.request.on_logits(position, result.logits);
    sequence.request.logits_from = position + 1;  // in case it is paused
  }

  const bool complete = sequence.request.max_tokens == 0 && run.end == sequence.known;
  if (run.draws == 0 && !complete) return;
  Usage& usage = sequence.news.usage;
  if (usage.generated_tokens == 0) usage.first_token = last_collected_;
  usage.last_token = last_collected_;
  const auto finish = complete ? FinishReason::Length : take_draws(sequence, results.last(run.draws));
  if (finish) end(run.sequence, *finish);
  announce(run.sequence);
}

// Each draw after the first stands only if the one before it gave the token that was drafted in its place.
std::optional<FinishReason> Scheduler::take_draws(Sequence& sequence, std::span<const OutputResult> draws) {
  const int drafted = std::exchange(sequence.drafted, 0);
  sequence.draws_in_flight -= static_cast<int>(draws.size());
  std::optional<FinishReason> finish;
  int accepted = 0;
  for (int index = 0; index <= accepted && !finish; ++index) {
    const OutputResult& draw = draws[index];
    if (index > 0 && !sequence.mask_is_moot(draw.token)) break;
    require_finite(draw, sequence.known - 1);
    if (index < drafted && draw.token == sequence.tokens[sequence.known]) ++accepted;
    finish = sequence.accept(draw);
    ++counters_.generated_tokens;
  }

  if (drafted == 0) {
    // A step launched past the end is left uncommitted, which rolls it back when the sequence closes.
    if (!finish) commit(sequence, std::min(sequence.fed, sequence.known));
    return finish;
  }
  sequence.tokens.resize(sequence.known);
  // A state cannot go back to the middle of a step, so it goes back to the start, and the next run replays from there.
  const bool cut_short = sequence.fed > sequence.known - 1;
  sequence.fed = cut_short && cache_.has_state() ? cache_.committed(sequence.slot) : sequence.known - 1;
  commit(sequence, sequence.fed);
  cache_.roll_back(sequence.slot);
  drafting_.record_draft(sequence, drafted, accepted);
  sequence.news.usage.drafted_tokens += drafted;
  sequence.news.usage.accepted_tokens += accepted;
  counters_.drafted_tokens += drafted;
  counters_.accepted_tokens += accepted;
  return finish;
}

EngineMetrics Scheduler::metrics() const {
  EngineMetrics metrics = counters_;
  const Cache::Occupancy occupancy = cache_.occupancy();
  metrics.running = static_cast<int>(running_.size());
  metrics.waiting = static_cast<int>(waiting_.size());
  metrics.pages = occupancy.pages;
  metrics.used_pages = occupancy.used;
  metrics.cached_pages = occupancy.idle;
  metrics.cache_ram_bytes = store_.taken_bytes();
  metrics.cache_ram_limit = store_.capacity_bytes();
  return metrics;
}

}  // namespace sluice
