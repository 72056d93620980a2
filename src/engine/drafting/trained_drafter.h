#pragma once

#include <array>
#include <optional>
#include <vector>

#include "backend/backend.h"
#include "engine/drafting/drafter.h"

namespace sluice {

// A drafter that draws its guesses from a network, one step for each. It draws with the sequence's own settings and
// noise, so at any temperature it agrees with the model about as often as their distributions overlap.
class TrainedDrafter : public Drafter {
 public:
  void start(const Sequence& sequence) override;
  void follow(const Sequence& sequence) override;
  double chance(const Sequence& sequence, int index) const override;
  int steps_for(int tokens) const override { return tokens; }
  void record(const Sequence& sequence, int drafted, int accepted) override;

 protected:
  // `vocabulary` is that of its own logits.
  TrainedDrafter(int sequences, int vocabulary) : vocabulary_(vocabulary), records_(sequences) {}

  // Adds the drafts. Each step is launched before the last one's tokens are known, so that the device does not wait,
  // and a guide's masks are worked out meanwhile.
  void draw_drafts(Program& program, Pass::Kind pass, std::span<const Order> orders);

  struct Guess {
    Run run;  // its last row gives the token
    int port_row = -1;
    int noise_shift = 0;
  };
  // For draft number `depth`. The sequence's tokens end with the drafts so far, of which the last is kLastDrawn. None
  // if there is no room for it.
  virtual std::optional<Guess> next_guess(Sequence& sequence, int depth) = 0;
  // That guess has been submitted.
  virtual void submitted(const Sequence& /*sequence*/, int /*depth*/) {}

 private:
  // Acceptance falls along a draft, and the drafts from the last depth on share an estimate.
  static constexpr int kDepths = 4;

  struct Record {
    int followed = 0;
    std::array<Estimate, kDepths> acceptance;
  };

  std::vector<Order*> submit(Program& program, std::span<Order> orders, int depth);

  int vocabulary_;
  std::vector<Record> records_;
  Step step_{.role = Role::Generated};
};

}  // namespace sluice
