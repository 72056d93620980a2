#pragma once

// How decoding is shared among blocks. A job is one segment of a sequence's keys, or in a large batch several in a row,
// for a team of queries of one KV head. Each segment gives a partial result, and those are added in order. A query is
// one head of one token. The tokens of a draft read the same keys, so their queries share teams.

#include "backend/cuda/device/scan.cuh"
#include "backend/cuda/ops/attention.cuh"
#include "backend/cuda/ops/elementwise.cuh"
#include "base/arithmetic.h"

namespace sluice::cuda {

constexpr int kMaxJobSequences = 64;  // of one launch
constexpr int kMostJobs = 32768;      // the same
constexpr int kMostSegments = 64;
constexpr int kMostTurnedQueries = 10;  // of a team
constexpr int kSegmentKeys = 128;       // until there would be too many segments

// Divides numbers below 2^16 with one product.
struct Divisor {
  int value;
  uint64_t reciprocal = (uint64_t{1} << 32) / value + 1;

  constexpr int quotient(unsigned of) const { return static_cast<int>(of * reciprocal >> 32); }
};

struct DecodeArgs {
  AttentionArgs attention;
  DecodeWorkspace workspace;
  int first_sequence;
  int sequences;
  int teams;  // of one token, over all KV heads
  int max_segments;
  Divisor group;       // query heads for each KV head
  const float* gates;  // null, or a row for each token, whose sigmoids multiply the result
  bool turns;          // the kernel does `rope` too
  RopeArgs rope;
};

// For as many sequences, from `first` on, as one launch takes.
DecodeArgs decode_args(const AttentionArgs& attention, const DecodeWorkspace& workspace, int first = 0);

// For heads that are too wide for one warp's registers.
constexpr int kStagedTeamHeads = 16;
template <bool kSplitsHead>
struct StagedJobs {
  static constexpr int kTeamHeads = kStagedTeamHeads;
  static constexpr int kKeys = 32;
  static constexpr int kFewestSegments = kSplitsHead ? 32 : 16;
  static constexpr int kMostJobKeys = 0;
};
void attend_to_segments(const Queue& queue, const DecodeArgs& args);
void attend_to_one_tokens_segments(const Queue& queue, const DecodeArgs& args);  // where values are shorter than keys
void merge_segments(const Queue& queue, const DecodeArgs& args);

struct Query {
  int row;
  int head;
  int first_key;  // that it sees
  int end;

  SLUICE_DEVICE bool sees(int key) const { return key >= first_key && key < end; }
};

// Some of the keys of consecutive tokens, for one team.
struct Job {
  int sequence;  // and row, of the first token
  int total;     // its keys
  int team;
  int kv_head;
  int first_query;  // among the KV head's, token after token
  int queries;
  int segment;  // the first
  int segments;
  int segment_keys;
  int team_jobs;
  int first_key;  // that any token sees
  int begin;
  int end;

  // For a key from `begin` on.
  SLUICE_DEVICE bool covers(int key) const { return key >= first_key && key < end; }

