// The draw that backend/sampling.h defines. The filters come down to a range of logits, so nothing is ever sorted.

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

constexpr float kDropped = -std::numeric_limits<float>::infinity();

bool all_finite(std::span<const float> logits) {
  int others = 0;
  for (const float logit : logits) others += std::abs(logit) <= std::numeric_limits<float>::max() ? 0 : 1;
  return others == 0;
}

void penalise(const Draw& draw, Token last_drawn, std::span<float> logits) {
  std::array<Token, kMaxPenaltyWindow> sorted;
  Token* const end = std::replace_copy(draw.recent.begin(), draw.recent.end(), sorted.data(), kLastDrawn, last_drawn);
  std::sort(sorted.data(), end);
  Token* recent = sorted.data();
  auto tally = draw.tallies.begin();
  // Both ascend, so each token is met once.
  while (recent != end || tally != draw.tallies.end()) {
    const bool tallied = tally != draw.tallies.end() && (recent == end || tally->token <= *recent);
    auto [token, count, deduction] = tallied ? *tally++ : Tally{.token = *recent};
    for (; recent != end && *recent == token; ++recent) ++count;
    if (token >= 0 && token < std::ssize(logits))
      logits[token] = draw.settings.penalised(logits[token], count) - deduction;
  }
}

void adjust(const Draw& draw, Token last_drawn, std::span<float> logits) {
  for (const auto& [token, bias] : draw.biases) {
    if (token >= 0 && token < std::ssize(logits)) logits[token] += bias;
  }
  penalise(draw, last_drawn, logits);
  for (size_t token = 0; !draw.mask.empty() && token < logits.size(); ++token) {
    if (token / 32 >= draw.mask.size() || (draw.mask[token / 32] >> token % 32 & 1) == 0) logits[token] = kDropped;
  }
}

// Calls visit(token), in order, where the logit is at least `floor`, which a call may raise. Few are, so a block is
// first tested as a whole: the other threads stand idle while a token is drawn.
template <class Visitor>
void for_each_at_least(const float& floor, std::span<const float> logits, const Visitor& visit) {
  constexpr size_t kBlock = 64;
  for (size_t first = 0; first < logits.size(); first += kBlock) {
    const size_t end = std::min(first + kBlock, logits.size());
    if (end - first == kBlock) {
      int found = 0;
      for (const float logit : logits.subspan(first).first<kBlock>()) found += logit >= floor ? 1 : 0;
      if (found == 0) continue;
    }
    for (size_t token = first; token < end; ++token) {
      if (logits[token] >= floor) visit(static_cast<Token>(token));
    }
  }
}

Token first_largest(std::span<const float> logits) {
  Token best = 0;
  float largest = kDropped;
  for_each_at_least(largest, logits, [&](Token token) {
    if (logits[token] == largest) return;
    largest = logits[token];
    best = token;
  });
  return best;
}

// Copies the logits of at least `floor` to `spare`, which may be where they are.
std::span<float> gather(std::span<const float> logits, float floor, float* spare) {
  size_t count = 0;
  for_each_at_least(floor, logits, [&](Token token) { spare[count++] = logits[token]; });
  return {spare, count};
}

float top_k_floor(std::span<const float> logits, int k, float* spare) {
  // The k largest so far, as a heap with the smallest on top. Few later logits get past it.
  const std::span heap(spare, k);
  std::copy_n(logits.begin(), k, spare);
  std::ranges::make_heap(heap, std::greater{});
  const std::span rest = logits.subspan(k);
  for_each_at_least(heap.front(), rest, [&](Token index) {
    if (rest[index] == heap.front()) return;
    std::ranges::pop_heap(heap, std::greater{});
    heap.back() = rest[index];
    std::ranges::push_heap(heap, std::greater{});
  });
  return heap.front();
}

double mass_of(std::span<const float> logits, float largest) {
  return std::accumulate(logits.begin(), logits.end(), 0.0,
                         [&](double sum, float logit) { return sum + std::exp(logit - largest); });
}

// Taking `logits` in the given order, the one at which their mass reaches `wanted`. Reorders them.
template <class Order>
float last_needed(std::span<float> logits, float largest, double wanted, const Order& order) {
  while (logits.size() > 1) {
    const size_t half = logits.size() / 2;
    std::ranges::nth_element(logits, logits.begin() + static_cast<ptrdiff_t>(half), order);
    const double earlier = mass_of(logits.first(half), largest);
    logits = earlier >= wanted ? logits.first(half) : logits.subspan(half);
    if (earlier < wanted) wanted -= earlier;
  }
  return logits.front();
}

// Reorders `logits`.
float top_p_floor(std::span<float> logits, float largest, float p) {
  const double total = mass_of(logits, largest);
  const double wanted = p * total;
  // Logits below this hold less than 1 - p between them, and in a real model that is nearly all of them.
  const double negligible = largest + std::min(0.0, std::log((total - wanted) / static_cast<double>(logits.size())));
  return last_needed(gather(logits, static_cast<float>(negligible), logits.data()), largest, wanted, std::greater{});
}

double standard_deviation(std::span<const float> logits) {
  const auto count = static_cast<double>(logits.size());
  const double mean = std::accumulate(logits.begin(), logits.end(), 0.0) / count;
  double squares = 0;
  for (const float logit : logits) squares += (logit - mean) * (logit - mean);
  return std::sqrt(squares / count);
}

// The logits that are kept, both ends included. The ceiling is always one of them.
struct Range {
  float floor;
  float ceiling;
};

