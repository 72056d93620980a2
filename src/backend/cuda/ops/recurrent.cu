// The delta rule, token by token, with the convolution before it if that is fused.
// A block keeps 64 columns of one head's state in registers. Each of its threads also has one channel of the head's
// query or key, and the first 64 have one of those columns of its value.

#include "backend/cuda/ops/elementwise.cuh"
#include "backend/cuda/ops/recurrent.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kColumns = 64;
constexpr int kFirstKey = kMaxDeltaKeySize;
constexpr int kFirstValue = 2 * kMaxDeltaKeySize;
constexpr int kThreads = kFirstValue;
constexpr int kChannels = kFirstValue + kColumns;
constexpr int kStagedTokens = 8;

// Eight lanes share two columns.
constexpr int kColumnLanes = 8;
constexpr int kOwnColumns = 2;
constexpr int kOwnQuads = kMaxDeltaKeySize / kColumnLanes / 4;

struct FusedArgs {
  DeltaArgs delta;
  ConvolutionArgs convolution;  // without taps: none
};

struct StagedToken {
  alignas(16) float channels[kChannels];
  float inputs[kChannels];          // before the convolution
  float squares[kFirstValue / 32];  // each warp's sum: four of the query, and four of the key
  float decay;
  float strength;
};

SLUICE_DEVICE void copy_float_async(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// A thread's part of the state.
class State {
 public:
  SLUICE_DEVICE explicit State(const DeltaHeads& heads) : heads_(heads) {}

  SLUICE_DEVICE static int column() { return blockIdx.x * kColumns + kOwnColumns * (threadIdx.x / kColumnLanes); }

  SLUICE_DEVICE void read(const float* page) {
    for_each_quad([&](float4& quad, int64_t at) { quad = load<float4>(page + at); },
                  [&](float& element, int64_t at) { element = page[at]; });
  }

  SLUICE_DEVICE void write(float* page) {
    for_each_quad([&](float4& quad, int64_t at) { store(page + at, quad); },
                  [&](float& element, int64_t at) { page[at] = element; });
  }

  SLUICE_DEVICE void absorb(const StagedToken& token) {
    const float key_factor = length_factor(token.squares + kFirstKey / 32);
    const float2 values = load<float2>(token.channels + kFirstValue + column() % kColumns);
    const float2 recalled = dot(token.channels + kFirstKey);
    const auto correction = [&](float value, float own) {
      return token.strength * key_factor * fmaf(-token.decay * key_factor, own, value);
    };
    const float corrections[] = {correction(values.x, recalled.x), correction(values.y, recalled.y)};
    const float decay = token.decay;
#pragma unroll
    for (int quad = 0; quad < kOwnQuads; ++quad) {
      const float4 key = load<float4>(token.channels + kFirstKey + row(quad));
#pragma unroll
      for (int own = 0; own < kOwnColumns; ++own) {
        float4& s = quads_[own][quad];
        const float by = corrections[own];
        s = {fmaf(key.x, by, s.x * decay), fmaf(key.y, by, s.y * decay), fmaf(key.z, by, s.z * decay),
             fmaf(key.w, by, s.w * decay)};
      }
    }
  }

  // `out` is the token's result for this head.
  SLUICE_DEVICE void answer(const StagedToken& token, float* out) const {
    const float factor = length_factor(token.squares) * rsqrtf(heads_.key_size);
    const float2 results = dot(token.channels);
    const int own = threadIdx.x % kColumnLanes;
    if (own < kOwnColumns && column() + own < heads_.value_size)
      out[column() + own] = (own == 0 ? results.x : results.y) * factor;
  }

 private:
  SLUICE_DEVICE static int row(int quad) { return 4 * (quad * kColumnLanes + threadIdx.x % kColumnLanes); }

  SLUICE_DEVICE static float length_factor(const float* squares) {
    const float4 parts = load<float4>(squares);
    return rsqrtf((parts.x + parts.y) + (parts.z + parts.w) + 1e-6F);
  }

  SLUICE_DEVICE float2 dot(const float* vector) const {
    float2 sums[kOwnColumns] = {};
#pragma unroll
    for (int quad = 0; quad < kOwnQuads; ++quad) {
      const float4 x = load<float4>(vector + row(quad));
#pragma unroll
      for (int own = 0; own < kOwnColumns; ++own) {
        const float4& s = quads_[own][quad];
        sums[own] = {fmaf(s.z, x.z, fmaf(s.x, x.x, sums[own].x)), fmaf(s.w, x.w, fmaf(s.y, x.y, sums[own].y))};
      }
    }
    const auto total = [](float2 sum) { return across_lanes(sum.x + sum.y, Plus{}, 1, kColumnLanes); };
    return {total(sums[0]), total(sums[1])};
  }

  // A page has each head's columns one after another. Quads are whole and aligned if the keys' size allows.
  SLUICE_DEVICE void for_each_quad(auto whole, auto by_element) {
    const int size = heads_.key_size;
    const auto for_each = [&](auto visit) {
#pragma unroll
      for (int own = 0; own < kOwnColumns; ++own) {
        const int64_t first = (int64_t{blockIdx.y} * heads_.value_size + column() + own) * size;
#pragma unroll
        for (int quad = 0; quad < kOwnQuads; ++quad) {
          if (column() + own < heads_.value_size && row(quad) < size)
            visit(quads_[own][quad], first + row(quad), size - row(quad));
        }
      }
    };
    if (size % 4 == 0) return for_each([&](float4& quad, int64_t at, int) { whole(quad, at); });
    for_each([&](float4& quad, int64_t at, int left) {
      by_element(quad.x, at);
      if (left > 1) by_element(quad.y, at + 1);
      if (left > 2) by_element(quad.z, at + 2);
      if (left > 3) by_element(quad.w, at + 3);
    });
  }

  const DeltaHeads& heads_;
  float4 quads_[kOwnColumns][kOwnQuads] = {};
};

// One column of `qkv`, with its convolution. Several blocks read each column of a query or key, and one of them keeps
// it for later steps.
class Channel {
 public:
  SLUICE_DEVICE Channel(const DeltaHeads& heads, int index) : index_(index) {
    const int head = blockIdx.y;
    const int key_width = heads.keys * heads.key_size;
    if (index >= kFirstValue) {
      const int at = blockIdx.x * kColumns + index - kFirstValue;
      if (at < heads.value_size && index < kChannels) column_ = 2 * key_width + head * heads.value_size + at;
      is_kept_ = column_ >= 0;
      return;
    }
    const int sharing = heads.values / heads.keys;
    const int key_head = heads.tiled ? head % heads.keys : head / sharing;
    const int at = index % kMaxDeltaKeySize;
    if (at < heads.key_size) column_ = (index >= kFirstKey ? key_width : 0) + key_head * heads.key_size + at;
    is_kept_ = column_ >= 0 && blockIdx.x == 0 && head == (heads.tiled ? key_head : key_head * sharing);
  }

  // The state that is written also keeps those of the earlier inputs that the run does not push out.
  SLUICE_DEVICE void fill_window(const ConvolutionArgs& args, const StatefulRun& run) {
    if (column_ < 0) return;
    const ConvolvedColumn inputs(args, run, column_);
#pragma unroll
    for (int age = 0; age < kMostFusedTaps; ++age) {
      if (age >= args.tap_count) break;
      taps_[age] = args.taps[(args.tap_count - 1 - age) * args.width + column_];
      if (const float* earlier = age > 0 ? inputs.find(-age) : nullptr) window_[age] = *earlier;
    }
#pragma unroll
    for (int age = 1; age < kMostFusedTaps; ++age) {
      if (age < args.tap_count && is_kept_) inputs.keep(-age, window_[age]);
    }
  }

  SLUICE_DEVICE void request(StagedToken& token, const float* row) const {
    if (column_ >= 0) copy_float_async(token.inputs + index_, row + column_);
  }

  // Once the input has come. Returns the channel.
  SLUICE_DEVICE float stage(StagedToken& token, bool convolves) {
    float x = column_ >= 0 ? token.inputs[index_] : 0;
    if (convolves) {
      window_[0] = x;
      float sum = 0;
#pragma unroll
      for (int age = kMostFusedTaps - 1; age >= 0; --age) {
        sum = fmaf(taps_[age], window_[age], sum);
        if (age > 0) window_[age] = window_[age - 1];
      }
      x = sigmoid_share(sum, sum);
    }
    return token.channels[index_] = x;
  }

  SLUICE_DEVICE void journal(const StagedToken& token, float* row) const {
    if (is_kept_) row[column_] = token.channels[index_];
  }
  SLUICE_DEVICE void keep_input(const StagedToken& token, float* row) const {
    if (is_kept_) row[column_] = token.inputs[index_];
  }

 private:
  int index_;
  int column_ = -1;  // none
  bool is_kept_;
  float taps_[kMostFusedTaps] = {};    // by age
  float window_[kMostFusedTaps] = {};  // the inputs, likewise
};

// Consecutive rows of the two inputs.
struct Rows {
  const float* qkv;
  const float* gates;
  int qkv_pitch;
  int gate_pitch;
};

// By the whole block. The last warp works out a token's gates in each of its first lanes, and calls keep(token, a, b).
SLUICE_DEVICE void stage(const DeltaArgs& args, Channel (&channels)[2], const Rows& rows, int tokens, float decay_rate,
                         bool convolves, StagedToken* staged, auto keep) {
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
#pragma unroll
    for (const Channel& channel : channels) channel.request(staged[token], rows.qkv + token * rows.qkv_pitch);
  }
  commit_copies();
  if (const int token = threadIdx.x - (kThreads - 32); token >= 0 && token < tokens) {
    const float a = rows.gates[token * rows.gate_pitch + blockIdx.y];
    const float b = rows.gates[token * rows.gate_pitch + args.heads.values + blockIdx.y];
    staged[token].decay = expf(decay_rate * softplus(a));
    staged[token].strength = sigmoid_share(1, b);
    keep(token, a, b);
  }
  wait_for_copies<0>();
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    const float x = channels[0].stage(staged[token], convolves);
    if (threadIdx.x < kColumns) channels[1].stage(staged[token], convolves);
    const float squares = across_lanes(x * x, Plus{});
    if (lane_index() == 0) staged[token].squares[threadIdx.x / 32] = squares;
  }
  __syncthreads();
}

