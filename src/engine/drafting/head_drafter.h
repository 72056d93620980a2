#pragma once

#include "cache/cache.h"
#include "engine/drafting/shortlist.h"
#include "engine/drafting/stepwise_drafter.h"
#include "engine/options.h"

namespace sluice {

// A port has a row for each output of a Generated step, and then one for each sequence, which its prompt and its drafts
// use.
inline int port_rows_for(const Limits& limits) { return limits.outputs + limits.sequences; }
inline int own_port_row(const Limits& limits, const Sequence& sequence) { return limits.outputs + sequence.seat; }

// Drafts with the plan's Draft pass. Each step takes a token and the state before it from a port, and gives the next of
// both. The text pass keeps any cache that the head has, so a cache hit, a pause and a rejection need nothing of this
// class.
class HeadDrafter final : public StepwiseDrafter {
 public:
  // The program and the cache must outlive it.
  HeadDrafter(Program& program, Cache& cache, const Workload& model, const DraftOptions& options);

  void start(const Sequence& sequence) override;
  void follow(const Sequence& sequence) override;
  double chance(const Sequence& sequence, int index) const override;
  bool shares_program() const override { return true; }
  bool append(std::span<const Order> orders) override;

 private:
  std::optional<Guess> next_guess(Sequence& sequence, int depth) override;

  bool still_has_window(const Run& run) const;

  Program& program_;
  Cache& cache_;
  Limits limits_;
  std::vector<Retention> pools_;
  Shortlist shortlist_;
  bool has_own_cache_;  // if not, it attends to what the model has cached
};

}  // namespace sluice
