// The delta rule for prompts (arXiv 2406.06484, 2412.06464). Within a chunk that starts from state S, let d be each
// token's decay since that start, and D[i][j] = d[i] / d[j] for j <= i. Then the tokens' corrections are
//   U = T (V - d K S),  where T = (I + the part of strength * D * K K' below the diagonal)^-1 * strength,
// the results are d Q S + (D * Q K') U, and the next state is d[last] S + K' (d[last] / d) U.
// One kernel works out all that does not depend on S, for all chunks at once. Another carries S through them.

#include <algorithm>
#include <array>

#include "backend/cuda/device/operand.h"
#include "backend/cuda/device/predicated.cuh"
#include "backend/cuda/device/scan.cuh"
#include "backend/cuda/ops/recurrent.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {
namespace {

constexpr int kChunk = kPageTokens;
constexpr int kWarps = kChunk / 16;
constexpr int kThreads = kWarps * 32;
constexpr int kTokenGroups = kChunk / 8;
constexpr int kKeyGroups = kMaxDeltaKeySize / 8;

// A row of F16 for each token, in swizzled slabs.
template <int kColumns>
struct alignas(128) Tile {
  std::byte bytes[kChunk * kColumns * 2];

  SLUICE_DEVICE std::byte* at(int row, int column) {
    return bytes + tile_offset<kChunk>(row, column / 8) + column % 8 * 2;
  }
  SLUICE_DEVICE Fragment fragment(int first_row, int step) {
    return load_matrices(at(first_row + lane_index() % 16, 16 * step + lane_index() / 16 * 8));
  }

  // sums += a * 16 columns of the tile transposed, for the groups of rows from `first_group` on
  SLUICE_DEVICE void add_step(Sums (&sums)[kTokenGroups], const Fragment& a, int step, int first_group) {
    const int lane = lane_index();
    const std::byte* own = at(lane % 8 + lane / 16 * 8, 16 * step + lane / 8 % 2 * 8);
#pragma unroll
    for (int group = first_group; group < kTokenGroups; group += 2) {
      const Fragment b = load_matrices(own + 8 * group * kSlabRowBytes);
      mma(sums[group], a, b.pairs[0], b.pairs[1]);
      mma(sums[group + 1], a, b.pairs[2], b.pairs[3]);
    }
  }

  // sums += a * the tile transposed. A lower triangle needs only half of the products.
  template <bool kLower = false>
  SLUICE_DEVICE void add_products_with_rows(Sums (&sums)[kTokenGroups], const Fragment (&a)[kColumns / 16]) {
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) add_step(sums, a[step], step, kLower ? 2 * step : 0);
  }

  // sums += a * the tile
  SLUICE_DEVICE void add_mix_of_rows(Sums (&sums)[kColumns / 8], const Fragment (&a)[kChunk / 16]) {
    const int lane = lane_index();
#pragma unroll
    for (int step = 0; step < kChunk / 16; ++step) {
#pragma unroll
      for (int group = 0; group < kColumns / 8; group += 2) {
        const Fragment b =
            load_matrices_transposed(at(lane % 16, 8 * group + lane / 16 * 8) + 16 * step * kSlabRowBytes);
        mma(sums[group], a[step], b.pairs[0], b.pairs[1]);
        mma(sums[group + 1], a[step], b.pairs[2], b.pairs[3]);
      }
    }
  }
};

// One head's chunk. Tokens past the end of a run have zero keys and strength, and no decay.
struct Prepared {
  Tile<kMaxDeltaKeySize> queries;
  Tile<kMaxDeltaKeySize> keys;
  Tile<kChunk> solver;  // T
  Tile<kChunk> scores;  // D * Q K'
  float decay_since_start[kChunk];
  float decay_until_end[kChunk];
};

struct ChunkedArgs {
  DeltaArgs delta;
  Prepared* prepared;

  // Each run may end in a partial chunk.
  SLUICE_DEVICE Prepared* place(const NewTokens& tokens, int sequence, int chunk, int head) const {
    return prepared + (tokens.first_row / kChunk + sequence + chunk) * delta.heads.values + head;
  }
};

