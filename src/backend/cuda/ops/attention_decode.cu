// Decoding for heads of up to 128. Blocks take jobs in turn. Each warp reads 16 keys at a time straight into mma
// fragments, with the queries as the 8-wide operand. The block that finishes a team's last job adds up its segments.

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
  static constexpr int kMostJobKeys = 768;
};

bool is_staged(const AttentionArgs& args) { return args.heads.size > kWidestHead || splits_head(args); }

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

SLUICE_DEVICE void deliver_segments(const DecodeArgs& args, int row, int head, int column, int segments) {
  const int size = args.attention.value_size;
  const float4 gates = gates_of(args, row, head, column);
  const auto in_batches = [&]<int kBatch>() {
    return merge<kBatch>(partials_of(args, row, head), partial_floats(size), segments, column, size,
                         ScoreRule(args.attention).gain, [](const auto* from) { return __ldcg(from); });
  };
  const Merged merged = segments <= 8 ? in_batches.template operator()<8>() : in_batches.template operator()<24>();
  deliver(args.attention, row, head, column, result_of(args, head, gates, merged));
}

// A warp takes one query at a time, and a lane four columns of it.
SLUICE_DEVICE void for_each_query(const DecodeArgs& args, const Job& job, auto visit) {
  const int column = 4 * lane_index();
  for (int index = threadIdx.x / 32; index < job.queries && column < args.attention.value_size; index += kWarps)
    visit(index, job.query(args, index), column);
}

// Merges the warps' results for one segment. It starts and ends with a barrier.
SLUICE_DEVICE void finish_segment(const DecodeArgs& args, const Job& job, int segment, const float* warp_partials) {
  const int size = args.attention.value_size;
  const int floats = partial_floats(size);
  __syncthreads();
  for_each_query(args, job, [&](int index, const Query& query, int column) {
    const Merged merged = merge<kWarps>(warp_partials + index * floats, job.queries * floats, kWarps, column, size,
                                        ScoreRule(args.attention).gain, [](const auto* from) { return *from; });
    if (job.segments == 1) {
      const float4 gates = gates_of(args, query.row, query.head, column);
      return deliver(args.attention, query.row, query.head, column, result_of(args, query.head, gates, merged));
    }
    float* partial = partials_of(args, query.row, query.head) + segment * floats;
    store(partial + column, merged.sums);
    if (column == 0) store(partial + size, float2{merged.maximum.largest, merged.total});
  });
  __syncthreads();
}

// If the job turns out to be its team's last, merges the segments' results.
SLUICE_DEVICE void finish_job(const DecodeArgs& args, const Job& job) {
  if (job.segments == 1) return;
  auto* ticket = reinterpret_cast<unsigned*>(args.workspace.tickets) + job.sequence * args.teams + job.team;
  if (job.team_jobs > 1 && !__syncthreads_or(threadIdx.x == 0 && draw_ticket(ticket, job.team_jobs))) return;
  for_each_query(args, job, [&](int /*index*/, const Query& query, int column) {
    deliver_segments(args, query.row, query.head, column, job.segments);
  });
}

// The start of a job's keys and values, for a warp to ask for. Lane 0 has the keys, and lane 1 the values.
// More than a chunk for each warp would not all stay in the L2 cache.
template <class Types>
class FirstChunks {
 public:
  SLUICE_DEVICE FirstChunks(const AttentionArgs& args, const Job& job)
      : chunk_(job.begin + warp_index() * kChunkKeys), rows_(lane_index() < 2 ? min(kChunkKeys, job.end - chunk_) : 0) {
    if (rows_ > 0) page_ = cache(args).page(args.sequences.table(job.sequence), job.sequence, job.kv_head, chunk_);
  }

  SLUICE_DEVICE void prefetch(const AttentionArgs& args) const {
    if (rows_ > 0) prefetch_rows(page_, cache(args).quantized, Types::nibbles(cache(args)), chunk_, rows_);
  }

 private:
  SLUICE_DEVICE static const HeadCache& cache(const AttentionArgs& args) {
    return lane_index() % 2 == 0 ? args.cache.keys : args.cache.values;
  }

  int chunk_;
  int rows_;
  PageRows page_;
};

// A warp's way through its chunks of a job. It looks up pages a turn ahead.
template <class Types>
class Chunks {
 public:
  SLUICE_DEVICE Chunks(const AttentionArgs& args, const Job& job)
      : cache_(args.cache),
        job_(job),
        table_(args.sequences.table(job.sequence)),
        chunk_(job.begin + warp_index() * kChunkKeys),
        keys_(page(cache_.keys, chunk_)),
        values_(page(cache_.values, chunk_)) {}