  // Past the team's end, its last.
  SLUICE_DEVICE Query query(const DecodeArgs& args, int index) const {
    const int own = first_query + min(index, queries - 1);
    const int token = args.group.quotient(own);
    return {sequence + token, (kv_head - token) * args.group.value + own,
            first_visible(total + token - 1, args.attention.window), total + token};
  }
};

// A partial result is a head's weighted values, then its largest score and the sum of its weights.
constexpr int partial_floats(int head_size) { return head_size + 4; }

// The keys that a token sees, cut into equal segments from the start of a page. A kernel's Shape has kTeamHeads, kKeys,
// which it takes at once, kFewestSegments, which a short past is cut into if it has that many times kKeys, and
// kMostJobKeys, which a job of several segments may have.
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

// Numbers the jobs of all sequences, so that blocks share them evenly however ragged the batch is. A lane has one
// sequence in each half. Those that are consecutive tokens, with the same segments, are one run, whose first has the
// jobs. A team's last job is its short one, so those come after all the others, and fill the gaps.
template <class Shape>
class JobList {
 public:
  SLUICE_DEVICE explicit JobList(const DecodeArgs& args) {
    const Sequences& sequences = args.attention.sequences;
    const int lane = lane_index();
    unsigned teams[2] = {};
    unsigned keys = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && args.sequences <= 32) break;
      const bool present = half * 32 + lane < args.sequences;
      const int sequence = args.first_sequence + half * 32 + lane;
      const NewTokens span = present ? sequences[sequence] : NewTokens{};
      const int table = present && sequences.tables != nullptr ? sequences.tables[sequence] : -1 - lane;
      totals_[half] = max(span.total(), 1);
      const Segments<Shape> segments(args, totals_[half]);
      const int count = span.count > 0 ? segments.count() : 0;
      const auto as_before = [](int value) { return __shfl_up_sync(kAllLanes, value, 1) == value; };
      const bool follows = as_before(table) & as_before(span.total() - lane) & as_before(segments.origin) &
                           as_before(segments.length) & as_before(count) & (lane > 0);
      tokens_[half] = __ffs(~(__ballot_sync(kAllLanes, follows) >> lane >> 1));
      teams[half] = follows || count == 0 ? 0 : args.attention.heads.kv * teams_of(args, tokens_[half]);
      keys += teams[half] * (segments.end - segments.origin);
    }
    // To start and end a job takes longer than a short segment does. With up to twice a block's share of the keys in
    // each, there is about one round of them.
    if (Shape::kMostJobKeys > 0)
      job_keys_ = min(2 * static_cast<int>(__reduce_add_sync(kAllLanes, keys) / gridDim.x) - 1, Shape::kMostJobKeys);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (half == 1 && args.sequences <= 32) break;
      const Segments<Shape> segments(args, totals_[half]);
      const unsigned earlier_jobs = ceil_div(segments.count(), per_job(segments)) - 1;
      ends_[half] = sizes_ + sum_through_lane(teams[half] * earlier_jobs | teams[half] << kLastShift);
      sizes_ = __shfl_sync(kAllLanes, ends_[half], 31);
    }
  }

  SLUICE_DEVICE int size() const { return (sizes_ & kWholeMask) + (sizes_ >> kLastShift); }

  SLUICE_DEVICE Job at(const DecodeArgs& args, int index) const {
    const bool is_last = index >= (sizes_ & kWholeMask);
    if (is_last) index -= sizes_ & kWholeMask;
    const auto own_end = [&](unsigned both) -> int { return is_last ? both >> kLastShift : both & kWholeMask; };
    const int found = __popc(__ballot_sync(kAllLanes, own_end(ends_[0]) <= index)) +
                      __popc(__ballot_sync(kAllLanes, own_end(ends_[1]) <= index));
    const auto of_run = [&](const auto& values) {
      return __shfl_sync(kAllLanes, found < 32 ? values[0] : values[1], found % 32);
    };
    const int tokens = of_run(tokens_);
    const unsigned from_last = own_end(of_run(ends_)) - 1 - index;
    const unsigned teams_per_kv_head = teams_of(args, tokens);
    const unsigned teams = teams_per_kv_head * args.attention.heads.kv;

    Job job{.sequence = args.first_sequence + found, .total = of_run(totals_)};
    job.team = from_last % teams;
    job.kv_head = job.team / teams_per_kv_head;
    job.first_query = job.team % teams_per_kv_head * Shape::kTeamHeads;
    job.queries = min(Shape::kTeamHeads, tokens * args.group.value - job.first_query);
    const Segments<Shape> segments(args, job.total);
    job.segments = segments.count();
    job.segment_keys = segments.length;
    job.team_jobs = ceil_div(job.segments, per_job(segments));
    job.segment = (job.team_jobs - (is_last ? 1 : 2 + from_last / teams)) * per_job(segments);
    job.first_key = segments.first_key;
    job.begin = segments.origin + job.segment * segments.length;
    job.end = min(job.begin + per_job(segments) * segments.length, job.total + tokens - 1);
    return job;
  }

 private:
  // A count has the teams' last jobs above the others.
  static constexpr int kLastShift = 16;
  static constexpr unsigned kWholeMask = (1U << kLastShift) - 1;

  SLUICE_DEVICE static unsigned teams_of(const DecodeArgs& args, unsigned tokens) {
    return (tokens * args.group.value + Shape::kTeamHeads - 1) / Shape::kTeamHeads;
  }

  SLUICE_DEVICE int per_job(const Segments<Shape>& segments) const {
    return Shape::kMostJobKeys > 0 ? max(job_keys_ / segments.length, 1) : 1;
  }

  int job_keys_ = 0;
  int totals_[2] = {};
  int tokens_[2] = {};
  unsigned ends_[2] = {UINT32_MAX, UINT32_MAX};
  unsigned sizes_ = 0;
};