// Where a lane's sum number i lies, among 16 rows.
SLUICE_DEVICE int row_of(int i) { return lane_index() / 4 + i / 2 % 2 * 8; }
SLUICE_DEVICE int column_of(int i) { return i / 4 * 8 + lane_index() % 4 * 2 + i % 2; }

template <int kGroups>
SLUICE_DEVICE void round_to_fragments(const Sums (&sums)[kGroups], Fragment (&fragments)[kGroups / 2]) {
#pragma unroll
  for (int i = 0; i < 2 * kGroups; ++i)
    fragments[i / 4].pairs[i % 4] = pack<half>(sums[i / 2][i % 2 * 2], sums[i / 2][i % 2 * 2 + 1]);
}

// A short prompt runs these kernels' instructions once, from a cold cache, so their loops are kept rolled where they
// can be.
constexpr int kPreparingThreads = 2 * kThreads;  // half for the queries, and half for the keys

struct PreparingMemory {
  Prepared chunk;
  alignas(16) float overlaps[kChunk][kChunk + 4];  // what is inverted
  float log_decays[kChunk];                        // since the start
  float strengths[kChunk];
};

// By one warp, with two tokens a lane.
SLUICE_DEVICE void read_gates(const DeltaArgs& args, int64_t first_row, int count, int head, PreparingMemory& memory) {
  const int first = 2 * lane_index();
  float own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float* gates = args.gates + (first_row + min(first + i, count - 1)) * 2 * args.heads.values + head;
    const float log_decay = args.decay_rates[head] * softplus(gates[0]);
    const float strength = 1 / (1 + expf(-gates[args.heads.values]));
    own[i] = first + i < count ? log_decay : 0;
    memory.strengths[first + i] = first + i < count ? strength : 0;
  }
  const float through = sum_through_lane(own[0] + own[1]);
  const float before = __shfl_up_sync(kAllLanes, through, 1);
  memory.log_decays[first] = (lane_index() > 0 ? before : 0) + own[0];
  memory.log_decays[first + 1] = through;
}

// By one warp: 16 tokens' queries or keys, from the first token's at `from`, scaled to length 1.
SLUICE_DEVICE void read_unit_rows(const DeltaArgs& args, const float* from, int count, int first,
                                  Tile<kMaxDeltaKeySize>& tile) {
  constexpr int kAtOnce = 8;
  const auto column = [](int i) { return i / 2 * 64 + 2 * lane_index() + i % 2; };
#pragma unroll 1
  for (int batch = first; batch < first + 16; batch += kAtOnce) {
    float rows[kAtOnce][4];
#pragma unroll
    for (int i = 0; i < 4 * kAtOnce; ++i) {
      const int row = batch + i / 4;
      rows[i / 4][i % 4] = load_or_zero(row < count && column(i % 4) < args.heads.key_size,
                                        from + row * args.qkv_width() + column(i % 4));
    }
#pragma unroll
    for (int row = 0; row < kAtOnce; ++row) {
      const float* x = rows[row];
      const float squares = fmaf(x[0], x[0], x[1] * x[1]) + fmaf(x[2], x[2], x[3] * x[3]);
      const float factor = rsqrtf(across_lanes(squares, Plus{}) + 1e-6F);
#pragma unroll
      for (int i = 0; i < 4; i += 2)
        store(tile.at(batch + row, column(i)), pack<half>(x[i] * factor, x[i + 1] * factor));
    }
  }
}

// By one warp, for 16 rows: D * Q K' into the scores, or strength * D * K K' into the overlaps. Both are zero above the
// diagonal.
SLUICE_DEVICE void decayed_products(PreparingMemory& memory, bool of_keys, int first_row) {
  Prepared& chunk = memory.chunk;
  Sums sums[kTokenGroups] = {};
#pragma unroll 1
  for (int step = 0; step < kKeyGroups / 2; ++step)
    chunk.keys.add_step(sums, (of_keys ? chunk.keys : chunk.queries).fragment(first_row, step), step, 0);
#pragma unroll
  for (int i = 0; i < 4 * kTokenGroups; i += 2) {
    const int row = first_row + row_of(i);
    const int column = column_of(i);
    const auto product = [&](int next) {
      const float decay = __expf(memory.log_decays[row] - memory.log_decays[column + next]);
      return column + next <= row ? sums[i / 4][i % 4 + next] * decay : 0;
    };
    const float2 pair{product(0), product(1)};
    const float strength = memory.strengths[row];
    if (of_keys) {
      store(&memory.overlaps[row][column], float2{pair.x * strength, pair.y * strength});
    } else {
      store(chunk.scores.at(row, column), pack<half>(pair.x, pair.y));
    }
  }
}