  SLUICE_DEVICE int first_key() const { return chunk_; }
  SLUICE_DEVICE bool has_ended() const { return chunk_ >= job_.end; }
  SLUICE_DEVICE void advance() { chunk_ += JobShape::kKeys; }

  // Once for each chunk. It also asks for the next.
  SLUICE_DEVICE void read(const auto& share, auto& rows) {
    const int next = chunk_ + JobShape::kKeys;
    const PageRows next_keys = page(cache_.keys, next);
    const PageRows next_values = page(cache_.values, next);
    share.read(rows, chunk_, keys_, values_);
    keys_ = next_keys;
    values_ = next_values;
    if (next >= job_.end || lane_index() != 0) return;
    const int count = min(kChunkKeys, job_.end - next);
    prefetch_rows(keys_, Types::quantized(cache_.keys), Types::nibbles(cache_.keys), next, count);
    prefetch_rows(values_, Types::quantized(cache_.values), Types::nibbles(cache_.values), next, count);
  }

 private:
  SLUICE_DEVICE PageRows page(const HeadCache& cache, int chunk) const {
    return cache.page(table_, job_.sequence, job_.kv_head, min(chunk, job_.end - 1));
  }

  const KvCache& cache_;
  const Job& job_;
  const PageId* table_;
  int chunk_;
  PageRows keys_;
  PageRows values_;
};

SLUICE_DEVICE float* own_partials(const DecodeArgs& args, const Job& job, float* warp_partials) {
  return warp_partials + warp_index() * job.queries * partial_floats(args.attention.value_size);
}

// `parked` is a copy of the job in shared memory. Calls `near_end` before the last segment's results are merged.
template <class Types, int kWidth>
SLUICE_DEVICE void attend(const DecodeArgs& args, const Job& job, const Job& parked, float* warp_partials,
                          auto near_end) {
  Chunks<Types> chunks(args.attention, job);
  WarpAttention<Types, kWidth> share(args, job);
  wait_for_previous_kernel();

  share.load_queries();
  for (int done = 0, end = job.begin; end < job.end; ++done) {
    end = min(end + parked.segment_keys, job.end);
    share.clear();
    for (; chunks.first_key() < end; chunks.advance()) {
      typename WarpAttention<Types, kWidth>::Rows rows;
      chunks.read(share, rows);
      share.add(rows, chunks.first_key());
    }
    share.write(own_partials(args, job, warp_partials));
    if (end == job.end) near_end();
    finish_segment(args, parked, parked.segment + done, warp_partials);
  }
}

template <int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    turning_kernel(const __grid_constant__ DecodeArgs args) {
  let_next_kernel_start();
  extern __shared__ __align__(16) float warp_partials[];
  const Job job = OneTokensJobs<JobShape>::of_block(args);
  if (job.begin >= job.end) return OneTokensJobs<JobShape>::leave();
  Chunks<HalfCache> chunks(args.attention, job);
  const NewHeads<kWidth> heads(args, job);
  WarpAttention<HalfCache, kWidth> share(args, job);
  // Earlier steps wrote all rows but the token's own, so the first chunk need not wait.
  typename WarpAttention<HalfCache, kWidth>::Rows rows;
  chunks.read(share, rows);
  wait_for_previous_kernel();

  heads.compute();
  __syncthreads();
  share.take(heads, rows, chunks.first_key());
  while (!chunks.has_ended()) {
    share.add(rows, chunks.first_key());
    chunks.advance();
    if (!chunks.has_ended()) chunks.read(share, rows);
  }
  share.write(own_partials(args, job, warp_partials));
  finish_segment(args, job, job.segment, warp_partials);
  finish_job(args, job);
}

