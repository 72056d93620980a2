#pragma once

#include <memory>
#include <vector>

#include "cache/cache.h"
#include "engine/drafting/stepwise_drafter.h"
#include "engine/options.h"
#include "engine/tiers/tiered_cache.h"

namespace sluice {

// Drafts with a smaller model, which has a program and a cache of its own. Only known tokens are committed there. No
// bit of a draft reaches a reply, so that cache serves any token whatever its role.
class ModelDrafter final : public StepwiseDrafter {
 public:
  ModelDrafter(Backend& backend, const Workload& model);

  void start(const Sequence& sequence) override;
  void stop(const Sequence& sequence) override;
  void follow(const Sequence& sequence) override;
  double chance(const Sequence& sequence, int index) const override;
  bool append(std::span<const Order> orders) override;

 private:
  struct Progress {
    bool is_open = false;  // in the cache
    int checked = 0;       // tokens that are known to be in its vocabulary, whose padding may differ
  };

  int lag(const Sequence& sequence) const { return sequence.known - 1 - cache_.committed(sequence.seat); }
  int read_prompt(const Sequence& sequence, int most);
  std::optional<Run> run_of(const Sequence& sequence, int begin, int end);
  std::optional<Guess> next_guess(Sequence& sequence, int depth) override;
  void submitted(const Sequence& sequence, int depth) override;
  void commit(const Sequence& sequence, int end);

  const Limits limits_;
  const int vocabulary_;
  const std::unique_ptr<Program> program_;
  TieredCache tiers_;  // of which it has only the device
  Cache& cache_ = tiers_.cache();
  std::vector<Progress> progress_;
};

}  // namespace sluice
