// The draw that backend/sampling.h defines. The filters come down to a range of logits, so nothing is ever sorted.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

constexpr float kDropped = -std::numeric_limits<float>::infinity();
constexpr size_t kBlock = 64;

bool all_finite(std::span<const float> logits) {
  int others = 0;
  for (const float logit : logits) others += std::abs(logit) <= std::numeric_limits<float>::max() ? 0 : 1;
  return others == 0;
}

float largest_of(std::span<const float> logits) {
  // As integers of the same order, whose maximum the compiler vectorises.
  const auto flipped = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  int32_t largest = flipped(std::bit_cast<int32_t>(kDropped));
  for (const float logit : logits)
    largest = std::max(largest, flipped(std::bit_cast<int32_t>(std::isnan(logit) ? kDropped : logit)));
  return std::bit_cast<float>(flipped(largest));
}

// A row of logits, and the largest of each block of them. Few blocks have a likely token, so the one
// thread that draws reads little of the row.
struct Logits {
  std::span<float> values;
  std::span<float> maxima;

  size_t size() const { return values.size(); }
  float operator[](size_t token) const { return values[token]; }
  std::span<float> block(size_t index) const {
    return values.subspan(index * kBlock, std::min(kBlock, size() - index * kBlock));
  }
  void find_maxima() const {
    for (size_t index = 0; index < maxima.size(); ++index) maxima[index] = largest_of(block(index));
  }
};

// Drops the block's logits that lie in the gap, and returns its largest, or NaN if any other is not finite.
float summarise(std::span<float> block, int first, VocabularyGap gap) {
  const auto place = [&](int token) { return std::clamp<int64_t>(token - first, 0, std::ssize(block)); };
  std::fill(block.begin() + place(gap.begin), block.begin() + place(gap.end), kDropped);
  const bool finite = all_finite(block.first(place(gap.begin))) && all_finite(block.subspan(place(gap.end)));
  return finite ? largest_of(block) : std::numeric_limits<float>::quiet_NaN();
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

// Calls visit(token), in order, where the logit is at least `floor`, which a call may raise.
template <class Visitor>
void for_each_at_least(const float& floor, const Logits& logits, const Visitor& visit) {
  for (size_t block = 0; block < logits.maxima.size(); ++block) {
    if (logits.maxima[block] < floor) continue;
    for (size_t token = block * kBlock, end = std::min(token + kBlock, logits.size()); token < end; ++token) {
      if (logits[token] >= floor) visit(static_cast<Token>(token));
    }
  }
}

Token first_largest(const Logits& logits) {
  Token best = 0;
  float largest = kDropped;
  for_each_at_least(largest, logits, [&](Token token) {
    if (logits[token] == largest) return;
    largest = logits[token];
    best = token;
  });
  return best;
}

// Copies the logits of at least `floor` to `spare`.
std::span<float> gather(const Logits& logits, float floor, float* spare) {
  size_t count = 0;
  for_each_at_least(floor, logits, [&](Token token) { spare[count++] = logits[token]; });
  return {spare, count};
}

float top_k_floor(const Logits& logits, int k, float* spare) {
  // The k largest so far, as a heap with the smallest on top. Few later logits get past it.
  const std::span heap(spare, k);
  // It starts full of a logit that k blocks reach.
  const auto filled = std::ranges::partial_sort_copy(logits.maxima, heap, std::greater{}).out;
  const float reached = filled == heap.end() ? heap.back() : kDropped;
  std::ranges::fill(heap, reached);
  for_each_at_least(heap.front(), logits, [&](Token token) {
    if (logits[token] == heap.front()) return;
    std::ranges::pop_heap(heap, std::greater{});
    heap.back() = logits[token];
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
  const auto is_negligible = [floor = static_cast<float>(negligible)](float logit) { return logit < floor; };
  return last_needed({logits.begin(), std::remove_if(logits.begin(), logits.end(), is_negligible)}, largest, wanted,
                     std::greater{});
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

Range kept_range(const SamplerSettings& settings, int position, const Logits& logits, float largest, float* spare) {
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

Token draw_with_noise(const SamplerSettings& settings, int position, const Logits& logits, float floor,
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
DrawResult draw_token(const Draw& draw, int position, Token last_drawn, Logits logits, float* scratch) {
  const SamplerSettings& settings = draw.settings;
  const std::span adjusted(scratch, logits.size());
  if (!draw.biases.empty() || settings.penalises() || !draw.tallies.empty() || !draw.mask.empty() ||
      settings.may_drop_best()) {
    std::ranges::copy(logits.values, scratch);
    adjust(draw, last_drawn, adjusted);
    logits.values = adjusted;
    logits.find_maxima();
  }
  Token likeliest = first_largest(logits);
  const float largest = logits[likeliest];
  if (largest == kDropped) return {.status = OutputResult::Status::NothingAllowed};
  if (settings.is_greedy() || !std::isfinite(largest)) return {.token = likeliest};

  const Range range = kept_range(settings, position, logits, largest, scratch + logits.size());
  if (range.ceiling < largest) {
    std::ranges::replace_if(
        adjusted, [&](float logit) { return logit > range.ceiling; }, kDropped);
    logits.find_maxima();
    likeliest = first_largest(logits);
  }
  if (settings.temperature == 0) return {.token = likeliest};
  return {.token = draw_with_noise(settings, position, logits, range.floor, likeliest)};
}

}  // namespace

Sampler::Sampler(const Capacity& capacity, Carver& carver) {
  const int64_t floats = int64_t{2} * logits_width(capacity.plan);
  scratch_ = {carver.take<float>(capacity.threads * floats), floats};
  maxima_ = carver.take<float>(capacity.limits.outputs * ceil_div(floats / 2, kBlock));
}

void Sampler::run(const Context& context, const Sample& sample, std::span<Token> last_drawn,
                  DrawResult* results) const {
  const std::vector<Output>& outputs = context.step.outputs;
  const size_t vocabulary = context.plan.vocabulary();
  const size_t blocks = ceil_div(vocabulary, kBlock);
  const auto logits_of = [&](size_t index) {
    return Logits{{context[sample.logits][index], vocabulary}, {maxima_ + index * blocks, blocks}};
  };
  context.pool.for_ranges(
      static_cast<int64_t>(outputs.size() * blocks), kBlock, [&](size_t begin, size_t end, int /*thread*/) {
        for (size_t at = begin; at < end; ++at) {
          const size_t block = at % blocks;
          maxima_[at] =
              summarise(logits_of(at / blocks).block(block), static_cast<int>(block * kBlock), context.step.gap);
        }
      });
  context.pool.for_each(std::ssize(outputs), [&](int64_t index, int thread) {
    const Output& output = outputs[index];
    const FlatRow& row = context.tokens[output.row];
    const Logits logits = logits_of(index);
    DrawResult result;
    if (std::ranges::any_of(logits.maxima, [](float largest) { return std::isnan(largest); })) {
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