// With this many registers a block finds room beside a GEMV's, and reads its state meanwhile.
__global__ void __maxnreg__(96) delta_kernel(const __grid_constant__ FusedArgs fused) {
  __shared__ StagedToken staged[kStagedTokens];
  __shared__ float* kept_inputs;  // the convolution's state to write
  let_next_kernel_start();
  const DeltaArgs& args = fused.delta;
  const ConvolutionArgs& convolution = fused.convolution;
  const StatefulRun run(args.states, blockIdx.z);
  if (run.tokens.count == 0) {
    if (blockIdx.z == 0) wait_for_previous_kernel();
    return;
  }
  const bool convolves = convolution.tap_count > 0;
  const int width = args.qkv_width();
  const int gate_width = 2 * args.heads.values;
  const float decay_rate = args.decay_rates[blockIdx.y];

  // An earlier step wrote the states and the journals.
  Channel channels[] = {{args.heads, static_cast<int>(threadIdx.x)},
                        {args.heads, static_cast<int>(kFirstValue + threadIdx.x)}};
  if (convolves) {
    const StatefulRun convolved(convolution.states, blockIdx.z);
#pragma unroll
    for (Channel& channel : channels) channel.fill_window(convolution, convolved);
    if (threadIdx.x == 0) kept_inputs = convolved.after;
  }
  State state(args.heads);
  if (run.before != nullptr) state.read(run.before);
#pragma unroll 1
  for (int first = 0; first < run.journal.accepted; first += kStagedTokens) {
    const int tokens = min(run.journal.accepted - first, kStagedTokens);
    const float* rows = args.journal + int64_t{run.journal.accepted_from + first} * args.journal_width();
    stage(args, channels, {rows, rows + width, args.journal_width(), args.journal_width()}, tokens, decay_rate, false,
          staged, [](int, float, float) {});
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) state.absorb(staged[token]);
    __syncthreads();
  }
  wait_for_previous_kernel();