// Forward substitution by one thread, 16 rows at a time. It keeps its unrounded results where the queries were.
SLUICE_DEVICE void solve_column(PreparingMemory& memory, int column) {
  static_assert(sizeof(memory.chunk.queries) == kChunk * kChunk * sizeof(float));
  float* solved = reinterpret_cast<float*>(&memory.chunk.queries) + column;
#pragma unroll 1
  for (int first = 0; first < kChunk; first += 16) {
    float own[16];
#pragma unroll
    for (int row = 0; row < 16; ++row) own[row] = first + row == column ? memory.strengths[column] : 0;
#pragma unroll 1
    for (int earlier = column / 32 * 32; earlier < first; earlier += 4) {
      const float* known = solved + earlier * kChunk;
#pragma unroll
      for (int row = 0; row < 16; ++row) {
        const auto overlaps = bits_as<std::array<float, 4>>(load<float4>(&memory.overlaps[first + row][earlier]));
#pragma unroll
        for (int i = 0; i < 4; ++i) own[row] = fmaf(-overlaps[i], known[i * kChunk], own[row]);
      }
    }
#pragma unroll
    for (int row = 1; row < 16; ++row) {
#pragma unroll
      for (int earlier = 0; earlier < row; earlier += 4) {
        const auto overlaps =
            bits_as<std::array<float, 4>>(load<float4>(&memory.overlaps[first + row][first + earlier]));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (earlier + i < row) own[row] = fmaf(-overlaps[i], own[earlier + i], own[row]);
        }
      }
    }
#pragma unroll
    for (int row = 0; row < 16; ++row) {
      solved[(first + row) * kChunk] = own[row];
      store(memory.chunk.solver.at(first + row, column), __float2half(own[row]));
    }
  }
}

// A block takes one head of one chunk.
__global__ void __launch_bounds__(kPreparingThreads, 3) prepare_kernel(const __grid_constant__ ChunkedArgs args) {
  extern __shared__ __align__(128) std::byte dynamic_memory[];
  auto& memory = *reinterpret_cast<PreparingMemory*>(dynamic_memory);
  let_next_kernel_start();
  const DeltaArgs& delta = args.delta;
  const DeltaHeads& heads = delta.heads;
  const NewTokens tokens = delta.states.sequences[blockIdx.z];
  const int first = blockIdx.x * kChunk;
  const int count = min(tokens.count - first, kChunk);
  const int head = blockIdx.y;
  const int key_head = heads.tiled ? head % heads.keys : head / (heads.values / heads.keys);
  const int warp = warp_index();
  const bool of_keys = warp >= kWarps;
  const float* rows = delta.qkv + (tokens.first_row + first) * delta.qkv_width() +
                      ((of_keys ? heads.keys : 0) + key_head) * heads.key_size;
  auto* out = reinterpret_cast<std::byte*>(args.place(tokens, blockIdx.z, blockIdx.x, head));
  const auto deliver = [&](int begin, int end) {
#pragma unroll 4
    for (int at = begin + threadIdx.x * 16; at < end; at += kPreparingThreads * 16)
      store(out + at, load<uint4>(dynamic_memory + at));
  };
  wait_for_previous_kernel();
  if (count <= 0) return;

  if (warp == 0) read_gates(delta, tokens.first_row + first, count, head, memory);
  read_unit_rows(delta, rows, count, warp % kWarps * 16, of_keys ? memory.chunk.keys : memory.chunk.queries);
  __syncthreads();
  deliver(0, offsetof(Prepared, solver));
  decayed_products(memory, of_keys, warp % kWarps * 16);
  __syncthreads();
  if (threadIdx.x < kChunk) {
    solve_column(memory, threadIdx.x);
  } else if (const int token = threadIdx.x - kChunk; token < kChunk) {
    memory.chunk.decay_since_start[token] = expf(memory.log_decays[token]);
    memory.chunk.decay_until_end[token] = expf(memory.log_decays[kChunk - 1] - memory.log_decays[token]);
  }
  __syncthreads();
  deliver(offsetof(Prepared, solver), sizeof(Prepared));
}

