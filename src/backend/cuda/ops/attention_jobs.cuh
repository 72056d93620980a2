#pragma once

// How decoding is shared among blocks. A job is one segment of a token's keys, for a team of query heads of one KV
// head. It gives a partial result, and those are added in order.

#include "backend/cuda/ops/attention.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

constexpr int kMaxJobSequences = 64;  // of one launch
constexpr int kMostSegments = 64;
constexpr int kSegmentKeys = 128;  // until there would be too many segments

struct DecodeArgs {
  AttentionArgs attention;
  DecodeWorkspace workspace;
  int first_sequence;
  int sequences;
  int teams;  // over all KV heads
  int max_segments;
};

// For heads that are too wide for one warp's registers.
constexpr int kStagedTeamHeads = 16;
void staged_decode_attention(const Queue& queue, const DecodeArgs& args);

// Some of one token's keys, for one team.
struct Job {
  int sequence;
  int64_t row;
  int team;
  int kv_head;
  int first_head;
  int heads;
  int segment;
  int segments;
  int first_key;  // that the token sees
  int begin;
  int end;

  // For a key from `begin` on.
  SLUICE_DEVICE bool covers(int key) const { return key >= first_key && key < end; }
};

// A partial result is a head's weighted values, then its largest score and the sum of its weights.
constexpr int partial_floats(int head_size) { return head_size + 4; }

// The keys that a token sees, cut into equal segments from the start of a page. A kernel's Shape has kTeamHeads, kKeys,
// which it takes at once, and kFewestSegments, which a short past is cut into if it has that many times kKeys.
template <class Shape>
struct Segments {
  int first_key;
  int end;
  int origin;
  int length;

  SLUICE_DEVICE Segments(const DecodeArgs& args, int total)
      : first_key(first_visible(total - 1, args.attention.window)),
        end(total),
        origin(round_down(first_key, kPageTokens)) {
    const int wanted = min(max(ceil_div(end - origin, kSegmentKeys), Shape::kFewestSegments), args.max_segments);
    length = round_up(ceil_div(end - origin, wanted), Shape::kKeys);
  }

  SLUICE_DEVICE int count() const { return ceil_div(end - origin, length); }
};

SLUICE_DEVICE Job job_of_team(const Heads& heads, int team, int team_heads) {
  const int group = heads.queries / heads.kv;
  const int teams_per_kv_head = ceil_div(group, team_heads);
  Job job{.team = team, .kv_head = team / teams_per_kv_head};
  job.first_head = job.kv_head * group + team % teams_per_kv_head * team_heads;
  job.heads = min(team_heads, (job.kv_head + 1) * group - job.first_head);
  return job;
}

// Numbers the jobs of all sequences, so that blocks share them evenly however ragged the batch is. The tokens of a
// draft read the same keys, so their jobs take turns: those for one segment then run together, and find it in the L2
// cache.
template <class Shape>
class JobList {
 public:
  SLUICE_DEVICE explicit JobList(const DecodeArgs& args) : args_(args) {
    const Sequences& sequences = args.attention.sequences;
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool present = half * 32 + lane < args.sequences;
      const int sequence = args.first_sequence + half * 32 + lane;
      const NewTokens span = present ? sequences[sequence] : NewTokens{};
      const int table = present && sequences.tables != nullptr ? sequences.tables[sequence] : -1 - lane;
      totals_[half] = span.total();
      const int jobs = span.count > 0 ? Segments<Shape>(args, span.total()).count() * args.teams : 0;
      const bool same_table = __shfl_up_sync(kAllLanes, table, 1) == table;
      const bool same_jobs = __shfl_up_sync(kAllLanes, jobs, 1) == jobs;
      leaders_[half] = __ballot_sync(kAllLanes, lane == 0 || !same_table || !same_jobs);
      int end = jobs;
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(kAllLanes, end, distance);
        if (lane >= distance) end += before;
      }
      ends_[half] = end + size_;
      size_ = __shfl_sync(kAllLanes, ends_[half], 31);
    }
  }

  SLUICE_DEVICE int size() const { return size_; }

  SLUICE_DEVICE Job operator[](int index) const {
    const int found =
        __popc(__ballot_sync(kAllLanes, ends_[0] <= index)) + __popc(__ballot_sync(kAllLanes, ends_[1] <= index));
    const auto of_lane = [&](const int(&values)[2], int lane) {
      return __shfl_sync(kAllLanes, found < 32 ? values[0] : values[1], lane);
    };
    // Lanes [first, end) of its half take turns.
    const unsigned leaders = found < 32 ? leaders_[0] : leaders_[1];
    const unsigned up_to_found = kAllLanes >> (31 - found % 32);
    const int first = 31 - __clz(leaders & up_to_found);
    const int end = (leaders & ~up_to_found) != 0 ? __ffs(leaders & ~up_to_found) - 1 : 32;
    const unsigned from_end = of_lane(ends_, end - 1) - 1 - index;
    const int from_last = from_end / (end - first);
    const int lane = end - 1 - (from_end - from_last * (end - first));

    const Segments<Shape> segments(args_, of_lane(totals_, lane));
    Job job = job_of_team(args_.attention.heads, from_last % args_.teams, Shape::kTeamHeads);
    job.sequence = args_.first_sequence + found / 32 * 32 + lane;
    job.row = job.sequence;
    job.segments = segments.count();
    job.segment = job.segments - 1 - from_last / args_.teams;
    job.first_key = segments.first_key;
    job.begin = segments.origin + job.segment * segments.length;
    job.end = min(job.begin + segments.length, segments.end);
    return job;
  }

 private:
  const DecodeArgs& args_;
  int totals_[2];
  int ends_[2];
  unsigned leaders_[2];  // the lanes whose jobs do not take turns with those of the lane before
  int size_ = 0;
};

// Four columns of a partial result.
struct Merged {
  float4 sums{};
  RunningMax maximum;
  float total = 0;
};

// Where a head's partial results start, one a segment.
SLUICE_DEVICE float* partials_of(const DecodeArgs& args, int64_t row, int head) {
  const int64_t index = (row * args.attention.heads.queries + head) * args.max_segments;
  return reinterpret_cast<float*>(args.workspace.partials) + index * partial_floats(args.attention.value_size);
}

SLUICE_DEVICE void deliver(const AttentionArgs& args, int64_t row, int head, int column, const Merged& merged) {
  const float share = 1 / (merged.total + sink_weight(args, head, merged.maximum, ScoreRule(args).gain));
  store(args.out.at(row, head * args.value_size + column),
        uint2{pack_as(args.out_element, merged.sums.x * share, merged.sums.y * share),
              pack_as(args.out_element, merged.sums.z * share, merged.sums.w * share)});
}

}  // namespace sluice::cuda