#pragma unroll 1
  for (int first = 0; first < run.tokens.count; first += kStagedTokens) {
    const int tokens = min(run.tokens.count - first, kStagedTokens);
    const int64_t row = run.tokens.first_row + first;
    const int certain = run.certain() - first;
    const auto in_journal = [&](float* journal, int pitch, int token) {
      return journal + int64_t{run.journal.drafted_to + token - certain} * pitch;
    };
    if (first > 0) __syncthreads();
    const Rows rows{(convolves ? convolution.in : args.qkv) + row * width, args.gates + row * gate_width, width,
                    gate_width};
    stage(args, channels, rows, tokens, decay_rate, convolves, staged, [&](int token, float a, float b) {
      if (token < certain || blockIdx.x != 0) return;
      float* gates = in_journal(args.journal, args.journal_width(), token) + width + blockIdx.y;
      gates[0] = a;
      gates[args.heads.values] = b;
    });
#pragma unroll 1
    for (int token = 0; token < tokens; ++token) {
      state.absorb(staged[token]);
      if (token + 1 == certain) state.write(run.after);
      state.answer(staged[token], args.out + ((row + token) * args.heads.values + blockIdx.y) * args.heads.value_size);
    }
    // A draft goes to both journals, and the convolution's state has the last inputs before the drafts.
    const int kept = convolves ? convolution.tap_count - 1 : 0;
#pragma unroll 1
    for (int token = max(certain - kept, 0); token < tokens; ++token) {
      float* inputs = token < certain ? kept_inputs + (kept + token - certain) * width
                                      : in_journal(convolution.journal, width, token);
#pragma unroll
      for (const Channel& channel : channels) {
        if (token >= certain) channel.journal(staged[token], in_journal(args.journal, args.journal_width(), token));
        if (convolves) channel.keep_input(staged[token], inputs);
      }
    }
  }
}

}  // namespace

void gated_delta(const Queue& queue, const ConvolutionArgs& convolution, const DeltaArgs& args) {
  const int sequences = args.states.sequences.count;
  const dim3 blocks(ceil_div(args.heads.value_size, kColumns), args.heads.values, sequences);
  // Blocks that start early go to the idle multiprocessors. With a third of the memory, only two can land on each.
  const int ballast = queue.gpu.pdl && sequences <= kStagedTokens ? queue.gpu.shared_bytes / 3 - 16 * 1024 : 0;
  launch(queue, delta_kernel, {.blocks = blocks, .threads = kThreads, .shared_bytes = ballast}, {args, convolution});
}

void gated_delta(const Queue& queue, const DeltaArgs& args) { gated_delta(queue, {}, args); }

}  // namespace sluice::cuda
