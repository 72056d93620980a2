// The first kernel adjusts the logits and summarises each chunk of 256. That settles a draw that cuts no tokens. For
// one that does, the second kernel uses the summaries to collect the few candidates, and finds the cuts among those.
// Every sum over the candidates is an integer, so the order in which they arrive changes nothing.

#include "backend/cuda/device/scan.cuh"
#include "backend/cuda/ops/sample.h"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kChunk = 256;
constexpr int kSummaryThreads = 256;
constexpr int kBlockTokens = kSummaryThreads / 32 * kChunk;
constexpr int kChoiceThreads = 512;
constexpr int kFewValues = kChoiceThreads / 4;
constexpr float kMassUnits = 0x1p31F;
static_assert(VocabularyGap::kAlignment % kChunk == 0);

struct ChunkSummary {
  uint64_t best;  // a ranking
  float largest;
  float mass;  // the sum of exp(logit - largest); NaN if one of the model's logits is not finite
};

struct Candidate {
  float logit;
  Token token;
};

constexpr int64_t row_bytes(int vocabulary) {
  return ceil_div(vocabulary, kChunk) * int64_t{sizeof(ChunkSummary) + kChunk * sizeof(Candidate)};
}
SLUICE_DEVICE ChunkSummary* summaries_of(const SampleArgs& args, int output) {
  return reinterpret_cast<ChunkSummary*>(args.workspace + output * row_bytes(args.vocabulary));
}

// The winner of a draw has the largest ranking. A dropped token's is zero.
SLUICE_DEVICE uint64_t ranking(float score, Token token) {
  return score == -INFINITY ? 0 : uint64_t{ordered(score)} << 32 | ~static_cast<uint32_t>(token);
}

SLUICE_DEVICE bool cuts(const SamplerSettings& settings) {
  if (settings.may_drop_best()) return true;
  return settings.temperature > 0 &&
         (settings.top_k > 0 || settings.top_p < 1 || settings.min_p > 0 || settings.top_n_sigma > 0);
}

SLUICE_DEVICE float noisy_score(const DeviceOutput& output, float logit, Token token) {
  return logit / output.settings.temperature - logf(-logf(uniform_noise(output.settings.seed, output.position, token)));
}