template <class Types, int kWidth>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    decode_kernel(const __grid_constant__ DecodeArgs args) {
  let_next_kernel_start();
  extern __shared__ __align__(16) float warp_partials[];
  // Attending takes all the registers, so what is needed after it waits in shared memory.
  struct Parked {
    JobList<JobShape> jobs[32];
    FirstChunks<Types> of_next_job[2];
    Job job;
  };
  __shared__ __align__(16) std::byte parking[kWarps][sizeof(Parked)];
  Parked& parked = *reinterpret_cast<Parked*>(parking[threadIdx.x / 32]);
  const int lane = lane_index();
  JobList<JobShape> jobs(args);
  parked.jobs[lane] = jobs;
  for (int index = blockIdx.x; index < jobs.size(); index += gridDim.x, jobs = parked.jobs[lane]) {
    const Job job = jobs.at(args, index);
    // Earlier steps wrote nearly all of these, so they can be on their way during the previous kernel or job.
    if (index == blockIdx.x) FirstChunks<Types>(args.attention, job).prefetch(args.attention);
    const bool has_next = index + gridDim.x < jobs.size();
    if (has_next) {
      const FirstChunks<Types> chunks(args.attention, jobs.at(args, index + gridDim.x));
      if (lane < 2) parked.of_next_job[lane] = chunks;
    }
    __syncwarp();
    if (lane == 0) parked.job = job;
    __syncwarp();
    attend<Types, kWidth>(args, job, parked.job, warp_partials, [&] {
      if (has_next && lane < 2) parked.of_next_job[lane].prefetch(args.attention);
    });
    finish_job(args, Job(parked.job));
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

template <class Types>
void launch_jobs(const Queue& queue, const DecodeArgs& args) {
  const Heads& heads = args.attention.heads;
  const int team_heads = std::min(args.sequences * args.group.value, JobShape::kTeamHeads);
  LaunchShape shape{.blocks = OneTokensJobs<JobShape>::blocks(args),
                    .threads = kThreads,
                    .shared_bytes = kWarps * team_heads * partial_floats(heads.size) * 4};
  if (args.turns)
    return launch(queue, heads.size <= 64 ? turning_kernel<64> : turning_kernel<kWidestHead>, shape, args);
  // A wide batch's teams are about one job each, which would fill only some of three blocks a multiprocessor. So a
  // block then takes too much shared memory for three to fit, and the jobs spread evenly.
  const bool is_wide = args.sequences * args.teams > kBlocksPerMultiprocessor * queue.gpu.multiprocessors / 2;
  if (is_wide) shape.shared_bytes = queue.gpu.shared_bytes / 3;
  shape.blocks = std::min(args.sequences * args.teams * args.max_segments,
                          (is_wide ? 2 : kBlocksPerMultiprocessor) * queue.gpu.multiprocessors);
  launch(queue, heads.size <= 64 ? decode_kernel<Types, 64> : decode_kernel<Types, kWidestHead>, shape, args);
}

}  // namespace

int64_t DecodeWorkspace::ticket_bytes(const Heads& heads, int sequences) {
  return int64_t{sequences} * team_count(heads) * sizeof(unsigned);
}

int64_t DecodeWorkspace::partial_bytes(const Heads& heads, int sequences) {
  return int64_t{sequences} * heads.queries * max_segments(heads) * partial_floats(heads.size) * sizeof(float);
}

bool decode_attention_can_turn(const RopeArgs& rope) {
  static_assert(JobShape::kTeamHeads <= kMostTurnedQueries);
  const Heads& heads = rope.heads;
  if (!rope.is_plain() || rope.cache.element != ElementType::F16 || heads.size < 64) return false;
  return heads.size > kWidestHead ? heads.queries / heads.kv <= kMostTurnedQueries : rope.stored > 0;
}

DecodeArgs decode_args(const AttentionArgs& attention, const DecodeWorkspace& workspace, int first) {
  const Heads& heads = attention.heads;
  const int most = std::clamp(kMostJobs / (team_count(heads) * max_segments(heads)), 1, kMaxJobSequences);
  return {.attention = attention,
          .workspace = workspace,
          .first_sequence = first,
          .sequences = std::min(attention.sequences.count - first, most),
          .teams = is_staged(attention) ? team_count(heads, kStagedTeamHeads) : team_count(heads),
          .max_segments = max_segments(heads),
          .group = {heads.queries / heads.kv}};
}

void decode_attention(const Queue& queue, const AttentionArgs& attention, const DecodeWorkspace& workspace,
                      const float* gates, const RopeArgs* rope) {
  for (int first = 0; first < attention.sequences.count;) {
    DecodeArgs args = decode_args(attention, workspace, first);
    args.gates = gates;
    args.turns = rope != nullptr;
    if (args.turns) args.rope = *rope;
    if (is_staged(attention)) {
      attend_to_segments(queue, args);
      merge_segments(queue, args);
    } else {
      with_cache_types(attention, [&]<class Types>(Types) { launch_jobs<Types>(queue, args); });
    }
    first += args.sequences;
  }
}

}  // namespace sluice::cuda
