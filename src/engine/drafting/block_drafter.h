#pragma once

#include <vector>

#include "cache/cache.h"
#include "engine/drafting/candidates.h"
#include "engine/drafting/trained_drafter.h"
#include "engine/options.h"

namespace sluice {

// Drafts with a Draft pass that takes a whole block in one step. The pass gives candidates for each position, and the
// host picks among them in order, so that each pick can depend on the last: through DFlash2's selector, a guide or a
// penalty. As with a head, the text pass keeps its cache.
class BlockDrafter final : public TrainedDrafter {
 public:
  // The program and the cache must outlive it.
  BlockDrafter(Program& program, Cache& cache, const Workload& model, int max_tokens);

  double chance(const Sequence& sequence, int index) const override;
  int steps_for(int /*tokens*/) const override { return 1; }
  bool shares_program() const override { return true; }
  bool append(std::span<const Order> orders) override;

 private:
  std::vector<Order> submit(std::span<const Order> orders);
  std::vector<Candidate> scored(std::span<const float> row, Token before) const;

  Program& program_;
  Cache& cache_;
  const Limits limits_;
  const BlockDrafting& blocks_;
  const int most_tokens_;
};

}  // namespace sluice