// A step of one token needs no list. It has a block for each job that it may have, of which the later ones are idle.
template <class Shape>
struct OneTokensJobs {
  static dim3 blocks(const DecodeArgs& args) {
    return dim3(ceil_div(args.group.value, Shape::kTeamHeads), args.attention.heads.kv, args.max_segments);
  }

  // It has no keys if the block is idle.
  SLUICE_DEVICE static Job of_block(const DecodeArgs& args) {
    const NewTokens span = args.attention.sequences[0];
    const Segments<Shape> segments(args, max(span.total(), 1));
    const int first_query = blockIdx.x * Shape::kTeamHeads;
    const int begin = segments.origin + blockIdx.z * segments.length;
    return {.sequence = 0,
            .total = span.total(),
            .team = static_cast<int>(blockIdx.y * gridDim.x + blockIdx.x),
            .kv_head = static_cast<int>(blockIdx.y),
            .first_query = first_query,
            .queries = min(Shape::kTeamHeads, args.group.value - first_query),
            .segment = static_cast<int>(blockIdx.z),
            .segments = segments.count(),
            .segment_keys = segments.length,
            .team_jobs = segments.count(),
            .first_key = segments.first_key,
            .begin = begin,
            .end = span.count > 0 ? min(begin + segments.length, span.total()) : 0};
  }

  // By an idle block.
  SLUICE_DEVICE static void leave() {
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) wait_for_previous_kernel();
  }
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

// Asking for them early hides their latency.
SLUICE_DEVICE float4 gates_of(const DecodeArgs& args, int64_t row, int head, int column) {
  if (args.gates == nullptr) return {};
  return load<float4>(args.gates + (row * args.attention.heads.queries + head) * args.attention.value_size + column);
}

// In 16 bits.
SLUICE_DEVICE uint2 result_of(const DecodeArgs& decode, int head, const float4& gates, const Merged& merged) {
  const AttentionArgs& args = decode.attention;
  const float share = 1 / (merged.total + sink_weight(args, head, merged.maximum, ScoreRule(args).gain));
  float4 out{merged.sums.x * share, merged.sums.y * share, merged.sums.z * share, merged.sums.w * share};
  if (decode.gates != nullptr) {
    out = {sigmoid_share(out.x, gates.x), sigmoid_share(out.y, gates.y), sigmoid_share(out.z, gates.z),
           sigmoid_share(out.w, gates.w)};
  }
  return {pack_as(args.out_element, out.x, out.y), pack_as(args.out_element, out.z, out.w)};
}

SLUICE_DEVICE void deliver(const AttentionArgs& args, int64_t row, int head, int column, uint2 result) {
  store(args.out.at(row, head * args.value_size + column), result);
}

}  // namespace sluice::cuda
