#pragma once

#include <array>
#include <vector>

#include "engine/drafting/drafter.h"

namespace sluice {

// A drafter that draws its guesses from a network. It draws with the sequence's own settings and noise, so at any
// temperature it agrees with the model about as often as their distributions overlap. It learns how often that is.
class TrainedDrafter : public Drafter {
 public:
  void start(const Sequence& sequence) override;
  void follow(const Sequence& sequence) override;
  double chance(const Sequence& sequence, int index) const override;
  void record(const Sequence& sequence, int drafted, int accepted) override;

 protected:
  explicit TrainedDrafter(int sequences) : records_(sequences) {}

 private:
  // Acceptance falls along a draft, and the drafts from the last depth on share an estimate.
  static constexpr int kDepths = 4;

  struct Record {
    int followed = 0;
    std::array<Estimate, kDepths> acceptance;
  };

  std::vector<Record> records_;
};

}  // namespace sluice
