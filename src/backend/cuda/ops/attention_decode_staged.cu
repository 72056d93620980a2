// Decoding for wide heads. A block brings tiles of 32 keys and of their values into shared memory, or one tile for both
// where values are the start of the keys' rows (MLA). The queries are the 16-row operand. Each warp takes a quarter
// of the columns, so the warps add their scores up and then mix their own values. A second kernel adds the segments.

#include "backend/cuda/ops/attention_copy.cuh"
#include "backend/cuda/ops/attention_merge.cuh"
#include "backend/cuda/ops/attention_rope.cuh"

namespace sluice::cuda {
namespace {

constexpr int kWarps = kCopiers / 32;

template <class Types, int kWidth>
struct Shape : Types, StagedJobs<(kWidth > kMaxWholeHeadSize)> {
  static constexpr bool kSplitsHead = kWidth > kMaxWholeHeadSize;
  static constexpr int kChunks = kWidth / 8;
  static constexpr int kChunksAtOnce = kSplitsHead ? 8 : kChunks;
  static constexpr int kStages = kSplitsHead ? 2 : 4;
  static constexpr int kPrefetchedTiles = kSplitsHead ? 10 : 4;  // to the L2 cache
  static constexpr int kStageBytes = Shape::kKeys * kWidth * 2;
  static constexpr int kOwnPieces = ceil_div(kWidth / 32, kWarps);                 // of 32 columns of the keys
  static constexpr int kOwnChunks = std::min(kWidth, kMaxValueSize) / 8 / kWarps;  // of the values
};

// A job's tiles in the order of their use.
template <class T>
class TileStream {
 public:
  SLUICE_DEVICE TileStream(const AttentionArgs& args, const Job& job, std::byte* memory)
      : args_(args),
        range_{job.sequence, job.kv_head, max(job.begin, job.first_key), job.end},
        table_(args.sequences.table(job.sequence)),
        memory_(memory),
        first_key_(round_down(range_.begin, T::kKeys)),
        shift_(values_are_in_keys<T>(args) ? 0 : 1) {}

  SLUICE_DEVICE int first_key() const { return first_key_; }

  // During the previous kernel: brings the job's page ids near, and the first tiles, nearly all of which earlier steps
  // wrote, on their way.
  SLUICE_DEVICE void prefetch() {
    __shared__ PageId near_pages[kCopiers];
    const int first_page = first_key_ / kPageTokens;
    if (const int pages = ceil_div(range_.end, kPageTokens) - first_page; table_ != nullptr && pages <= kCopiers) {
      if (static_cast<int>(threadIdx.x) < pages) near_pages[threadIdx.x] = table_[first_page + threadIdx.x];
      __syncthreads();
      table_ = near_pages - first_page;
    }
    const int tile = threadIdx.x;
    if (tile >= T::kPrefetchedTiles || key_of(tile) >= range_.end) return;
    const HeadCache& cache = cache_of(tile);
    const PageRows page = cache.page(table_, range_.sequence, range_.kv_head, key_of(tile));
    prefetch_rows(page, cache.quantized, T::nibbles(cache), key_of(tile), min(T::kKeys, range_.end - key_of(tile)));
  }

  SLUICE_DEVICE void start() {
#pragma unroll 1
    while (requested_ < T::kStages) request();
  }

  // By the whole block, once the first tiles are there. Those may have been read with the token's own rows still empty.
  SLUICE_DEVICE void renew(const NewHeads<kMaxWholeHeadSize>& heads) const {
    const int newest = range_.end - 1 - first_key_;
    const int is_value = warp_index();
    const int tile = newest / T::kKeys * 2 + is_value;
    if (is_value > 1 || tile >= T::kStages) return;
    store(memory_ + tile * T::kStageBytes + tile_offset<T::kKeys>(newest % T::kKeys, lane_index()),
          is_value ? heads.value(8 * lane_index()) : heads.key(8 * lane_index()));
  }

