#pragma once

#include "engine/drafting/drafter.h"

namespace sluice {

// Learns from the clock what drafting costs on this model and device, in shares of a step without drafts.
class DraftCost {
 public:
  void record_step(int sequences, int drafted, double seconds);
  void record_drafter(int steps, double seconds);

  // Drafted steps are judged against a recent one without drafts, so now and then there must be one.
  bool needs_plain_step(int sequences) const { return sequences != plain_sequences_ || plain_age_ >= kMaxPlainAge; }

  // What checking a drafted token adds to the model's step.
  double per_token() const;
  // What one of a trained drafter's own steps takes.
  double per_drafter_step() const { return per_drafter_step_.value(); }
  // What the device waits for the host, when a step cannot be launched ahead.
  double wait() const;

 private:
  static constexpr int kMaxPlainAge = 128;
  static constexpr double kGuess = 0.05;  // low, so that drafting gets tried

  int plain_sequences_ = 0;
  int plain_age_ = 0;
  double plain_seconds_ = 0;
  Estimate per_token_{kGuess, 2};
  Estimate per_drafter_step_{kGuess, 1};
};

}  // namespace sluice
