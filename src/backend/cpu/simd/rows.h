#pragma once

// The kernels that pass once over a row.

#include "backend/cpu/simd/vector.h"

namespace sluice::cpu::simd {

template <class S>
void rms_norm(const float* in, const float* weight, float epsilon, int count, float* out) {
  using Floats = typename S::Floats;
  const int whole = count / S::kLanes * S::kLanes;
  Floats squares{};
  for (int i = 0; i < whole; i += S::kLanes) squares = S::fma(load<Floats>(in + i), load<Floats>(in + i), squares);
  float total = sum_lanes<S>(squares);
  for (int i = whole; i < count; ++i) total += in[i] * in[i];
  const float scale = 1 / std::sqrt(total / static_cast<float>(count) + epsilon);
  for (int i = 0; i < whole; i += S::kLanes) store(load<Floats>(in + i) * scale * load<Floats>(weight + i), out + i);
  for (int i = whole; i < count; ++i) out[i] = in[i] * scale * weight[i];
}

// The standard normal distribution function, by formula 7.1.26 of Abramowitz and Stegun. It is good to 1e-7.
template <class S>
[[gnu::always_inline]] inline typename S::Floats normal_cdf(typename S::Floats x) {
  using Floats = typename S::Floats;
  const Floats t = 1 / S::fma(x < 0 ? -x : x, splat<S>(0.2316419F), splat<S>(1));
  Floats series = splat<S>(0.5307027F);
  for (const float term : {-0.7265760F, 0.7107069F, -0.1422484F, 0.1274148F})
    series = S::fma(series, t, splat<S>(term));
  const Floats tail = series * t * exp<S>(-0.5F * x * x);
  return x < 0 ? tail : 1 - tail;
}

template <class S>
[[gnu::always_inline]] inline typename S::Floats activated(Activation activation, typename S::Floats x) {
  switch (activation) {
    case Activation::Identity: break;
    case Activation::Silu: return x / (1 + exp<S>(-x));
    case Activation::Gelu: return x / (1 + exp<S>(-(1.5957691F * (x + 0.044715F * x * x * x))));
    case Activation::Sigmoid: return 1 / (1 + exp<S>(-x));
    case Activation::GeluErf: return x * normal_cdf<S>(x);
    case Activation::Tanh: return 1 - 2 / (exp<S>(2 * x) + 1);
    case Activation::ReluSquared: return x < 0 ? typename S::Floats{} : x * x;
  }
  return x;
}

template <class S>
void activate(Activation activation, float* x, int count) {
  for (int i = 0; i < count; i += S::kLanes) store(activated<S>(activation, load<typename S::Floats>(x + i)), x + i);
}

template <class S>
void apply_gate(const Gating& gating, float* gate, const float* up, int count) {
  using Floats = typename S::Floats;
  for (int i = 0; i < count; i += S::kLanes) {
    auto g = load<Floats>(gate + i);
    auto x = load<Floats>(up + i);
    if (!gating.clamped) {
      store(activated<S>(gating.activation, g) * x, gate + i);
      continue;
    }
    const Floats limit = splat<S>(gating.limit);
    g = g > limit ? limit : g;
    x = x > limit ? limit : x;
    x = (x < -limit ? -limit : x) + 1;
    store(g / (1 + exp<S>(-(gating.slope * g))) * x, gate + i);
  }
}

// Value columns do not depend on each other, so each strip of them stays in the core's cache for both passes.
// The delta rule `kCorrects` what the state already recalls for the key, and the scan only adds.
template <class S, bool kCorrects, int kVectors>
void recur_strip(const RecurrentStep& step, int first, float* state, float* out) {
  using Floats = typename S::Floats;
  Floats change[kVectors]{};
  for (int k = 0; kCorrects && k < step.key_size; ++k) {
    const float* row = state + k * step.value_size + first;
    for (int v = 0; v < kVectors; ++v)
      change[v] = S::fma(load<Floats>(row + v * S::kLanes), splat<S>(step.key[k]), change[v]);
  }
  for (int v = 0; v < kVectors; ++v)
    change[v] = (load<Floats>(step.value + first + v * S::kLanes) - change[v] * step.decay) * step.strength;
  Floats sums[kVectors]{};
  for (int k = 0; k < step.key_size; ++k) {
    float* row = state + k * step.value_size + first;
    for (int v = 0; v < kVectors; ++v) {
      const Floats updated = S::fma(change[v], splat<S>(step.key[k]), load<Floats>(row + v * S::kLanes) * step.decay);
      store(updated, row + v * S::kLanes);
      sums[v] = S::fma(updated, splat<S>(step.query[k]), sums[v]);
    }
  }
  for (int v = 0; v < kVectors; ++v) store(sums[v], out + first + v * S::kLanes);
}

template <class S, bool kCorrects>
void recur(const RecurrentStep& step, float* state, float* out) {
  int first = 0;
  for (; first + 4 * S::kLanes <= step.value_size; first += 4 * S::kLanes)
    recur_strip<S, kCorrects, 4>(step, first, state, out);
  for (; first < step.value_size; first += S::kLanes) recur_strip<S, kCorrects, 1>(step, first, state, out);
}

template <class S>
void narrow_to_f16(const float* in, int count, uint16_t* out) {
  for (int i = 0; i < count; i += S::kLanes) S::store_f16(load<typename S::Floats>(in + i), out + i);
}

template <class S>
void unpack_nibbles(const std::byte* in, int count, int8_t* out) {
  using Bytes = typename S::Bytes;
  for (int i = 0; i < count; i += sizeof(Bytes)) {
    const auto words = load<typename S::Words>(in + i);
    store(reinterpret_cast<Bytes>(words & 0x0f0f0f0f) - 8, out + i);
    store(reinterpret_cast<Bytes>(words >> 4 & 0x0f0f0f0f) - 8, out + count + i);
  }
}

template <class S>
void scale_page(ConstRows in, int rows, const uint16_t* scales, Rows out, bool accumulate) {
  using Floats = typename S::Floats;
  for (int i = 0; i < kPageTokens; i += S::kLanes) {
    const Floats scale = S::load_f16(scales + i);
    for (int row = 0; row < rows; ++row) {
      store(S::fma(load<Floats>(in[row] + i), scale, accumulate ? load<Floats>(out[row] + i) : Floats{}), out[row] + i);
    }
  }
}

template <class S>
float weigh_page(float* scores, int begin, int end, float softcap, RunningSoftmax& softmax) {
  using Floats = typename S::Floats;
  typename S::Ints keys{};
  for (int lane = 0; lane < S::kLanes; ++lane) keys[lane] = lane;

  Floats largest = splat<S>(softmax.max);
  for (int i = 0; i < kPageTokens; i += S::kLanes, keys += S::kLanes) {
    auto score = load<Floats>(scores + i);
    if (softcap != 0) score = softcap - 2 * softcap / (exp<S>(score * (2 / softcap)) + 1);
    // Replaced and not added to, since a key that is out of sight may be anything.
    if (begin > 0 || end < kPageTokens) {
      score = ((keys >= begin) & (keys < end)) ? score : splat<S>(-std::numeric_limits<float>::infinity());
    }
    store(score, scores + i);
    largest = max(score, largest);
  }
  const float top = max_lanes<S>(largest);

  Floats sum{};
  for (int i = 0; i < kPageTokens; i += S::kLanes) {
    const Floats weight = exp<S>(load<Floats>(scores + i) - top);
    store(weight, scores + i);
    sum += weight;
  }
  const float shrink = exp<S>(splat<S>(softmax.max - top))[0];
  softmax = {top, softmax.sum * shrink + sum_lanes<S>(sum)};
  return shrink;
}

template <class S>
uint32_t checksum(const std::byte* bytes, int64_t count) {
  using Words = typename S::Words;
  Words sum{};
  const int64_t length = count / kStreams;
  for (const std::byte* line = bytes; line != bytes + length; line += 64) {
    for (int stream = 0; stream < kStreams; ++stream) {
      for (size_t i = 0; i < 64; i += sizeof(Words)) sum += load<Words>(line + stream * length + i);
    }
  }
  return sum_lanes<S>(sum);
}

}  // namespace sluice::cpu::simd
