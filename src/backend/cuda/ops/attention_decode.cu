// Decoding for heads of up to 128. Blocks take jobs in turn. Each warp reads 16 keys at a time straight into mma
// fragments, with the heads as the 8-wide operand. The block that finishes a head's last segment adds all of them.

#include <algorithm>

#include "backend/cuda/ops/attention_warp.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * 32;
constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kWidestHead = 128;

struct JobShape {
  static constexpr int kTeamHeads = 8;
  static constexpr int kKeys = kWarps * kChunkKeys;
  static constexpr int kFewestSegments = 1;
};

int team_count(const Heads& heads, int team_heads = JobShape::kTeamHeads) {
  return heads.kv * ceil_div(heads.queries / heads.kv, team_heads);
}

// Enough that one long sequence fills a large card, and few enough to add up quickly.
int max_segments(const Heads& heads) { return std::clamp(384 / team_count(heads), 1, kMostSegments); }

// Adds `count` partial results in order, loading kBatch at a time.
template <int kBatch>
SLUICE_DEVICE Merged merge(const float* partial, int stride, int count, int column, int head_size, float gain,
                           auto read) {
  Merged merged;
  for (int first = 0; first < count; first += kBatch) {
    float4 sums[kBatch];
    float2 stats[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const float* from = partial + min(first + i, count - 1) * stride;
      sums[i] = read(reinterpret_cast<const float4*>(from + column));
      stats[i] = read(reinterpret_cast<const float2*>(from + head_size));
    }
    float largest = -INFINITY;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) largest = fmaxf(largest, stats[i].x);
    const float factor = merged.maximum.raise(largest, gain);
    merged.sums = {merged.sums.x * factor, merged.sums.y * factor, merged.sums.z * factor, merged.sums.w * factor};
    merged.total *= factor;
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      // No branch here, or the compiler would move the loads behind it, one after another.
      const float share =
          fast_exp2((stats[i].x - merged.maximum.reference()) * gain) * (first + i < count ? 1.0F : 0.0F);
      const auto add = [&](float& sum, float term) { sum = fmaf(term, share, sum); };
      add(merged.sums.x, sums[i].x);
      add(merged.sums.y, sums[i].y);
      add(merged.sums.z, sums[i].z);
      add(merged.sums.w, sums[i].w);
      add(merged.total, stats[i].y);
    }
  }
  return merged;
}

// Merges the warps' results, and then, if the job turns out to be its team's last, the segments'.
SLUICE_DEVICE void finish(const DecodeArgs& args, const Job& job, const float* warp_partials) {
  const AttentionArgs& attention = args.attention;
  const int size = attention.value_size;
  const int floats = partial_floats(size);
  const float gain = ScoreRule(attention).gain;
  const auto for_each_quad = [&](auto visit) {
    for (int at = threadIdx.x * 4; at < job.heads * size; at += kThreads * 4) visit(at / size, at % size);
  };

  for_each_quad([&](int head, int column) {
    const Merged merged = merge<kWarps>(warp_partials + head * floats, job.heads * floats, kWarps, column, size, gain,
                                        [](const auto* from) { return *from; });
    if (job.segments == 1) return deliver(attention, job.row, job.first_head + head, column, merged);
    float* partial = partials_of(args, job.row, job.first_head + head) + job.segment * floats;
    store(partial + column, merged.sums);
    if (column == 0) store(partial + size, float2{merged.maximum.largest, merged.total});
  });
  __syncthreads();
  if (job.segments == 1) return;

  auto* ticket = reinterpret_cast<unsigned*>(args.workspace.tickets) + job.row * args.teams + job.team;
  if (!__syncthreads_or(threadIdx.x == 0 && draw_ticket(ticket, job.segments))) return;
  for_each_quad([&](int head, int column) {
    deliver(attention, job.row, job.first_head + head, column,
            merge<24>(partials_of(args, job.row, job.first_head + head), floats, job.segments, column, size, gain,
                      [](const auto* from) { return __ldcg(from); }));
  });
}

