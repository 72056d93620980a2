#include "engine/drafting/synthetic_acceptance.h"

#include <cmath>
#include <numbers>

namespace sluice {

SyntheticAcceptance::SyntheticAcceptance(double length, int drafts) {
  const auto mean_length = [&](double chance) {
    double sum = 1;
    for (int draft = 0; draft < drafts; ++draft) sum = 1 + chance * sum;
    return sum;
  };
  for (double step = 0.5; step > 1e-12; step /= 2) {
    if (mean_length(chance_ + step) <= length) chance_ += step;
  }
}

// Steps of the golden ratio cover [0, 1) evenly, so that even a short run has the mean that was asked for.
int SyntheticAcceptance::next(int drafted) {
  phase_ = std::fmod(phase_ + std::numbers::phi, 1.0);
  int accepted = 0;
  while (accepted < drafted && phase_ < std::pow(chance_, accepted + 1)) ++accepted;
  return accepted;
}

}  // namespace sluice