  // The same for a latent, whose row the previous kernel has stored in the cache.
  SLUICE_DEVICE void renew_from_cache() const {
    const int newest = range_.end - 1 - first_key_;
    if (newest >= T::kStages * T::kKeys) return;
    const HeadCache& cache = args_.cache.keys;
    const int chunk = threadIdx.x;
    const PageRows page = cache.page(table_, range_.sequence, range_.kv_head, range_.end - 1);
    const bool present = 8 * chunk < cache.size;
    const uint4 octet =
        present ? __ldcg(reinterpret_cast<const uint4*>(page.elements(range_.end - 1, 8 * chunk))) : uint4{};
    wait_for_copies<0>();
    __syncthreads();
    if (present)
      store(memory_ + newest / T::kKeys * T::kStageBytes + tile_offset<T::kKeys>(newest % T::kKeys, chunk), octet);
  }

  // By the whole block. The tile before it is given up.
  SLUICE_DEVICE const std::byte* take() {
    if (taken_ > 0) {
      __syncthreads();
      request();
    }
    wait_for_copies<T::kStages - 1>();
    __syncthreads();
    return memory_ + taken_++ % T::kStages * T::kStageBytes;
  }

 private:
  SLUICE_DEVICE int key_of(int tile) const { return first_key_ + (tile >> shift_) * T::kKeys; }
  SLUICE_DEVICE const HeadCache& cache_of(int tile) const {
    return (tile & shift_) != 0 ? args_.cache.values : args_.cache.keys;
  }

  SLUICE_DEVICE void request() {
    const int tile = requested_++;
    if (key_of(tile) < range_.end)
      copy_tile<T>(memory_ + tile % T::kStages * T::kStageBytes, cache_of(tile), table_, range_, key_of(tile));
    commit_copies();
  }

  const AttentionArgs& args_;
  KeyRange range_;
  const PageId* table_;
  std::byte* memory_;
  int first_key_;
  int shift_;
  int requested_ = 0;
  int taken_ = 0;
};

// One warp's share of a job. The rows of its tiles are queries, and lane 4g + t follows g and g + 8.
template <class T>
class ColumnShare {
 public:
  using Element = typename T::Element;
  using Scores = SumTile<T::kKeys>;  // [query][key]
  static constexpr int kGroups = Scores::kGroups;

  SLUICE_DEVICE ColumnShare(const DecodeArgs& decode, const Job& job)
      : args_(decode.attention), job_(job), rule_(args_), own_{job.query(decode, g()), job.query(decode, g() + 8)} {}

  // octet_of(query, its index in the job, column) gives eight elements.
  SLUICE_DEVICE void load_queries(auto octet_of) {
#pragma unroll
    for (int i = 0; i < 2 * T::kOwnPieces; ++i) {
      const int index = g() + i % 2 * 8;
      const int column = 8 * key_chunk(i / 2);
      const bool present = index < job_.queries && column < args_.heads.size;
      queries_[i / 2][i % 2] = present ? octet_of(own_[i % 2], index, column) : uint4{};
    }
  }

  SLUICE_DEVICE void load_queries() {
    load_queries([&](const Query& query, int, int column) {
      return load<uint4>(args_.queries.at(query.row, query.head * args_.heads.size + column));
    });
  }

  // Within a product the order of a head's elements is free, so each lane takes those of its own 16-byte loads.
  SLUICE_DEVICE void weigh(const std::byte* keys, int first_key) {
    Scores scores = {};
#pragma unroll
    for (int piece = 0; piece < T::kOwnPieces; ++piece) {
      if (key_chunk(piece) >= T::kChunks) break;
      const uint4 &top = queries_[piece][0], &bottom = queries_[piece][1];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        const uint4 key = load<uint4>(keys + tile_offset<T::kKeys>(g(), key_chunk(piece)) + group * 8 * kSlabRowBytes);
        mma<Element>(scores.groups[group], {top.x, bottom.x, top.y, bottom.y}, key.x, key.y);
        mma<Element>(scores.groups[group], {top.z, bottom.z, top.w, bottom.w}, key.z, key.w);
      }
    }
    add_other_warps(scores);

    if (rule_.caps()) scores.map([&](float score) { return rule_.cap(score); });
    scores.mask([&](int row, int column) { return own_[row].sees(first_key + Scores::first_column() + column); });
    softmax_.weigh(scores, rule_.gain);
    sums_.scale_rows(softmax_.factors);
    scores.template round_to<Element>(weights_);
  }