// The index of the first tally from `token` on.
SLUICE_DEVICE int first_tally(const DeviceOutput& output, Token token) {
  int low = 0;
  for (int high = output.tally_count; low < high;) {
    const int middle = (low + high) / 2;
    if (output.tallies[middle].token < token) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A mark counts a token's recent occurrences below this bit. From it up, the mark numbers the token's tally from 1
// within the block.
constexpr int kTallyShift = 16;
static_assert(kMaxPenaltyWindow < 1 << kTallyShift);

SLUICE_DEVICE float penalised(const SamplerSettings& settings, float logit, int mark, const Tally* block_tallies) {
  const int number = mark >> kTallyShift;
  if (number == 0) return settings.penalised(logit, mark);
  const Tally tally = block_tallies[number - 1];
  return settings.penalised(logit, tally.count + mark % (1 << kTallyShift)) - tally.deduction;
}

__global__ void __launch_bounds__(kSummaryThreads) summarize_kernel(const __grid_constant__ SampleArgs args) {
  __shared__ int marks[kBlockTokens];
  __shared__ float biases[kBlockTokens];
  let_next_kernel_start();
  const DeviceOutput output = args.outputs[blockIdx.y];
  const int first = blockIdx.x * kBlockTokens;
  const bool adjusts = output.recent_count > 0 || output.bias_count > 0 || output.tally_count > 0;
  int tallies_before = 0;
  if (adjusts) {
    for (int at = threadIdx.x; at < kBlockTokens; at += kSummaryThreads) {
      marks[at] = 0;
      biases[at] = 0;
    }
    __syncthreads();
    for (int index = threadIdx.x; index < output.recent_count; index += kSummaryThreads) {
      const Token token = output.recent[index];
      const unsigned at = (token == kLastDrawn ? args.last_drawn[output.sequence] : token) - first;
      if (at < kBlockTokens) atomicAdd(&marks[at], 1);
    }
    for (int index = threadIdx.x; index < output.bias_count; index += kSummaryThreads) {
      const LogitBias bias = output.biases[index];
      if (const unsigned at = bias.token - first; at < kBlockTokens) biases[at] = bias.bias;
    }
    tallies_before = first_tally(output, first);
    for (int index = threadIdx.x; tallies_before + index < output.tally_count; index += kSummaryThreads) {
      const unsigned at = output.tallies[tallies_before + index].token - first;
      if (at >= kBlockTokens) break;
      atomicAdd(&marks[at], (index + 1) << kTallyShift);
    }
    __syncthreads();
  }
  wait_for_previous_kernel();
  const int chunk = first / kChunk + warp_index();
  if (output.result == nullptr || chunk * kChunk >= args.vocabulary) return;

  float* row = args.logits + int64_t{blockIdx.y} * args.vocabulary;
  const auto token_at = [&](int i) { return chunk * kChunk + i * 32 + lane_index(); };
  if (args.gap.contains(chunk * kChunk)) {
    for (int i = 0; i < kChunk / 32; ++i) row[token_at(i)] = -INFINITY;
    if (lane_index() == 0) summaries_of(args, blockIdx.y)[chunk] = {.best = 0, .largest = -INFINITY, .mass = 0};
    return;
  }
  float logits[kChunk / 32];
  uint32_t allowed[kChunk / 32];
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    const bool present = token_at(i) < args.vocabulary;
    logits[i] = present ? row[token_at(i)] : -INFINITY;
    allowed[i] = present && output.mask != nullptr ? output.mask[token_at(i) / 32] : kAllLanes;
  }
  const bool noisy = output.draws && output.settings.temperature > 0 && !cuts(output.settings);
  ChunkSummary summary{.best = 0, .largest = -INFINITY, .mass = 0};
#pragma unroll
  for (int i = 0; i < kChunk / 32; ++i) {
    const Token token = token_at(i);
    if (token >= args.vocabulary) continue;
    float& logit = logits[i];
    if (output.kept_logits != nullptr) output.kept_logits[token] = logit;
    if (!isfinite(logit)) summary.mass = NAN;
    if (adjusts)
      logit = penalised(output.settings, logit + biases[token - first], marks[token - first],
                        output.tallies + tallies_before);
    if ((allowed[i] >> lane_index() & 1) == 0) logit = -INFINITY;
    if (adjusts || output.mask != nullptr) row[token] = logit;
    summary.largest = fmaxf(summary.largest, logit);
    summary.best = Max{}(summary.best, ranking(noisy ? noisy_score(output, logit, token) : logit, token));
  }
  summary.best = across_lanes(summary.best, Max{});
  summary.largest = across_lanes(summary.largest, Max{});
#pragma unroll
  for (const float logit : logits) summary.mass += logit == -INFINITY ? 0 : __expf(logit - summary.largest);
  summary.mass = across_lanes(summary.mass, Plus{});
  if (lane_index() == 0) summaries_of(args, blockIdx.y)[chunk] = summary;
}

template <class T, class Combine>
SLUICE_DEVICE T across_block(T value, Combine combine) {
  __shared__ T parts[kChoiceThreads / 32];
  value = across_lanes(value, combine);
  __syncthreads();
  if (lane_index() == 0) parts[threadIdx.x / 32] = value;
  __syncthreads();
  return across_lanes(parts[lane_index() % (kChoiceThreads / 32)], combine, 1, kChoiceThreads / 32);
}

// As threshold, in one pass: four threads weigh what reaches one of the values.
SLUICE_DEVICE float threshold_of_few(int count, auto value_of, auto weight_of, uint32_t target) {
  __shared__ uint2 entries[kFewValues];  // an ordered value, and its weight
  if (threadIdx.x < count) entries[threadIdx.x] = {ordered(value_of(threadIdx.x)), weight_of(threadIdx.x)};
  __syncthreads();
  const int own = threadIdx.x / 4;
  const uint32_t key = own < count ? entries[own].x : 0;
  uint32_t weight = 0;
#pragma unroll 4
  for (int other = threadIdx.x % 4; other < count; other += 4) weight += entries[other].x >= key ? entries[other].y : 0;
  weight = across_lanes(weight, Plus{}, 1, 4);
  const auto found = static_cast<uint32_t>(across_block(uint64_t{weight >= target ? key : 0}, Max{}));
  return found != 0 ? unordered(found) : -INFINITY;
}

// The largest value such that the values from it up weigh at least `target`, or minus infinity if all weigh less.
// It is found a byte at a time, from a histogram of the values that match so far.
SLUICE_DEVICE float threshold(int count, auto value_of, auto weight_of, uint32_t target) {
  if (count <= kFewValues) return threshold_of_few(count, value_of, weight_of, target);
  __shared__ uint32_t histogram[256];
  __shared__ uint2 found;  // the next byte, and the weight above it
  uint32_t prefix = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    if (threadIdx.x < 256) histogram[threadIdx.x] = 0;
    __syncthreads();
    if (threadIdx.x == 0) found.x = 256;
    for (int index = threadIdx.x; index < count; index += kChoiceThreads) {
      const uint32_t key = ordered(value_of(index)) >> shift;
      if (key >> 8 == prefix) atomicAdd(&histogram[key & 255], weight_of(index));
    }
    __syncthreads();
    if (threadIdx.x < 32) {
      const int top = 255 - 8 * threadIdx.x;
      uint32_t own = 0;
      for (int i = 0; i < 8; ++i) own += histogram[top - i];
      uint32_t above = sum_through_lane(own) - own;
      for (int i = 0; i < 8 && above < target; ++i) {
        if (above + histogram[top - i] >= target) found = {static_cast<uint32_t>(top - i), above};
        above += histogram[top - i];
      }
    }
    __syncthreads();
    const uint2 step = found;
    if (step.x == 256) return -INFINITY;
    prefix = prefix << 8 | step.x;
    target -= step.y;
  }
  return unordered(prefix);
}

