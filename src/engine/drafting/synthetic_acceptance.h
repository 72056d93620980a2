#pragma once

namespace sluice {

// Stands in for the comparison of drafts with draws, where random weights would accept none. Each draft is accepted
// with the chance p for which p + p^2 + ... + p^drafts = length - 1.
class SyntheticAcceptance {
 public:
  // `length` is from 1 to drafts + 1.
  SyntheticAcceptance(double length, int drafts);

  // How many of a round's drafts are accepted.
  int next(int drafted);

 private:
  double chance_ = 0;
  double phase_ = 0;
};

}  // namespace sluice