// A lane's elements of a matrix of floats in device memory, whose rows are the columns of a warp's sums or else their
// rows.
template <bool kTransposed>
struct LaneElements {
  int pitch;
  int rows_left;  // of the sums, counted from the lane's first, as are
  int columns_left;

  SLUICE_DEVICE LaneElements(int pitch, int rows, int columns)
      : pitch(pitch), rows_left(rows - row_of(0)), columns_left(columns - column_of(0)) {}

  template <int kGroups>
  SLUICE_DEVICE void read(const float* from, Sums (&sums)[kGroups]) const {
    from += offset(row_of(0), column_of(0));
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) sums[i / 4][i % 4] = load_or_zero(has(i), from + offset(down(i), across(i)));
  }

  template <int kGroups>
  SLUICE_DEVICE void write(float* to, const Sums (&sums)[kGroups], float scale) const {
    to += offset(row_of(0), column_of(0));
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) store_if(has(i), to + offset(down(i), across(i)), sums[i / 4][i % 4] * scale);
  }

 private:
  static constexpr int down(int i) { return i / 2 % 2 * 8; }
  static constexpr int across(int i) { return i / 4 * 8 + i % 2; }
  SLUICE_DEVICE bool has(int i) const { return across(i) < (down(i) < rows_left ? columns_left : 0); }
  SLUICE_DEVICE int64_t offset(int row, int column) const {
    return kTransposed ? int64_t{column} * pitch + row : int64_t{row} * pitch + column;
  }
};

// results = d Q S, and surprises = V - d K S
SLUICE_DEVICE void recall(Prepared& prepared, const Sums (&state)[kKeyGroups], const Sums (&values)[kTokenGroups],
                          Sums (&results)[kTokenGroups], Fragment (&surprises)[kTokenGroups / 2]) {
  Fragment state_rows[kKeyGroups / 2];
  round_to_fragments(state, state_rows);
  Sums recalled[kTokenGroups] = {};
  prepared.keys.add_products_with_rows(recalled, state_rows);
  prepared.queries.add_products_with_rows(results, state_rows);
#pragma unroll
  for (int i = 0; i < 4 * kTokenGroups; ++i) {
    const float decay = prepared.decay_since_start[column_of(i)];
    recalled[i / 4][i % 4] = fmaf(-decay, recalled[i / 4][i % 4], values[i / 4][i % 4]);
    results[i / 4][i % 4] *= decay;
  }
  round_to_fragments(recalled, surprises);
}

// Works out U from the surprises, and adds its share to the results and to the decayed state.
SLUICE_DEVICE void correct(Prepared& prepared, const Fragment (&surprises)[kTokenGroups / 2],
                           Sums (&results)[kTokenGroups], Sums (&state)[kKeyGroups]) {
  Sums corrections[kTokenGroups] = {};
  prepared.solver.add_products_with_rows<true>(corrections, surprises);
  Fragment token_rows[kTokenGroups / 2];
  round_to_fragments(corrections, token_rows);
  prepared.scores.add_products_with_rows<true>(results, token_rows);
#pragma unroll
  for (int i = 0; i < 4 * kTokenGroups; ++i) corrections[i / 4][i % 4] *= prepared.decay_until_end[column_of(i)];
  round_to_fragments(corrections, token_rows);
#pragma unroll
  for (int i = 0; i < 4 * kKeyGroups; ++i) state[i / 4][i % 4] *= prepared.decay_since_start[kChunk - 1];
  prepared.keys.add_mix_of_rows(state, token_rows);
}

