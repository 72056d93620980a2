// The draw that backend/sampling.h defines. Each filter comes down to a smallest logit, so nothing is ever sorted.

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

void adjust(const Draw& draw, Token last_drawn, std::span<float> logits) {
  const auto known = [&](Token token) { return token >= 0 && token < std::ssize(logits); };
  for (const auto& [token, bias] : draw.biases) {
    if (known(token)) logits[token] += bias;
  }
  if (draw.settings.penalises()) {
    std::array<Token, kMaxPenaltyWindow> recent;
    Token* const end = std::replace_copy(draw.recent.begin(), draw.recent.end(), recent.data(), kLastDrawn, last_drawn);
    std::sort(recent.data(), end);
    for (Token* first = recent.data(); first != end;) {
      Token* const next = std::upper_bound(first, end, *first);
      if (known(*first)) logits[*first] = draw.settings.penalised(logits[*first], static_cast<int>(next - first));
      first = next;
    }
  }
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

// Reorders `logits`.
float top_p_floor(std::span<float> logits, float largest, float p) {
  const auto mass = [&](std::span<const float> part) {
    return std::accumulate(part.begin(), part.end(), 0.0,
                           [&](double sum, float x) { return sum + std::exp(x - largest); });
  };
  const double total = mass(logits);
  double wanted = p * total;
  // Logits below this hold less than 1 - p between them, and in a real model that is nearly all of them.
  const double negligible = largest + std::min(0.0, std::log((total - wanted) / static_cast<double>(logits.size())));
  logits = gather(logits, static_cast<float>(negligible), logits.data());
  while (logits.size() > 1) {
    const size_t half = logits.size() / 2;
    std::ranges::nth_element(logits, logits.begin() + static_cast<ptrdiff_t>(half), std::greater{});
    const double upper = mass(logits.first(half));
    logits = upper >= wanted ? logits.first(half) : logits.subspan(half);
    if (upper < wanted) wanted -= upper;
  }
  return logits.front();
}

float smallest_kept(const SamplerSettings& settings, std::span<const float> logits, float largest, float* spare) {
  float floor = std::numeric_limits<float>::lowest();
  if (settings.top_k > 0 && settings.top_k < std::ssize(logits)) {
    floor = std::max(floor, top_k_floor(logits, settings.top_k, spare));
  }
  if (settings.top_p < 1) floor = top_p_floor(gather(logits, floor, spare), largest, settings.top_p);
  if (settings.min_p > 0) floor = std::max(floor, largest + std::log(std::min(settings.min_p, 1.0F)));
  return floor;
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
  if (!draw.biases.empty() || draw.settings.penalises() || !draw.mask.empty()) {
    const std::span adjusted(scratch, logits.size());
    std::ranges::copy(logits, scratch);
    adjust(draw, last_drawn, adjusted);
    logits = adjusted;
  }
  const Token likeliest = first_largest(logits);
  const float largest = logits[likeliest];
  if (largest == kDropped) return {.status = OutputResult::Status::NothingAllowed};
  if (draw.settings.temperature <= 0 || !std::isfinite(largest)) return {.token = likeliest};
  const float floor = smallest_kept(draw.settings, logits, largest, scratch + logits.size());
  return {.token = draw_with_noise(draw.settings, position, logits, floor, likeliest)};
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
    const std::span<const float> logits(context[sample.logits][index], context.plan.vocabulary());
    DrawResult result;
    if (!all_finite(logits)) {
      result.status = OutputResult::Status::NotFinite;
    } else if (output.draw) {
      result = draw_token(*output.draw, row.position, last_drawn[row.run->sequence], logits, scratch_[thread]);
    }
    results[index] = result;
  });
  for (size_t index = 0; index < outputs.size(); ++index) {
    if (outputs[index].draw) last_drawn[context.tokens[outputs[index].row].run->sequence] = results[index].token;
  }
}

}  // namespace sluice::cpu