// Lists the tokens from `floor` up, in no particular order.
SLUICE_DEVICE int collect(const float* logits, int vocabulary, const ChunkSummary* summaries, float floor,
                          Candidate* candidates) {
  constexpr int kWarps = kChoiceThreads / 32;
  __shared__ int count;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const int chunks = ceil_div(vocabulary, kChunk);
  for (int first = warp_index(); first < chunks; first += 32 * kWarps) {
    const int own = first + lane_index() * kWarps;
    for (unsigned live = __ballot_sync(kAllLanes, own < chunks && summaries[own].largest >= floor); live != 0;
         live &= live - 1) {
      const Token start = (first + (__ffs(live) - 1) * kWarps) * kChunk + lane_index();
      float values[kChunk / 32];
#pragma unroll
      for (int i = 0; i < kChunk / 32; ++i)
        values[i] = start + 32 * i < vocabulary ? logits[start + 32 * i] : -INFINITY;
#pragma unroll
      for (int i = 0; i < kChunk / 32; ++i) {
        if (values[i] >= floor && values[i] > -INFINITY) candidates[atomicAdd(&count, 1)] = {values[i], start + 32 * i};
      }
    }
  }
  __syncthreads();
  return count;
}

// Of the logits that are not dropped. Each thread takes fixed tokens, so these sums too have one order.
SLUICE_DEVICE float standard_deviation(const float* logits, int vocabulary, float largest) {
  const auto sum_of = [&](auto term) {
    float sum = 0;
#pragma unroll 8
    for (int token = threadIdx.x; token < vocabulary; token += kChoiceThreads) {
      const float logit = logits[token];
      if (logit > -INFINITY) sum += term(logit - largest);
    }
    return across_block(sum, Plus{});
  };
  const float count = sum_of([](float) { return 1.0F; });
  const float mean = sum_of([](float logit) { return logit; }) / count;
  return sqrtf(sum_of([&](float logit) { return (logit - mean) * (logit - mean); }) / count);
}

