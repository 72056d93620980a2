#include "engine/drafting/candidates.h"

#include <algorithm>
#include <cmath>

namespace sluice {
namespace {

float adjusted(const Draw& draw, Token token, float logit) {
  if (!draw.mask.empty() && (draw.mask[token / 32] >> token % 32 & 1) == 0) return -INFINITY;
  if (const auto bias = std::ranges::find(draw.biases, token, &LogitBias::token); bias != draw.biases.end())
    logit += bias->bias;
  const auto found = std::ranges::lower_bound(draw.tallies, token, {}, &Tally::token);
  Tally tally = found != draw.tallies.end() && found->token == token ? *found : Tally{};
  if (draw.settings.penalises()) tally.count += static_cast<int>(std::ranges::count(draw.recent, token));
  return draw.settings.penalised(logit, tally.count) - tally.deduction;
}

// The candidates come best first.
void apply_filters(std::vector<Candidate>& candidates, const SamplerSettings& settings) {
  if (settings.top_k > 0 && settings.top_k < std::ssize(candidates)) candidates.resize(settings.top_k);
  const auto odds = [&](const Candidate& each) { return std::exp(each.logit - candidates.front().logit); };
  float wanted = 0;
  for (const Candidate& each : candidates) wanted += settings.top_p * odds(each);
  size_t kept = 1;
  for (; kept < candidates.size(); ++kept) {
    wanted -= odds(candidates[kept - 1]);
    if ((settings.top_p < 1 && wanted <= 0) || odds(candidates[kept]) < settings.min_p) break;
  }
  candidates.resize(kept);
}

}  // namespace

std::optional<Token> draw_among(std::vector<Candidate> candidates, const Draw& draw, int position) {
  for (auto& [token, logit] : candidates) logit = adjusted(draw, token, logit);
  std::erase_if(candidates, [](const Candidate& each) { return !std::isfinite(each.logit); });
  if (candidates.empty()) return std::nullopt;
  std::ranges::stable_sort(candidates, std::greater{}, &Candidate::logit);
  const SamplerSettings& settings = draw.settings;
  if (settings.temperature == 0) return candidates.front().token;
  apply_filters(candidates, settings);
  const auto score = [&](const Candidate& each) {
    return each.logit / settings.temperature - std::log(-std::log(uniform_noise(settings.seed, position, each.token)));
  };
  return std::ranges::max(candidates, {}, score).token;
}

}  // namespace sluice
