#pragma once

// Which cards a model runs on, and how many layers each takes.

#include <compare>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"

namespace sluice {

// What the user asks for, with -sm, -ts and -mg.
struct CardChoice {
  bool may_split = true;
  std::vector<double> shares;  // of the layers, by card; empty: as their memory allows
  int main = 0;                // the card that is taken first
};

// The value of --device to begin with. Cards without a share are left out of it, and out of `choice`.
std::string first_cards(const std::string& device, CardChoice& choice);

// `taken` and one more card, if the user has left that choice open and there is one.
std::optional<std::string> with_another_card(const std::string& device, const CardChoice& choice,
                                             const std::string& taken);

// Finds the split that fills all cards alike, or follows the user's shares. Each search goes on from the last one.
class LayerSplitter {
 public:
  enum class Goal { Fits, Even };
  // What each card would hold with this many layers.
  using Assess = std::function<std::vector<MemoryUse>(const std::vector<int>& split)>;

  // `budgets` are bytes, by card.
  LayerSplitter(const Plan& plan, std::vector<int64_t> budgets, const std::vector<double>& shares);

  // As Limits::split has it.
  std::vector<int> choose(Goal goal, const Assess& assess);

 private:
  // The less the better, and an earlier member counts for more than any later one.
  struct Strain {
    double excess = 0;  // the sum of the squares of the bytes that do not fit
    int idle_cards = 0;
    double unevenness = 0;
    int64_t bytes = 0;  // on all cards

    auto operator<=>(const Strain&) const = default;
  };

  std::vector<int> split_at(const std::vector<int>& cuts) const;
  Strain strain_of(const std::vector<int>& cuts, const Assess& assess) const;
  bool move_a_cut(Strain& strain, const Assess& assess);

  std::vector<int64_t> budgets_;
  bool is_fixed_;
  std::vector<int> edges_;  // the layers at which a card may begin or end
  std::vector<int> cuts_;   // indices of those: where each card begins, and where the last one ends
};

}  // namespace sluice