// The candidates from `floor` up. A thread always takes the same ones, so it may drop them without a barrier.
struct Kept {
  Candidate* candidates;
  int count;
  float floor;
  float largest;

  SLUICE_DEVICE float logit(int i) const { return candidates[i].logit; }
  SLUICE_DEVICE bool has(int i) const { return logit(i) >= floor && logit(i) > -INFINITY; }
  // The candidate's odds against the largest, in kMassUnits.
  SLUICE_DEVICE float units(int i) const { return logit(i) >= floor ? __expf(logit(i) - largest) * kMassUnits : 0; }

  template <class Combine>
  SLUICE_DEVICE uint64_t reduce(auto value_of, Combine combine) const {
    uint64_t result = 0;
    for (int i = threadIdx.x; i < count; i += kChoiceThreads) {
      if (has(i)) result = combine(result, uint64_t{value_of(i)});
    }
    return across_block(result, combine);
  }

  SLUICE_DEVICE float mass() const {
    return static_cast<float>(reduce([&](int i) { return __float2ull_rn(units(i)); }, Plus{}));
  }

  // The largest value such that the candidates from it up hold `share` of `mass`.
  SLUICE_DEVICE float edge(auto value_of, float share, float mass) const {
    const float scale = kMassUnits / mass;
    const auto probability = [&](int i) { return __float2uint_rn(units(i) * scale); };
    return threshold(count, value_of, probability, max(__float2uint_ru(share * kMassUnits), 1U));
  }

  SLUICE_DEVICE void drop_if(auto test) {
    for (int i = threadIdx.x; i < count; i += kChoiceThreads) {
      if (test(i)) candidates[i].logit = -INFINITY;
    }
    largest = unordered(reduce([&](int i) { return ordered(logit(i)); }, Max{}));
  }
};

SLUICE_DEVICE void keep_typical(Kept& kept, float p) {
  const auto depth = [&](int i) { return kept.largest - kept.logit(i); };
  const float mass = kept.mass();
  const uint64_t depths = kept.reduce([&](int i) { return __float2ull_rn(kept.units(i) * depth(i)); }, Plus{});
  const float expected_depth = static_cast<float>(depths) / mass;
  const auto nearness = [&](int i) { return -fabsf(depth(i) - expected_depth); };
  const float edge = kept.edge(nearness, p, mass);
  kept.drop_if([&](int i) { return nearness(i) < edge; });
}

SLUICE_DEVICE void exclude_top_choices(Kept& kept, float threshold) {
  const float least_units = threshold * kept.mass();
  // Inverted, so that the largest key is the smallest logit.
  const auto key = [&](int i) { return kept.units(i) >= least_units ? ~ordered(kept.logit(i)) : 0; };
  const auto smallest = static_cast<uint32_t>(kept.reduce(key, Max{}));
  if (smallest != 0) kept.drop_if([&](int i) { return ordered(kept.logit(i)) > ~smallest; });
}

SLUICE_DEVICE float mass_of_chunks(const ChunkSummary* summaries, int chunks, float largest) {
  uint64_t mass = 0;
  for (int i = threadIdx.x; i < chunks; i += kChoiceThreads) {
    mass += __float2ull_rn(__expf(summaries[i].largest - largest) * kMassUnits * summaries[i].mass);
  }
  return static_cast<float>(across_block(mass, Plus{}));
}