template <class Types, int kWidth>
SLUICE_DEVICE void run_job(const DecodeArgs& args, const Job& job) {
  extern __shared__ __align__(16) float warp_partials[];
  const AttentionArgs& attention = args.attention;
  const int turn = warp_index();
  const PageId* table = attention.sequences.table(job.sequence);
  const auto page = [&](const HeadCache& cache, int chunk) {
    return cache.page(table, job.sequence, job.kv_head, min(chunk, job.end - 1));
  };
  const auto prefetch = [&](const PageRows& keys, const PageRows& values, int chunk) {
    if (chunk >= job.end || threadIdx.x != 32 * turn) return;
    const KvCache& cache = attention.cache;
    const int rows = min(kChunkKeys, job.end - chunk);
    prefetch_rows(keys, cache.keys.quantized, Types::nibbles(cache.keys), chunk, rows);
    prefetch_rows(values, cache.values.quantized, Types::nibbles(cache.values), chunk, rows);
  };
  constexpr int kStride = JobShape::kKeys;
  int chunk = job.begin + turn * kChunkKeys;
  PageRows keys = page(attention.cache.keys, chunk);
  PageRows values = page(attention.cache.values, chunk);
  PageRows next_keys = page(attention.cache.keys, chunk + kStride);
  PageRows next_values = page(attention.cache.values, chunk + kStride);
  // Earlier steps wrote nearly all of these, so they can be on their way during the previous kernel.
  prefetch(keys, values, chunk);
  prefetch(next_keys, next_values, chunk + kStride);
  wait_for_previous_kernel();

  WarpAttention<Types, kWidth> share(attention, job);
  for (; chunk < job.end; chunk += kStride) {
    const PageRows later_keys = page(attention.cache.keys, chunk + 2 * kStride);
    const PageRows later_values = page(attention.cache.values, chunk + 2 * kStride);
    share.add_chunk(chunk, keys, values, [&] { prefetch(later_keys, later_values, chunk + 2 * kStride); });
    keys = next_keys;
    values = next_values;
    next_keys = later_keys;
    next_values = later_values;
  }
  share.write(warp_partials + turn * job.heads * partial_floats(attention.value_size));
  __syncthreads();
  finish(args, job, warp_partials);
}

template <class Types, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ DecodeArgs args) {
  let_next_kernel_start();
  const JobList<JobShape> jobs(args);
  for (int index = blockIdx.x; index < jobs.size(); index += gridDim.x) run_job<Types, kWidth>(args, jobs[index]);
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <class Types>
void launch_jobs(const Queue& queue, const DecodeArgs& args) {
  const Heads& heads = args.attention.heads;
  const int team_heads = std::min(heads.queries / heads.kv, JobShape::kTeamHeads);
  launch(queue, heads.size <= 64 ? decode_kernel<Types, 64> : decode_kernel<Types, kWidestHead>,
         {.blocks = dim3(std::min(args.sequences * args.teams * args.max_segments,
                                  kBlocksPerMultiprocessor * queue.gpu.multiprocessors)),
          .threads = kThreads,
          .shared_bytes = kWarps * team_heads * partial_floats(heads.size) * 4},
         args);
}

}  // namespace

int64_t DecodeWorkspace::ticket_bytes(const Heads& heads, int sequences) {
  return int64_t{sequences} * team_count(heads) * sizeof(unsigned);
}

int64_t DecodeWorkspace::partial_bytes(const Heads& heads, int sequences) {
  return int64_t{sequences} * heads.queries * max_segments(heads) * partial_floats(heads.size) * sizeof(float);
}

void decode_attention(const Queue& queue, const AttentionArgs& attention, const DecodeWorkspace& workspace) {
  const Heads& heads = attention.heads;
  const bool stages = heads.size > kWidestHead || splits_head(attention);
  for (int first = 0; first < attention.sequences.count; first += kMaxJobSequences) {
    const DecodeArgs args{.attention = attention,
                          .workspace = workspace,
                          .first_sequence = first,
                          .sequences = std::min(attention.sequences.count - first, kMaxJobSequences),
                          .teams = stages ? team_count(heads, kStagedTeamHeads) : team_count(heads),
                          .max_segments = max_segments(heads)};
    if (stages) {
      staged_decode_attention(queue, args);
    } else {
      with_cache_types(attention, [&]<class Types>(Types) { launch_jobs<Types>(queue, args); });
    }
  }
}

}  // namespace sluice::cuda
