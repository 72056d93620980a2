#include "engine/drafting/shortlist.h"

#include <algorithm>

namespace sluice {
namespace {

// Of each token. A reply that turns to another language has its rows after about ten of them.
constexpr double kUsageMemory = 0.99;
constexpr int kRememberedTokens = 512;
// The whole output matrix is about a ninth of a round, and missing a share of the tokens loses that share of its yield.
constexpr double kCostOfMissing = 9;

}  // namespace

Shortlist::Shortlist(const Plan& plan, int sequences, bool adapts)
    : gaps_(plan.shortlists.gaps), vocabulary_(plan.vocabulary()), adapts_(adapts), records_(sequences) {}

void Shortlist::start(const Sequence& sequence) {
  records_[sequence.seat] = {std::max(0, sequence.known - kRememberedTokens), std::vector<Estimate>(gaps_.size())};
}

void Shortlist::follow(const Sequence& sequence) {
  auto& [followed, misses] = records_[sequence.seat];
  for (; adapts_ && followed < sequence.known; ++followed) {
    for (size_t index = 0; index < gaps_.size(); ++index) {
      misses[index].fade(kUsageMemory);
      misses[index].observe(gaps_[index].contains(sequence.tokens[followed]) ? 1 : 0);
    }
  }
}

// The gap that saves most, if any saves for every sequence.
VocabularyGap Shortlist::gap_for(std::span<const Drafter::Order> orders) const {
  VocabularyGap best;
  double best_saving = 0;
  for (size_t index = 0; index < gaps_.size(); ++index) {
    double missed = 0;
    for (const Drafter::Order& order : orders)
      missed = std::max(missed, records_[order.sequence->seat].misses[index].value());
    const double saving = static_cast<double>(gaps_[index].size()) / vocabulary_ - kCostOfMissing * missed;
    if (saving <= best_saving) continue;
    best = gaps_[index];
    best_saving = saving;
  }
  return best;
}

}  // namespace sluice