// The ranking of the winner among the tokens that the filters keep.
SLUICE_DEVICE uint64_t draw_with_cuts(const SampleArgs& args, const DeviceOutput& output, ChunkSummary* summaries,
                                      float largest) {
  const SamplerSettings& settings = output.settings;
  const float* logits = args.logits + int64_t{blockIdx.x} * args.vocabulary;
  const int chunks = ceil_div(args.vocabulary, kChunk);
  const auto once = [](int) { return 1U; };
  const float min_p_depth = settings.min_p > 0 ? -logf(fminf(settings.min_p, 1)) : INFINITY;
  const bool has_top_k = settings.top_k > 0 && settings.top_k < args.vocabulary;
  // Without a filter before top-p, the summaries give its total, and only what min-p keeps need be listed.
  const bool lists_all_kept = has_top_k || settings.top_n_sigma > 0 || settings.typical_p < 1;

  float floor = lists_all_kept ? -INFINITY : largest - min_p_depth;
  if (settings.top_n_sigma > 0) {
    floor = fmaxf(floor, largest - settings.top_n_sigma * standard_deviation(logits, args.vocabulary, largest));
  }
  // The k-th largest logit is no smaller than the k-th largest of the maxima of some sets of chunks.
  const int sets = settings.top_k <= kFewValues / 2 ? min(chunks, kFewValues) : chunks;
  const auto largest_of_set = [&](int set) {
    float most = -INFINITY;
#pragma unroll 8
    for (int chunk = set; chunk < chunks; chunk += sets) most = fmaxf(most, summaries[chunk].largest);
    return most;
  };
  if (has_top_k) floor = fmaxf(floor, threshold(sets, largest_of_set, once, settings.top_k));
  auto* candidates = reinterpret_cast<Candidate*>(summaries + chunks);
  Kept kept{candidates, collect(logits, args.vocabulary, summaries, floor, candidates), floor, largest};

  const auto logit_of = [&](int i) { return kept.logit(i); };
  if (has_top_k) kept.floor = fmaxf(kept.floor, threshold(kept.count, logit_of, once, settings.top_k));
  if (settings.typical_p < 1) keep_typical(kept, settings.typical_p);
  if (settings.top_p < 1) {
    const float mass = lists_all_kept ? kept.mass() : mass_of_chunks(summaries, chunks, largest);
    kept.floor = fmaxf(kept.floor, kept.edge(logit_of, settings.top_p, mass));
  }
  kept.floor = fmaxf(kept.floor, kept.largest - min_p_depth);
  if (settings.xtc_probability > 0 && xtc_strikes(settings, output.position))
    exclude_top_choices(kept, settings.xtc_threshold);

  const auto ranking_of = [&](int i) {
    const auto [logit, token] = candidates[i];
    return ranking(settings.temperature > 0 ? noisy_score(output, logit, token) : logit, token);
  };
  return kept.reduce(ranking_of, Max{});
}

__global__ void __launch_bounds__(kChoiceThreads) choose_kernel(const __grid_constant__ SampleArgs args) {
  const DeviceOutput output = args.outputs[blockIdx.x];
  wait_for_previous_kernel();
  if (output.result == nullptr) return;

  ChunkSummary* summaries = summaries_of(args, blockIdx.x);
  uint64_t best = 0;
  bool finite = true;
  for (int chunk = threadIdx.x; chunk < ceil_div(args.vocabulary, kChunk); chunk += kChoiceThreads) {
    best = Max{}(best, summaries[chunk].best);
    finite &= !isnan(summaries[chunk].mass);
  }
  best = across_block(best, Max{});

  DrawResult result;
  if (!__syncthreads_and(finite)) {
    result.status = OutputResult::Status::NotFinite;
  } else if (output.draws) {
    if (best != 0 && cuts(output.settings)) best = draw_with_cuts(args, output, summaries, unordered(best >> 32));
    if (best == 0) result.status = OutputResult::Status::NothingAllowed;
    if (best != 0) result.token = static_cast<Token>(~static_cast<uint32_t>(best));
  }
  if (threadIdx.x != 0) return;
  *output.result = result;
  if (output.is_last_draw) args.last_drawn[output.sequence] = result.token;
}

}  // namespace

int64_t SampleArgs::workspace_bytes(int outputs, int vocabulary) { return outputs * row_bytes(vocabulary); }

void sample(const Queue& queue, const SampleArgs& args) {
  launch(queue, summarize_kernel,
         {.blocks = dim3(ceil_div(args.vocabulary, kBlockTokens), args.count), .threads = kSummaryThreads}, args);
  launch(queue, choose_kernel, {.blocks = dim3(args.count), .threads = kChoiceThreads}, args);
}

}  // namespace sluice::cuda
