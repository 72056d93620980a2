#pragma once

// The definition of a draw, which every back end follows. In llama.cpp's order:
//   1. Biases are added, penalties applied, deductions subtracted, and tokens outside the mask dropped.
//   2. Each filter takes what the last has left, with its probabilities at temperature 1, and keeps every tie at its
//   edge.
//      top_n_sigma keeps the logits within n standard deviations of the largest.
//      top_k keeps the k largest.
//      typical_p keeps the fewest that hold p of the probability, starting from those nearest the expected logit.
//      top_p keeps the fewest largest that hold p of the probability.
//      min_p keeps those at least min_p times as likely as the best.
//      XTC, where it strikes, keeps only the least likely of those whose probability reaches its threshold, and all
//      below.
//   3. At temperature 0 the largest logit wins, and among equals the lowest id. Otherwise the largest
//      logit / temperature - log(-log(uniform_noise)) wins, which samples their softmax.

#include <cstdint>
#include <span>

#include "base/token.h"

namespace sluice {

constexpr int kMaxPenaltyWindow = 4096;  // in Draw::recent; tallies count any number more
constexpr int kMaxLogitBiases = 1024;

// The defaults leave the model's distribution as it is.
struct SamplerSettings {
  float temperature = 1;
  int top_k = 0;  // 0: all
  float top_p = 1;
  float min_p = 0;
  float repeat_penalty = 1;     // divides a recent token's logit if positive, and multiplies it if not
  float frequency_penalty = 0;  // then is subtracted for each occurrence
  float presence_penalty = 0;   // and once
  float top_n_sigma = 0;        // 0 or less: off
  float typical_p = 1;
  float xtc_probability = 0;   // that XTC strikes at a position
  float xtc_threshold = 0.1F;  // above 0.5 no two tokens reach it
  uint64_t seed = 0;

  // Whether the filters may drop the largest logit, and so matter even at temperature 0.
  constexpr bool may_drop_best() const { return typical_p < 1 || xtc_probability > 0; }
  constexpr bool is_greedy() const { return temperature == 0 && !may_drop_best(); }
  constexpr bool penalises() const { return repeat_penalty != 1 || frequency_penalty != 0 || presence_penalty != 0; }
  constexpr float penalised(float logit, int occurrences) const {
    if (occurrences == 0) return logit;
    const float scaled = logit > 0 ? logit / repeat_penalty : logit * repeat_penalty;
    return scaled - (static_cast<float>(occurrences) * frequency_penalty + presence_penalty);
  }
};

struct LogitBias {
  Token token = 0;
  float bias = 0;  // minus infinity bans the token
};

// What the host has worked out from a token's past.
struct Tally {
  Token token = 0;
  int count = 0;  // occurrences that the penalties count, beside those in Draw::recent
  float deduction = 0;
};

struct Draw {
  SamplerSettings settings;
  std::span<const Token> recent;      // what the penalties count; the last may be kLastDrawn
  std::span<const LogitBias> biases;  // at most one a token
  std::span<const uint32_t> mask;     // empty, or bit t % 32 of word t / 32 allows token t
  // By ascending token, and no more than the sequence has positions. The draws of one run have the same.
  std::span<const Tally> tallies;
};

// SplitMix64.
constexpr uint64_t mixed_bits(uint64_t bits) {
  bits += 0x9e3779b97f4a7c15;
  bits = (bits ^ bits >> 30) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ bits >> 27) * 0x94d049bb133111eb;
  return bits ^ bits >> 31;
}

// In (0, 1). `position` is that of the token whose logits are sampled, so noise does not depend on how steps fall.
constexpr float uniform_noise(uint64_t seed, int position, Token token) {
  const uint64_t bits =
      mixed_bits(mixed_bits(seed) ^ (static_cast<uint64_t>(position) << 32 | static_cast<uint32_t>(token)));
  return (static_cast<float>(bits >> 41) + 0.5F) * 0x1p-23F;
}

// Its noise is that of an id which no token has.
constexpr bool xtc_strikes(const SamplerSettings& settings, int position) {
  return uniform_noise(settings.seed, position, -1) < settings.xtc_probability;
}

}  // namespace sluice
