#pragma once

#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "backend/step.h"
#include "engine/drafting/draft_cost.h"
#include "engine/drafting/drafter.h"
#include "engine/drafting/synthetic_acceptance.h"
#include "engine/options.h"

namespace sluice {

// Decides for each sequence which drafter guesses and how many tokens: whatever gives the most tokens a second, which
// may be no draft. Its choices depend on the clock, and a reply depends on none of them.
class Drafting {
 public:
  // `trained` is null unless the options' source is a model or a head.
  Drafting(std::unique_ptr<Drafter> trained, const EngineOptions& options, int sequences);

  void start(const Sequence& sequence);
  void stop(const Sequence& sequence);

  bool shares_program() const;

  // For a sequence in a batch of so many: whether to wait for the steps in flight, and draft after them.
  bool would_draft(const Sequence& sequence, int batch);

  // Adds drafts, of `room` tokens in all, to those sequences that have no draw in flight.
  void append_drafts(std::span<const SequencePtr> batch, int room, bool device_is_busy);

  // How many of the drafts, from the first, the draws confirm.
  int count_agreed(std::span<const Token> drafts, std::span<const OutputResult> draws);

  void record_draft(const Sequence& sequence, int drafted, int accepted);
  void record_step(int sequences, int drafted, double seconds) { cost_.record_step(sequences, drafted, seconds); }
  // The time that drafters have taken since the last call.
  double take_drafting_seconds() { return std::exchange(drafting_seconds_, 0); }

 private:
  struct Source {
    std::unique_ptr<Drafter> drafter;
    std::vector<Drafter::Order> orders;
  };
  struct Choice {
    Source* source = nullptr;
    int tokens = 0;
    double speed = 0;  // as a multiple of that without a draft
  };

  Choice choose(const Sequence& sequence, int batch, int room, bool device_is_busy);
  Choice best_of(Source& source, const Sequence& sequence, int batch, int most) const;
  void fill_orders(Source& source);

  DraftOptions options_;
  bool launches_ahead_;
  std::vector<Source> sources_;
  std::vector<Drafter*> last_drafter_;  // by seat
  std::optional<SyntheticAcceptance> synthetic_;
  DraftCost cost_;
  double drafting_seconds_ = 0;
};

}  // namespace sluice