// A warp keeps 16 columns of one head's state. Everything is transposed, so that each product's sums are the rows of
// the next one and stay in registers.
__global__ void __launch_bounds__(kThreads) carry_kernel(const __grid_constant__ ChunkedArgs args) {
  extern __shared__ __align__(128) std::byte dynamic_memory[];  // this chunk and the next
  let_next_kernel_start();
  const DeltaArgs& delta = args.delta;
  const DeltaHeads& heads = delta.heads;
  const StatefulRun run(delta.states, blockIdx.z);
  const int head = blockIdx.y;
  const int first_column = (blockIdx.x * kWarps + threadIdx.x / 32) * 16;
  const int columns = heads.value_size - first_column;
  const int64_t own = head * heads.value_size + first_column;  // among all heads' columns
  Sums state[kKeyGroups];
  LaneElements<false>(heads.key_size, run.before != nullptr ? columns : 0, heads.key_size)
      .read(run.before + own * heads.key_size, state);
  wait_for_previous_kernel();
  if (run.tokens.count == 0) return;

  const int out_width = heads.values * heads.value_size;
  const float* values = delta.qkv + (run.tokens.first_row + 1) * delta.qkv_width() - out_width + own;
  float* out = delta.out + run.tokens.first_row * out_width + own;
  const auto* next = reinterpret_cast<const std::byte*>(args.place(run.tokens, blockIdx.z, 0, head)) + threadIdx.x * 16;
  const int chunks = ceil_div(run.tokens.count, kChunk);
  Sums own_values[kTokenGroups];
  // Each turn starts to read the next chunk, and the first does nothing else.
#pragma unroll 1
  for (int chunk = -1; chunk < chunks; ++chunk) {
    const int tokens_left = run.tokens.count - chunk * kChunk;
    wait_for_copies<0>();
    __syncthreads();
    if (chunk + 1 < chunks) {
      std::byte* to = dynamic_memory + (chunk + 1) % 2 * sizeof(Prepared) + threadIdx.x * 16;
#pragma unroll
      for (int at = 0; at < sizeof(Prepared); at += kThreads * 16) {
        if (at + kThreads * 16 <= sizeof(Prepared) || at + threadIdx.x * 16 < sizeof(Prepared))
          copy_async(to + at, next + at);
      }
      commit_copies();
      next += heads.values * sizeof(Prepared);
    }
    Prepared& prepared = reinterpret_cast<Prepared*>(dynamic_memory)[chunk & 1];
    Sums results[kTokenGroups] = {};
    Fragment surprises[kTokenGroups / 2];
    if (chunk >= 0) recall(prepared, state, own_values, results, surprises);
    LaneElements<true>(delta.qkv_width(), columns, tokens_left - kChunk).read(values, own_values);
    values += int64_t{kChunk} * delta.qkv_width();
    if (chunk < 0) continue;
    correct(prepared, surprises, results, state);
    LaneElements<true>(out_width, columns, tokens_left).write(out, results, rsqrtf(heads.key_size));
    out += int64_t{kChunk} * out_width;
  }
  LaneElements<false>(heads.key_size, columns, heads.key_size).write(run.after + own * heads.key_size, state, 1);
}

}  // namespace

int64_t chunked_delta_bytes(const DeltaHeads& heads, int rows, int sequences) {
  return int64_t{rows / kChunk + sequences} * heads.values * sizeof(Prepared);
}

void chunked_gated_delta(const Queue& queue, const DeltaArgs& delta, std::byte* workspace) {
  const ChunkedArgs args{delta, reinterpret_cast<Prepared*>(workspace)};
  const Sequences& sequences = delta.states.sequences;
  launch(queue, prepare_kernel,
         {.blocks = dim3(ceil_div(sequences.tokens, kChunk), delta.heads.values, sequences.count),
          .threads = kPreparingThreads,
          .shared_bytes = sizeof(PreparingMemory)},
         args);
  const dim3 blocks(ceil_div(delta.heads.value_size, 16 * kWarps), delta.heads.values, sequences.count);
  // Under dependent launch, blocks would land two to a multiprocessor while others stay idle.
  const bool all_fit = static_cast<int>(blocks.x * blocks.y * blocks.z) <= queue.gpu.multiprocessors;
  const int shared_bytes = std::max<int>(2 * sizeof(Prepared), all_fit ? queue.gpu.exclusive_shared_bytes() : 0);
  launch(queue, carry_kernel, {.blocks = blocks, .threads = kThreads, .shared_bytes = shared_bytes}, args);
}

}  // namespace sluice::cuda
