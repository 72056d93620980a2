#include "reference/draw.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <numeric>

namespace sluice::reference {
namespace {

// How far F32 sums and logarithms may move a filter's edge, or a noisy score.
constexpr double kSlack = 1e-4;

struct Candidate {
  Token token;
  double logit;
};

std::vector<Candidate> allowed(std::span<const float> logits, const Draw& draw) {
  std::vector<double> adjusted(logits.begin(), logits.end());
  for (const auto& [token, bias] : draw.biases) adjusted.at(token) += bias;
  std::map<Token, double> counts;
  for (const Token token : draw.recent) ++counts[token];
  for (const Tally& tally : draw.tallies) {
    if (tally.count > 0) counts[tally.token] += tally.count;
  }
  for (const auto& [token, count] : counts) {
    double& logit = adjusted.at(token);
    logit = logit > 0 ? logit / draw.settings.repeat_penalty : logit * draw.settings.repeat_penalty;
    logit -= count * draw.settings.frequency_penalty + draw.settings.presence_penalty;
  }
  for (const Tally& tally : draw.tallies) adjusted.at(tally.token) -= tally.deduction;
  std::vector<Candidate> candidates;
  for (Token token = 0; token < std::ssize(adjusted); ++token) {
    const bool masked = !draw.mask.empty() && (draw.mask[token / 32] >> token % 32 & 1) == 0;
    if (!masked && !std::isinf(adjusted[token])) candidates.push_back({token, adjusted[token]});
  }
  return candidates;
}

// Neighbours in a list that starts with the largest logit. In each filter a positive `slack` keeps more.
using Kept = std::span<const Candidate>;

Kept first_with_ties(Kept kept, size_t count) {
  while (count < kept.size() && kept[count].logit == kept[count - 1].logit) ++count;
  return kept.first(std::min(count, kept.size()));
}

std::vector<double> probabilities(Kept kept) {
  std::vector<double> chances;
  for (const Candidate& candidate : kept) chances.push_back(std::exp(candidate.logit - kept[0].logit));
  const double total = std::accumulate(chances.begin(), chances.end(), 0.0);
  for (double& chance : chances) chance /= total;
  return chances;
}

Kept from_logit_up(Kept kept, double least) {
  return {kept.begin(), std::ranges::partition_point(kept, [&](const Candidate& each) { return each.logit >= least; })};
}

Kept top_n_sigma(Kept kept, double n) {
  const auto count = static_cast<double>(kept.size());
  double mean = 0;
  for (const Candidate& candidate : kept) mean += candidate.logit / count;
  double variance = 0;
  for (const Candidate& candidate : kept) variance += std::pow(candidate.logit - mean, 2) / count;
  return from_logit_up(kept, kept[0].logit - n * std::sqrt(variance));
}

// In the terms of its paper: the tokens whose surprise is nearest the entropy.
Kept typical(Kept kept, double p) {
  const std::vector<double> chances = probabilities(kept);
  double entropy = 0;
  for (const double chance : chances) entropy -= chance > 0 ? chance * std::log(chance) : 0;
  std::vector<double> gaps;
  for (const double chance : chances) gaps.push_back(std::abs(-std::log(chance) - entropy));

  size_t begin = std::ranges::min_element(gaps) - gaps.begin();
  size_t end = begin + 1;
  double held = chances[begin];
  for (double widest = gaps[begin]; end - begin < kept.size();) {
    const bool upwards = end == kept.size() || (begin > 0 && gaps[begin - 1] < gaps[end]);
    const size_t next = upwards ? begin - 1 : end;
    if (held > p && gaps[next] > widest) break;
    held += chances[next];
    widest = gaps[next];
    begin = std::min(begin, next);
    end = std::max(end, next + 1);
  }
  return kept.subspan(begin, end - begin);
}

Kept top_p(Kept kept, double p) {
  const std::vector<double> chances = probabilities(kept);
  size_t count = 1;
  for (double held = chances[0]; count < kept.size() && held < p; ++count) held += chances[count];
  return first_with_ties(kept, count);
}

Kept exclude_top_choices(Kept kept, double threshold) {
  const std::vector<double> chances = probabilities(kept);
  size_t first = 0;
  for (size_t index = 1; index < kept.size() && chances[index] >= threshold; ++index) {
    if (kept[index].logit < kept[first].logit) first = index;
  }
  return kept.subspan(first);
}

Kept filtered(Kept kept, const SamplerSettings& settings, int position, double slack) {
  if (settings.top_n_sigma > 0) kept = top_n_sigma(kept, settings.top_n_sigma * (1 + slack));
  if (settings.top_k > 0) kept = first_with_ties(kept, settings.top_k);
  if (settings.typical_p < 1) kept = typical(kept, settings.typical_p + slack);
  if (settings.top_p < 1) kept = top_p(kept, settings.top_p + slack);
  kept = from_logit_up(kept, kept[0].logit + std::log(std::min(1.0, settings.min_p * (1 - slack))));
  if (xtc_strikes(settings, position)) kept = exclude_top_choices(kept, settings.xtc_threshold * (1 + slack));
  return kept;
}

}  // namespace

std::vector<Token> acceptable_draws(std::span<const float> logits, const Draw& draw, int position) {
  const SamplerSettings& settings = draw.settings;
  std::vector<Candidate> candidates = allowed(logits, draw);
  if (candidates.empty()) return {};
  if (settings.is_greedy()) return {std::ranges::max_element(candidates, {}, &Candidate::logit)->token};

  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::logit);
  const Kept fewer = filtered(candidates, settings, position, -kSlack);
  const Kept more = filtered(candidates, settings, position, kSlack);
  const Kept perhaps(std::min(fewer.begin(), more.begin()), std::max(fewer.end(), more.end()));
  const auto surely_begin = std::max(fewer.begin(), more.begin());
  const Kept surely(surely_begin, std::max(surely_begin, std::min(fewer.end(), more.end())));

  std::vector<Token> tokens;
  if (settings.temperature == 0) {
    for (const Candidate& candidate : Kept(perhaps.begin(), surely_begin + 1)) tokens.push_back(candidate.token);
    return tokens;
  }
  const auto score = [&](const Candidate& candidate) {
    const double noise = uniform_noise(settings.seed, position, candidate.token);
    return candidate.logit / settings.temperature - std::log(-std::log(noise));
  };
  double best = -std::numeric_limits<double>::infinity();
  for (const Candidate& candidate : surely) best = std::max(best, score(candidate));
  for (const Candidate& candidate : perhaps) {
    if (score(candidate) >= best - kSlack * (1 + std::abs(best))) tokens.push_back(candidate.token);
  }
  return tokens;
}

}  // namespace sluice::reference
