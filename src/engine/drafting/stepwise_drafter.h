#pragma once

#include <optional>
#include <vector>

#include "backend/backend.h"
#include "engine/drafting/trained_drafter.h"

namespace sluice {

// A trained drafter that takes one step for each guess.
class StepwiseDrafter : public TrainedDrafter {
 public:
  int steps_for(int tokens) const override { return tokens; }

 protected:
  // `vocabulary` is that of its own logits.
  StepwiseDrafter(int sequences, int vocabulary) : TrainedDrafter(sequences), vocabulary_(vocabulary) {}

  // Adds the drafts. Each step is launched before the last one's tokens are known, so that the device does not wait,
  // unless a guide constrains: then each guess needs the mask that follows the last.
  void draw_drafts(Program& program, Pass::Kind pass, std::span<const Order> orders, VocabularyGap gap = {});

  struct Guess {
    Run run;  // its last row gives the token
    int port_row = -1;
    int noise_shift = 0;
  };
  // For draft number `depth`. The sequence's tokens end with the drafts so far, of which the last may be kLastDrawn.
  // None if there is no room for it.
  virtual std::optional<Guess> next_guess(Sequence& sequence, int depth) = 0;
  // That guess has been submitted.
  virtual void submitted(const Sequence& /*sequence*/, int /*depth*/) {}

 private:
  std::vector<Order*> submit(Program& program, std::span<Order> orders, int depth, bool is_ahead);

  int vocabulary_;
  Step step_{.role = Role::Generated};
};

}  // namespace sluice
