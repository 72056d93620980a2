#include "engine/roster.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace sluice {

Roster::Roster(int seats, bool roles_agree, TieredCache& tiers, Drafting& drafting, EngineMetrics& counters)
    : roles_agree_(roles_agree),
      tiers_(tiers),
      cache_(tiers.cache()),
      drafting_(drafting),
      counters_(counters),
      free_seats_(seats) {
  std::iota(free_seats_.rbegin(), free_seats_.rend(), 0);
}

void Roster::add(SequencePtr sequence) {
  waiting_.push_back(std::move(sequence));
  admission_due_ = true;
}

// In order of arrival, so that a long prompt is not passed for ever by short ones that fit.
void Roster::admit() {
  if (!std::exchange(admission_due_, false) && (!running_.empty() || tiers_.is_restoring())) return;
  for (size_t next = 0; next < waiting_.size() && !free_seats_.empty();) {
    const SequencePtr sequence = waiting_[next];
    if (awaits_shared_prompt(*sequence) || awaits_disk(*sequence)) {
      ++next;
    } else if (!start(sequence)) {
      return require(!running_.empty() || tiers_.is_restoring(), "the cache is too small for one sequence");
    }
  }
}

// Whether a running sequence is about to compute a page that this one could then take from the cache.
bool Roster::awaits_shared_prompt(const Sequence& sequence) const {
  return sequence.request.reuse_cache && std::ranges::any_of(running_, [&](const SequencePtr& other) {
           const int page_end = (other->fed / kPageTokens + 1) * kPageTokens;
           return page_end <= other->generated_from && page_end < sequence.generated_from &&
                  other->prefix(page_end) == sequence.prefix(page_end);
         });
}

Prefix Roster::reusable_prefix(const Sequence& sequence) const {
  const Request& request = sequence.request;
  int reusable = request.reuse_cache ? sequence.known - 1 : 0;  // the last token is computed for its logits
  if (!roles_agree_) reusable = std::min(reusable, sequence.generated_from);
  if (sequence.scores(request.logits_from)) reusable = std::min(reusable, request.logits_from);
  return sequence.prefix(reusable);
}

bool Roster::awaits_disk(const Sequence& sequence) {
  return sequence.request.reuse_cache && tiers_.delays(reusable_prefix(sequence), sequence.known);
}

bool Roster::start(const SequencePtr& sequence) {
  const Prefix prefix = reusable_prefix(*sequence);
  sequence->add_resume_point(cache_.shared_length(prefix));  // where two prompts part, a third may well
  const auto hit = cache_.open(free_seats_.back(), prefix, sequence->known, sequence->resume_points);
  if (!hit) return false;

  sequence->seat = free_seats_.back();
  sequence->fed = *hit;
  free_seats_.pop_back();
  std::erase(waiting_, sequence);
  running_.push_back(sequence);
  drafting_.start(*sequence);
  if (std::exchange(sequence->started, true)) return true;

  Usage& usage = sequence->news.usage;
  usage.started = usage.first_token = usage.last_token = Clock::now();
  usage.cached_tokens = usage.prompt_done = *hit;
  const Cache::Origins& origins = cache_.origins(sequence->seat);
  usage.matched_tokens = origins.matched;
  usage.ram_tokens = origins.from_ram;
  usage.disk_tokens = origins.from_disk;
  counters_.prompt_tokens += usage.prompt_tokens;
  counters_.cached_tokens += usage.cached_tokens;
  try {
    sequence->update_mask();
  } catch (const std::exception& error) {
    end(sequence, FinishReason::Failed, error.what());
  }
  return true;
}

void Roster::commit(const Sequence& sequence, int end) {
  const int begin = cache_.committed(sequence.seat);
  if (end <= begin) return;
  const bool shareable = roles_agree_ || end <= sequence.generated_from;
  cache_.commit(sequence.seat, sequence.known_tokens().subspan(begin, end - begin), shareable);
}

// It will be replayed from what the cache then still has, with each token in the role it had, and so keep its bits.
void Roster::pause_youngest() {
  const SequencePtr sequence = running_.back();
  vacate(*sequence);
  waiting_.push_front(sequence);
  admission_due_ = false;
  ++counters_.pauses;
}

void Roster::vacate(Sequence& sequence) {
  drafting_.stop(sequence);
  cache_.close(sequence.seat);
  sequence.unabsorbed = 0;
  sequence.port_row = -1;
  free_seats_.push_back(std::exchange(sequence.seat, -1));
  std::erase_if(running_, [&](const SequencePtr& other) { return other.get() == &sequence; });
  starved_ = false;
}

void Roster::end(const SequencePtr& sequence, FinishReason reason, const std::string& error) {
  if (sequence->seat >= 0) {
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

std::vector<SequencePtr> Roster::everyone() const {
  std::vector<SequencePtr> all = running_;
  all.insert(all.end(), waiting_.begin(), waiting_.end());
  return all;
}

void Roster::end_cancelled() {
  const auto is_cancelled = [](const SequencePtr& sequence) { return sequence->channel->cancelled(); };
  if (std::ranges::none_of(running_, is_cancelled) && std::ranges::none_of(waiting_, is_cancelled)) return;
  for (const SequencePtr& sequence : everyone()) {
    if (is_cancelled(sequence)) end(sequence, FinishReason::Cancelled);
  }
}

void Roster::end_all(FinishReason reason, const std::string& error) {
  for (const SequencePtr& sequence : everyone()) end(sequence, reason, error);
}

void Roster::announce(const SequencePtr& sequence) {
  if (!std::exchange(sequence->has_news, true)) news_.push_back(sequence);
}

std::vector<SequencePtr> Roster::take_news() {
  for (const SequencePtr& sequence : news_) sequence->has_news = false;
  return std::exchange(news_, {});
}

}  // namespace sluice
