#pragma once

#include <deque>
#include <memory>
#include <string>
#include <vector>

#include "cache/cache.h"
#include "engine/drafting/drafting.h"
#include "engine/image_encoder.h"
#include "engine/metrics.h"
#include "engine/options.h"
#include "engine/roster.h"
#include "engine/step_builder.h"
#include "engine/tiers/tiered_cache.h"

namespace sluice {

// Keeps a program supplied with steps, and turns their results into tokens. It has no thread: its owner calls launch
// and collect in turn.
class Scheduler {
 public:
  // Loads the weights. `draft_model` is for DraftOptions::Source::Model.
  Scheduler(Backend& backend, const Workload& model, const EngineOptions& options, const Workload& draft_model = {},
            KeptConversations&& kept = {});

  void add(SequencePtr sequence) { roster_.add(std::move(sequence)); }

  // Ends cancelled sequences, starts waiting ones, and submits as many steps as may be in flight.
  void launch();

  // Waits for the oldest step in flight, and takes in its results. Without one, it waits a moment for the disk.
  void collect();

  // All that is left to do once launch or collect has thrown, which they do only if the device fails.
  void end_all(FinishReason reason, const std::string& error = {});

  bool idle() const {
    return roster_.waiting() == 0 && roster_.running().empty() && flights_.empty() && !tiers_->is_restoring() &&
           !cache_.has_backlog();
  }

  // The sequences that have advanced or ended, since the last call.
  std::vector<SequencePtr> take_news() { return roster_.take_news(); }

  // Once it is idle, and the last thing that it is asked.
  KeptConversations keep_conversations();

  EngineMetrics metrics() const;
  const Cache& cache() const { return cache_; }

 private:
  bool launch_step();
  bool awaits_images();
  void count_step(const Flight& flight);
  void take_in(const Flight::Part& part, std::span<const OutputResult> results);
  std::optional<FinishReason> take_draws(const Flight::Part& part, std::span<const OutputResult> draws);
  void settle_draft(Sequence& sequence, int drafted, int accepted);
  void settle_step_ahead(Sequence& sequence);

  const EngineOptions options_;
  const std::unique_ptr<Program> program_;
  EngineMetrics counters_;
  std::shared_ptr<TieredCache> tiers_;
  Cache& cache_ = tiers_->cache();
  Drafting drafting_;
  Roster roster_;
  StepBuilder builder_;
  ImageEncoder encoder_;

  std::deque<Flight> flights_;
  Role last_role_ = Role::Generated;
  Clock::time_point last_collected_;
};

}  // namespace sluice
