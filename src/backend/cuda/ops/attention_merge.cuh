#pragma once

// Adds up the partial results that attend_to_segments() leaves.

#include "backend/cuda/ops/attention_jobs.cuh"

namespace sluice::cuda {

// A thread takes four columns of one head of one token. Lane l works out the shares of segments l and l + 32.
template <bool kSplitsHead>
class SegmentMerger {
 public:
  // It needs nothing of the previous kernel.
  SLUICE_DEVICE SegmentMerger(const DecodeArgs& args, int row, int head)
      : args_(args), row_(row), head_(head), partials_(partials_of(args, row, head)) {
    const NewTokens span = args.attention.sequences[row];
    segments_ = kept_uniform(span.count > 0 ? Segments<StagedJobs<kSplitsHead>>(args, span.total()).count() : 0);
  }

  SLUICE_DEVICE bool is_idle() const { return segments_ == 0; }  // for a row of padding
  SLUICE_DEVICE bool has_columns() const { return column() == 4 * threadIdx.x; }
  SLUICE_DEVICE int column() const { return min(4 * static_cast<int>(threadIdx.x), args_.attention.value_size - 4); }

  // By whole warps. Returns the four results in 16 bits.
  SLUICE_DEVICE uint2 merge() const { return segments_ <= 8 ? merge_in_batches<8>() : merge_in_batches<16>(); }

 private:
  // A batch of segments is loaded at once.
  template <int kBatch>
  SLUICE_DEVICE uint2 merge_in_batches() const {
    const float gain = ScoreRule(args_.attention).gain;
    const float4 gates = gates_of(args_, row_, head_, column());
    float2 stats[2];
    float4 sums[kBatch];
    for (int i = 0; i < 2; ++i) stats[i] = read<float2>(32 * i + lane_index(), args_.attention.value_size);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) sums[i] = read<float4>(i, column());
    Merged merged;
    merged.maximum.largest = unordered(__reduce_max_sync(kAllLanes, ordered(fmaxf(stats[0].x, stats[1].x))));
    float shares[2];
    for (int i = 0; i < 2; ++i)
      shares[i] = 32 * i + lane_index() < segments_ ? fast_exp2((stats[i].x - merged.maximum.reference()) * gain) : 0;
    merged.total = across_lanes(fmaf(shares[0], stats[0].y, shares[1] * stats[1].y), Plus{});
#pragma unroll 1
    for (int first = 0; first < segments_; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const float share = __shfl_sync(kAllLanes, first < 32 ? shares[0] : shares[1], first + i);
        merged.sums = {fmaf(sums[i].x, share, merged.sums.x), fmaf(sums[i].y, share, merged.sums.y),
                       fmaf(sums[i].z, share, merged.sums.z), fmaf(sums[i].w, share, merged.sums.w)};
        if (first + kBatch < segments_) sums[i] = read<float4>(first + kBatch + i, column());
      }
    }
    return result_of(args_, head_, gates, merged);
  }

  template <class Floats>
  SLUICE_DEVICE Floats read(int segment, int at) const {
    const int first = min(segment, segments_ - 1) * partial_floats(args_.attention.value_size);
    return __ldcg(reinterpret_cast<const Floats*>(partials_ + first + at));
  }

  const DecodeArgs& args_;
  int row_;
  int head_;
  const float* partials_;
  int segments_;
};

}  // namespace sluice::cuda