  SLUICE_DEVICE void mix(const std::byte* values) {
    const unsigned lane = lane_index();
#pragma unroll
    for (int step = 0; step < T::kKeys / 16; ++step) {
#pragma unroll
      for (int chunk = 0; chunk < T::kOwnChunks; chunk += 2) {
        const Fragment b = load_matrices_transposed(values + tile_offset<T::kKeys>(16 * step, warp() * T::kOwnChunks) +
                                                    tile_offset<T::kKeys>(lane % 16, chunk + lane / 16));
        mma<Element>(sums_.groups[chunk], weights_[step], b.pairs[0], b.pairs[1]);
        mma<Element>(sums_.groups[chunk + 1], weights_[step], b.pairs[2], b.pairs[3]);
      }
    }
  }

  SLUICE_DEVICE void write(const DecodeArgs& decode) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float total = softmax_.total(row);
      if (Scores::row(row) >= job_.queries) continue;
      float* partial =
          partials_of(decode, own_[row].row, own_[row].head) + job_.segment * partial_floats(args_.value_size);
      const int first_column = 8 * warp() * T::kOwnChunks + Scores::first_column();
      sums_.for_each_pair(row, [&](float sum, float next, int column) {
        if (first_column + column < args_.value_size) store(partial + first_column + column, float2{sum, next});
      });
      if (first_column == 0) store(partial + args_.value_size, float2{softmax_.maxima[row].largest, total});
    }
  }

 private:
  SLUICE_DEVICE static unsigned warp() { return threadIdx.x / 32 % kWarps; }
  SLUICE_DEVICE static int key_chunk(int piece) { return 4 * (piece * kWarps + warp()) + t(); }
  SLUICE_DEVICE static int g() { return lane_index() / 4; }
  SLUICE_DEVICE static int t() { return lane_index() % 4; }

  // Taking the next tile is the barrier that frees the shares again.
  SLUICE_DEVICE static void add_other_warps(Scores& scores) {
    __shared__ float4 shares[kWarps][kGroups][32];
#pragma unroll
    for (int group = 0; group < kGroups; ++group)
      shares[warp()][group][lane_index()] = bits_as<float4>(scores.groups[group]);
    __syncthreads();
    scores = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      Sums& sums = scores.groups[group];
#pragma unroll
      for (int other = 0; other < kWarps; ++other) {
        const float4 share = shares[other][group][lane_index()];
        sums[0] += share.x;
        sums[1] += share.y;
        sums[2] += share.z;
        sums[3] += share.w;
      }
    }
  }

  const AttentionArgs& args_;
  const Job& job_;
  ScoreRule rule_;
  Query own_[2];
  uint4 queries_[T::kOwnPieces][2];
  Fragment weights_[T::kKeys / 16];
  RunningSoftmax softmax_;
  SumTile<8 * T::kOwnChunks> sums_ = {};  // [query][column of the values]
};

// Once the tiles have been started.
template <class T>
SLUICE_DEVICE void attend(const DecodeArgs& args, const Job& job, TileStream<T>& tiles, ColumnShare<T>& share) {
  const int turns_per_tile = values_are_in_keys<T>(args.attention) ? 1 : 2;
#pragma unroll 1
  for (int key = tiles.first_key(), turn = 0; key < job.end; turn = (turn + 1) % turns_per_tile) {
    const std::byte* tile = tiles.take();
    if (turn == 0) share.weigh(tile, key);
    if (turn + 1 < turns_per_tile) continue;
    share.mix(tile);
    key += T::kKeys;
  }
  share.write(args);
}

template <class T>
__global__ void __launch_bounds__(kCopiers, T::kSplitsHead ? 2 : 3)
    segment_kernel(const __grid_constant__ DecodeArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const JobList<T> jobs(args);
  for (int index = blockIdx.x; index < jobs.size(); index += gridDim.x) {
    const Job job = jobs.at(args, index);
    TileStream<T> tiles(args.attention, job, memory);
    tiles.prefetch();
    ColumnShare<T> share(args, job);
    wait_for_previous_kernel();
    share.load_queries();
    tiles.start();
    attend(args, job, tiles, share);
    __syncthreads();
  }
  if (blockIdx.x == 0) wait_for_previous_kernel();
}

using TurningShape = Shape<HalfCache, kMaxWholeHeadSize>;

