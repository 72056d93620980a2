#include "engine/layer_split.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "backend/devices.h"
#include "base/error.h"
#include "base/log.h"
#include "base/strings.h"
#include "plan/cutting.h"

namespace sluice {
namespace {

bool leaves_cards_open(const std::string& device) { return device == "auto" || device == "cuda" || device == "vulkan"; }

// Those that -mg and -ts count through.
std::vector<std::string> cards_meant_by(const std::string& device) {
  std::vector<std::string> cards = leaves_cards_open(device) ? discrete_cards(device) : split_list(device, ',');
  return cards.size() > 1 ? cards : std::vector{device};
}

std::string joined(const std::vector<std::string>& cards) { return fmt::format("{}", fmt::join(cards, ",")); }

}  // namespace

std::string first_cards(const std::string& device, CardChoice& choice) {
  std::vector<double> shares = std::exchange(choice.shares, {});
  if (choice.may_split && choice.main == 0 && shares.empty()) return device;
  const std::vector<std::string> cards = cards_meant_by(device);
  const std::string there_are = cards.size() > 1 ? "the cards are " + joined(cards) : "there is one device";
  require(choice.main < std::ssize(cards), "-mg {} names no card: they count from 0, and {}", choice.main, there_are);
  if (!choice.may_split && !shares.empty()) log::info("-ts has no effect with -sm none");
  if (!choice.may_split || (shares.empty() && leaves_cards_open(device))) return cards[choice.main];
  if (choice.main != 0) log::info("-mg has no effect: the cards take their layers in order");
  if (shares.empty()) return device;

  std::vector<std::string> used;
  for (size_t card = 0; card < shares.size(); ++card) {
    if (shares[card] == 0) continue;
    require(card < cards.size(), "-ts has {} shares, but {}", shares.size(), there_are);
    used.push_back(cards[card]);
    choice.shares.push_back(shares[card]);
  }
  require(!used.empty(), "-ts gives no card a share");
  return joined(used);
}

std::optional<std::string> with_another_card(const std::string& device, const CardChoice& choice,
                                             const std::string& taken) {
  if (!leaves_cards_open(device) || !choice.may_split || !choice.shares.empty() || taken == "cpu") return std::nullopt;
  const std::vector<std::string> names = split_list(taken, ',');
  for (const std::string& card : discrete_cards(device)) {
    if (std::ranges::count(names, card) == 0) return taken + "," + card;
  }
  return std::nullopt;
}

LayerSplitter::LayerSplitter(const Plan& plan, std::vector<int64_t> budgets, const std::vector<double>& shares)
    : budgets_(std::move(budgets)), is_fixed_(!shares.empty()) {
  if (budgets_.size() == 1) return;
  edges_ = cut_points(plan);
  edges_.insert(edges_.begin(), 0);
  edges_.push_back(static_cast<int>(plan.layers.size()));

  std::vector<double> weights = is_fixed_ ? shares : std::vector<double>(budgets_.begin(), budgets_.end());
  weights.resize(budgets_.size());
  const double all = std::max(std::reduce(weights.begin(), weights.end()), 1e-30);
  double before = 0;
  for (const double weight : weights) {
    const auto distance = [&](int edge) { return std::abs(edge - before / all * edges_.back()); };
    cuts_.push_back(static_cast<int>(std::ranges::min_element(edges_, {}, distance) - edges_.begin()));
    before += weight;
  }
  cuts_.push_back(static_cast<int>(edges_.size()) - 1);
}

std::vector<int> LayerSplitter::choose(Goal goal, const Assess& assess) {
  if (budgets_.size() == 1) return {};
  if (is_fixed_) return split_at(cuts_);
  const int64_t room = std::reduce(budgets_.begin(), budgets_.end());
  Strain strain = strain_of(cuts_, assess);
  const auto is_settled = [&] { return goal == Goal::Fits && (strain.excess == 0 || strain.bytes > room); };
  while (!is_settled() && move_a_cut(strain, assess)) {
  }
  return split_at(cuts_);
}

std::vector<int> LayerSplitter::split_at(const std::vector<int>& cuts) const {
  std::vector<int> split;
  for (size_t card = 0; card < budgets_.size(); ++card) split.push_back(edges_[cuts[card + 1]] - edges_[cuts[card]]);
  return split;
}

// The sum of bytes^2 / budget is least where all cards are equally full.
LayerSplitter::Strain LayerSplitter::strain_of(const std::vector<int>& cuts, const Assess& assess) const {
  const std::vector<int> split = split_at(cuts);
  const std::vector<MemoryUse> shares = assess(split);
  Strain strain;
  for (size_t card = 0; card < budgets_.size(); ++card) {
    const int64_t bytes = shares[card].total();
    strain.excess += std::pow(std::max<int64_t>(bytes - budgets_[card], 0), 2);
    strain.idle_cards += split[card] == 0 ? 1 : 0;
    strain.unevenness += std::pow(bytes, 2) / static_cast<double>(budgets_[card] + 1);
    strain.bytes += bytes;
  }
  return strain;
}

// By one edge, if that eases the strain.
bool LayerSplitter::move_a_cut(Strain& strain, const Assess& assess) {
  for (size_t cut = 1; cut + 1 < cuts_.size(); ++cut) {
    for (const int step : {-1, 1}) {
      std::vector<int> moved = cuts_;
      moved[cut] += step;
      if (!std::ranges::is_sorted(moved)) continue;
      const Strain after = strain_of(moved, assess);
      if (after >= strain) continue;
      strain = after;
      cuts_ = std::move(moved);
      return true;
    }
  }
  return false;
}

}  // namespace sluice
