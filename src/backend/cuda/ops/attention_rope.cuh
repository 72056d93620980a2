#pragma once

// RoPE inside the attention of a step's only token. Each job turns its own queries, and the job that reaches the token
// turns and stores its key and value too. Several teams of one KV head store the same bits.

#include "backend/cuda/ops/attention_jobs.cuh"
#include "backend/cuda/ops/rope.cuh"

namespace sluice::cuda {

// A job's queries, and then its key and its value, in a block of 128 threads.
template <int kSize>
class NewHeads {
 public:
  // By the whole block. It needs nothing of the previous kernel.
  SLUICE_DEVICE NewHeads(const DecodeArgs& args, const Job& job)
      : rope_(args.rope),
        queries_(job.queries),
        count_(job.queries + (job.end == job.total ? rope_.stored : 0)),
        turner_(prepare_turner(rope_, job)) {
    const int column = threadIdx.x % kLanes * 8;
    const PageId* table = rope_.sequences.table(job.sequence);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      const Kind kind = kind_in(turn);
      const HeadSource& source = rope_.sources[kind];
      const int head = kind == kQuery ? job.query(args, index_in(turn)).head : job.kv_head;
      from_[turn] = static_cast<const float*>(source.rows) + head * kSize + column;
      weights_[turn] = turner_.norm_weights<float>(source);
      const HeadCache& cache = kind == kKey ? rope_.cache.keys : rope_.cache.values;
      in_cache_[turn] = kind != kQuery && index_in(turn) < count_
                            ? cache.page(table, job.sequence, head, job.total - 1).elements(job.total - 1, column)
                            : nullptr;
    }
  }

  // By the whole block, after the wait for the previous kernel. A barrier must follow.
  SLUICE_DEVICE void compute() const {
    Octet heads[kTurns];
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) heads[turn] = load_octet(from_[turn]);
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      if (turn * kHeadsAtOnce + warp_index() * 32 / kLanes >= count_) break;
      const HeadSource& source = rope_.sources[kind_in(turn)];
      if (__any_sync(kAllLanes, turner_.normalizes(source))) turner_.normalize(heads[turn], source, weights_[turn]);
      turner_.turn(heads[turn], kind_in(turn));
      const uint4 octet = heads[turn].template packed<half>();
      octets()[turn * kThreads + threadIdx.x] = octet;
      if (in_cache_[turn] != nullptr) store(in_cache_[turn], octet);
    }
  }

  SLUICE_DEVICE bool has_key_and_value() const { return count_ > queries_; }

  SLUICE_DEVICE uint4 query(int index, int column) const { return octets()[index * kLanes + column / 8]; }
  SLUICE_DEVICE uint4 key(int column) const { return query(queries_, column); }
  SLUICE_DEVICE uint4 value(int column) const { return query(queries_ + 1, column); }

 private:
  static constexpr int kThreads = 128;
  static constexpr int kLanes = kSize / 8;
  static constexpr int kHeadsAtOnce = kThreads / kLanes;
  static constexpr int kTurns = ceil_div(kMostTurnedQueries + 2, kHeadsAtOnce);

  SLUICE_DEVICE static HeadTurner prepare_turner(const RopeArgs& rope, const Job& job) {
    HeadTurner::work_out_angles<float>(rope.rotation, NewToken::of(rope.sequences, job.sequence, 0));
    return {rope.rotation, kLanes};
  }

  SLUICE_DEVICE static uint4* octets() {
    __shared__ uint4 memory[kTurns * kThreads];
    return memory;
  }

  SLUICE_DEVICE static int index_in(int turn) { return turn * kHeadsAtOnce + threadIdx.x / kLanes; }
  SLUICE_DEVICE Kind kind_in(int turn) const {
    const int index = min(index_in(turn), count_ - 1);
    return index < queries_ ? kQuery : index == queries_ ? kKey : kValue;
  }

  const RopeArgs& rope_;
  int queries_;
  int count_;
  HeadTurner turner_;
  const float* from_[kTurns];
  std::byte* in_cache_[kTurns];
  Octet weights_[kTurns];
};

}  // namespace sluice::cuda
