#include "engine/drafting/trained_drafter.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace sluice {
namespace {

constexpr double kGuessedAcceptance = 0.7;
// Of each token. It makes a drafter that has failed try again, at a cost of about guess * (1 - memory) of the speed.
constexpr double kMemory = 0.99;

}  // namespace

void TrainedDrafter::start(const Sequence& sequence) {
  Record& record = records_[sequence.seat];
  record.followed = sequence.known;
  record.acceptance.fill(Estimate(kGuessedAcceptance));
}

void TrainedDrafter::follow(const Sequence& sequence) {
  Record& record = records_[sequence.seat];
  const double memory = std::pow(kMemory, sequence.known - std::exchange(record.followed, sequence.known));
  for (Estimate& acceptance : record.acceptance) acceptance.fade(memory);
}

double TrainedDrafter::chance(const Sequence& sequence, int index) const {
  return records_[sequence.seat].acceptance[std::min(index, kDepths - 1)].value();
}

void TrainedDrafter::record(const Sequence& sequence, int drafted, int accepted) {
  for (int index = 0; index < std::min(drafted, accepted + 1); ++index)
    records_[sequence.seat].acceptance[std::min(index, kDepths - 1)].observe(index < accepted ? 1 : 0);
}

}  // namespace sluice