__global__ void __launch_bounds__(kCopiers, 3) turning_segment_kernel(const __grid_constant__ DecodeArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const Job job = OneTokensJobs<TurningShape>::of_block(args);
  if (job.begin >= job.end) return OneTokensJobs<TurningShape>::leave();
  TileStream<TurningShape> tiles(args.attention, job, memory);
  tiles.prefetch();
  const NewHeads<kMaxWholeHeadSize> heads(args, job);
  ColumnShare<TurningShape> share(args, job);
  // Earlier steps wrote all rows but the token's own, which an earlier layer stores if this one does not.
  if (args.rope.stored == 0) wait_for_previous_kernel();
  tiles.start();
  wait_for_previous_kernel();

  heads.compute();
  if (heads.has_key_and_value()) wait_for_copies<0>();
  __syncthreads();
  if (heads.has_key_and_value()) tiles.renew(heads);
  share.load_queries([&](const Query&, int index, int column) { return heads.query(index, column); });
  attend(args, job, tiles, share);
}

using LatentShape = Shape<HalfCache, kMaxKeySize>;

// For a step's only token. Earlier steps wrote all rows but its own, so the first tiles need not wait.
__global__ void __launch_bounds__(kCopiers, 2) latent_segment_kernel(const __grid_constant__ DecodeArgs args) {
  extern __shared__ __align__(128) std::byte memory[];
  let_next_kernel_start();
  const Job job = OneTokensJobs<LatentShape>::of_block(args);
  if (job.begin >= job.end) return OneTokensJobs<LatentShape>::leave();
  TileStream<LatentShape> tiles(args.attention, job, memory);
  tiles.prefetch();
  tiles.start();
  ColumnShare<LatentShape> share(args, job);
  wait_for_previous_kernel();

  share.load_queries();
  if (job.end == job.total) tiles.renew_from_cache();
  attend(args, job, tiles, share);
}

template <bool kSplitsHead>
__global__ void merge_kernel(const __grid_constant__ DecodeArgs args) {
  let_next_kernel_start();
  const int row = args.first_sequence + blockIdx.y;
  const SegmentMerger<kSplitsHead> merger(args, row, blockIdx.x);
  wait_for_previous_kernel();
  if (merger.is_idle()) return;
  const uint2 result = merger.merge();
  if (merger.has_columns()) deliver(args.attention, row, blockIdx.x, merger.column(), result);
}

template <class T>
void launch_shape(const Queue& queue, const DecodeArgs& args) {
  const dim3 blocks = args.turns
                          ? OneTokensJobs<T>::blocks(args)
                          : std::min(args.sequences * args.teams * args.max_segments, 2 * queue.gpu.multiprocessors);
  launch(queue, args.turns ? turning_segment_kernel : segment_kernel<T>,
         {.blocks = blocks, .threads = kCopiers, .shared_bytes = T::kStages * T::kStageBytes}, args);
}

template <class Types>
void launch_types(const Queue& queue, const DecodeArgs& args) {
  if (splits_head(args.attention)) return launch_shape<Shape<Types, kMaxKeySize>>(queue, args);
  launch_shape<Shape<Types, kMaxWholeHeadSize>>(queue, args);
}

}  // namespace

void attend_to_segments(const Queue& queue, const DecodeArgs& args) {
  with_cache_types(args.attention, [&]<class Types>(Types) { launch_types<Types>(queue, args); });
}

void attend_to_one_tokens_segments(const Queue& queue, const DecodeArgs& args) {
  const KvCache& cache = args.attention.cache;
  if (cache.keys.quantized || cache.element != ElementType::F16 || cache.values.data != cache.keys.data)
    return attend_to_segments(queue, args);
  launch(queue, latent_segment_kernel,
         {.blocks = OneTokensJobs<LatentShape>::blocks(args),
          .threads = kCopiers,
          .shared_bytes = LatentShape::kStages * LatentShape::kStageBytes},
         args);
}

void merge_segments(const Queue& queue, const DecodeArgs& args) {
  launch(queue, splits_head(args.attention) ? merge_kernel<true> : merge_kernel<false>,
         {.blocks = dim3(args.attention.heads.queries, args.sequences),
          .threads = round_up(args.attention.value_size / 4, 32)},
         args);
}

}  // namespace sluice::cuda
