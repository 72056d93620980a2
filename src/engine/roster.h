#pragma once

#include <deque>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "engine/drafting/drafting.h"
#include "engine/metrics.h"
#include "engine/sequence.h"
#include "engine/tiers/tiered_cache.h"

namespace sluice {

// Who waits and who runs. A running sequence has a seat, under which the cache and the drafters know it.
class Roster {
 public:
  // `roles_agree` lets the cache serve generated tokens. The references must outlive it.
  Roster(int seats, bool roles_agree, TieredCache& tiers, Drafting& drafting, EngineMetrics& counters);

  void add(SequencePtr sequence);

  // Starts those that wait, as far as there are seats and pages.
  void admit();
  // Something has happened that may let a waiting sequence start.
  void review_admission() { admission_due_ = true; }

  // Makes the sequence's positions up to `end` final. A step need not have run for that: whatever reads their pages
  // comes after it.
  void commit(const Sequence& sequence, int end);

  void pause_youngest();
  void end(const SequencePtr& sequence, FinishReason reason, const std::string& error = {});
  void end_cancelled();
  void end_all(FinishReason reason, const std::string& error);

  void announce(const SequencePtr& sequence);
  // The sequences that have been announced or have ended, since the last call.
  std::vector<SequencePtr> take_news();

  // Oldest first.
  std::span<const SequencePtr> running() const { return running_; }
  int waiting() const { return static_cast<int>(waiting_.size()); }

  // A running sequence could not get a page, and none has left since.
  bool is_starved() const { return starved_; }
  void note_starved() { starved_ = true; }

 private:
  bool awaits_shared_prompt(const Sequence& sequence) const;
  Prefix reusable_prefix(const Sequence& sequence) const;
  bool awaits_disk(const Sequence& sequence);
  bool start(const SequencePtr& sequence);
  void vacate(Sequence& sequence);
  std::vector<SequencePtr> everyone() const;

  const bool roles_agree_;
  TieredCache& tiers_;
  Cache& cache_;
  Drafting& drafting_;
  EngineMetrics& counters_;

  std::deque<SequencePtr> waiting_;
  std::vector<SequencePtr> running_;
  std::vector<int> free_seats_;
  std::vector<SequencePtr> news_;
  bool admission_due_ = false;
  bool starved_ = false;
};

}  // namespace sluice