// Reorders `logits`.
Range typical_range(std::span<float> logits, float largest, float p) {
  const double total = mass_of(logits, largest);
  double expected = 0;
  for (const float logit : logits) expected += std::exp(logit - largest) / total * logit;
  const auto distance = [&](float logit) { return std::abs(logit - expected); };
  const auto nearer = [&](float left, float right) { return distance(left) < distance(right); };
  const float edge = last_needed(logits, largest, p * total, nearer);
  Range range{edge, edge};
  for (const float logit : logits) {
    if (!nearer(edge, logit)) range = {std::min(range.floor, logit), std::max(range.ceiling, logit)};
  }
  return range;
}

float xtc_ceiling(std::span<const float> logits, float largest, float threshold) {
  const double least_mass = threshold * mass_of(logits, largest);
  float ceiling = largest;
  for (const float logit : logits) {
    if (logit < ceiling && std::exp(logit - largest) >= least_mass) ceiling = logit;
  }
  return ceiling;
}

Range kept_range(const SamplerSettings& settings, int position, std::span<const float> logits, float largest,
                 float* spare) {
  Range range{std::numeric_limits<float>::lowest(), largest};
  const auto kept = [&] {
    const std::span<float> above = gather(logits, range.floor, spare);
    if (range.ceiling == largest) return above;
    return std::span(above.begin(),
                     std::remove_if(above.begin(), above.end(), [&](float logit) { return logit > range.ceiling; }));
  };
  const auto raise_floor = [&](double floor) {
    range.floor = static_cast<float>(std::max<double>(range.floor, floor));
  };

  if (settings.top_n_sigma > 0) raise_floor(largest - settings.top_n_sigma * standard_deviation(kept()));
  if (settings.top_k > 0 && settings.top_k < std::ssize(logits))
    raise_floor(top_k_floor(logits, settings.top_k, spare));
  if (settings.typical_p < 1) range = typical_range(kept(), largest, settings.typical_p);
  if (settings.top_p < 1) range.floor = top_p_floor(kept(), range.ceiling, settings.top_p);
  if (settings.min_p > 0) raise_floor(range.ceiling + std::log(std::min(settings.min_p, 1.0F)));
  if (xtc_strikes(settings, position)) range.ceiling = xtc_ceiling(kept(), range.ceiling, settings.xtc_threshold);
  return range;
}

Token draw_with_noise(const SamplerSettings& settings, int position, std::span<const float> logits, float floor,
                      Token likeliest) {
  const auto score = [&](Token token, double noise) {
    return (static_cast<double>(logits[token]) - logits[likeliest]) / settings.temperature - std::log(-std::log(noise));
  };
  Token best = likeliest;
  double best_score = score(best, uniform_noise(settings.seed, position, best));
  // With noise below this, not even the largest logit would reach the best score. It saves nearly every logarithm.
  double hopeless = std::exp(-std::exp(-best_score));
  for_each_at_least(floor, logits, [&](Token token) {
    const double noise = uniform_noise(settings.seed, position, token);
    if (noise < hopeless || score(token, noise) <= best_score) return;
    best = token;
    best_score = score(token, noise);
    hopeless = std::exp(-std::exp(-best_score));
  });
  return best;
}

// `scratch` has room for twice the logits.
DrawResult draw_token(const Draw& draw, int position, Token last_drawn, std::span<const float> logits, float* scratch) {
  const SamplerSettings& settings = draw.settings;
  const std::span adjusted(scratch, logits.size());
  if (!draw.biases.empty() || settings.penalises() || !draw.tallies.empty() || !draw.mask.empty() ||
      settings.may_drop_best()) {
    std::ranges::copy(logits, scratch);
    adjust(draw, last_drawn, adjusted);
    logits = adjusted;
  }
  Token likeliest = first_largest(logits);
  const float largest = logits[likeliest];
  if (largest == kDropped) return {.status = OutputResult::Status::NothingAllowed};
  if (settings.is_greedy() || !std::isfinite(largest)) return {.token = likeliest};

  const Range range = kept_range(settings, position, logits, largest, scratch + logits.size());
  if (range.ceiling < largest) {
    std::ranges::replace_if(
        adjusted, [&](float logit) { return logit > range.ceiling; }, kDropped);
    likeliest = first_largest(logits);
  }
  if (settings.temperature == 0) return {.token = likeliest};
  return {.token = draw_with_noise(settings, position, logits, range.floor, likeliest)};
}

}  // namespace

Sampler::Sampler(const Capacity& capacity, Carver& carver) {
  const int64_t floats = int64_t{2} * logits_width(capacity.plan);
  scratch_ = {carver.take<float>(capacity.threads * floats), floats};
}

void Sampler::run(const Context& context, const Sample& sample, std::span<Token> last_drawn,
                  DrawResult* results) const {
  const std::vector<Output>& outputs = context.step.outputs;
  context.pool.for_each(std::ssize(outputs), [&](int64_t index, int thread) {
    const Output& output = outputs[index];
    const FlatRow& row = context.tokens[output.row];
    const std::span<float> logits(context[sample.logits][index], context.plan.vocabulary());
    const VocabularyGap gap = context.step.gap;
    std::ranges::fill(logits.subspan(gap.begin, gap.size()), kDropped);
    DrawResult result;
    if (!all_finite(logits.first(gap.begin)) || !all_finite(logits.subspan(gap.end))) {
      result.status = OutputResult::Status::NotFinite;
    } else if (output.draw) {
      result = draw_token(*output.draw, row.position + output.noise_shift, last_drawn[row.run->sequence], logits,
                          scratch_[thread]);
    }
    results[index] = result;
  });
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index].draw) last_drawn[context.tokens[outputs[index].row].run->sequence] = results[index].token;
  }
}

}  // namespace sluice::cpu
