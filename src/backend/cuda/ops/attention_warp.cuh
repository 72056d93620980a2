#pragma once

// What one warp of the decode kernel does.

#include "backend/cuda/ops/attention_rope.cuh"

namespace sluice::cuda {

constexpr int kChunkKeys = 16;

// octets[i][j] = eight elements of key key_of(i), from column_of(j); zeros for what the job does not cover.
template <class Types, int kKeys, int kOctets>
SLUICE_DEVICE void read_rows(uint4 (&octets)[kKeys][kOctets], const PageRows& page, const HeadCache& cache, int size,
                             const Job& job, auto key_of, auto column_of) {
  const auto for_each = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kKeys; ++i) {
#pragma unroll
      for (int j = 0; j < kOctets; ++j) {
        visit(i, j, job.covers(key_of(i)) && column_of(j) < size);
      }
    }
  };
  if (!Types::quantized(cache)) {
    return for_each([&](int i, int j, bool present) {
      octets[i][j] = present ? __ldcs(reinterpret_cast<const uint4*>(page.elements(key_of(i), column_of(j)))) : uint4{};
    });
  }
  QuantizedOctet packed[kKeys][kOctets];
  for_each([&](int i, int j, bool present) {
    if (present) packed[i][j] = QuantizedOctet::read(page, Types::nibbles(cache), key_of(i), column_of(j));
  });
  for_each([&](int i, int j, bool) {
    octets[i][j] = packed[i][j].template widen<typename Types::Element>(Types::nibbles(cache));
  });
}

// One warp's share of a job. Lane 4g + t follows queries 2t and 2t + 1. Within a product the order of a head's elements
// is free, so each lane takes those of its own 16-byte loads.
template <class Types, int kWidth>
class WarpAttention {
 public:
  using Element = typename Types::Element;
  using Tile = SumTile<8>;  // its columns are queries

  SLUICE_DEVICE WarpAttention(const DecodeArgs& decode, const Job& job)
      : args_(decode.attention),
        job_(job),
        rule_(args_),
        loaded_(job.query(decode, g())),
        own_{job.query(decode, 2 * t()), job.query(decode, 2 * t() + 1)} {}

  // A lane's share of a chunk's keys and values.
  struct Rows {
    uint4 keys[2][kWidth / 32];
    uint4 values[4][kWidth / 64];
  };

  SLUICE_DEVICE void load_queries() {
#pragma unroll
    for (int j = 0; j < kWidth / 32; ++j) {
      const int column = key_column(j);
      const bool present = g() < job_.queries && column < args_.heads.size;
      queries_[j] =
          present ? load<uint4>(args_.queries.at(loaded_.row, loaded_.head * args_.heads.size + column)) : uint4{};
    }
  }

  SLUICE_DEVICE void read(Rows& rows, int chunk, const PageRows& key_page, const PageRows& value_page) const {
    read_rows<Types>(
        rows.keys, key_page, args_.cache.keys, args_.heads.size, job_, [&](int i) { return chunk + key_row(i); },
        [&](int j) { return key_column(j); });
    read_rows<Types>(
        rows.values, value_page, args_.cache.values, args_.value_size, job_,
        [&](int i) { return chunk + value_row(i); }, [&](int j) { return value_column(j); });
  }

  // Takes the queries, and the token's own key and value if the chunk was read with their place still empty.
  SLUICE_DEVICE void take(const NewHeads<kWidth>& heads, Rows& rows, int chunk) {
#pragma unroll
    for (int j = 0; j < kWidth / 32; ++j) queries_[j] = g() < job_.queries ? heads.query(g(), key_column(j)) : uint4{};
    const int newest = job_.total - 1 - chunk;
    if (!heads.has_key_and_value() || newest < 0 || newest >= kChunkKeys) return;
#pragma unroll
    for (int at = 0; at < 2 * kWidth / 32; ++at) {
      if (key_row(at % 2) == newest) rows.keys[at % 2][at / 2] = heads.key(key_column(at / 2));
      if (value_row(at % 4) == newest) rows.values[at % 4][at / 4] = heads.value(value_column(at / 4));
    }
  }

  // For a new segment.
  SLUICE_DEVICE void clear() {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      maxima_[own] = {};
      totals_[own] = 0;
    }
#pragma unroll
    for (Tile& sums : sums_) sums = {};
  }

  SLUICE_DEVICE void add(const Rows& rows, int chunk) {
    const auto& keys = rows.keys;
    const auto& values = rows.values;
    Tile tile = {};  // [key][query]
    Sums& scores = tile.groups[0];
    Sums more = {};  // a second chain, so that the products need not wait for each other
#pragma unroll
    for (int j = 0; j < kWidth / 32; ++j) {
      const uint4 &top = keys[0][j], &bottom = keys[1][j];
      mma<Element>(scores, {top.x, bottom.x, top.y, bottom.y}, queries_[j].x, queries_[j].y);
      mma<Element>(more, {top.z, bottom.z, top.w, bottom.w}, queries_[j].z, queries_[j].w);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) scores[i] += more[i];
    tile.map([&](float score) { return rule_.caps() ? rule_.cap(score) : score; });
    tile.mask([&](int row, int column) { return own_[column].sees(chunk + Tile::row(row)); });
    float factors[2];
#pragma unroll
    for (int head = 0; head < 2; ++head) {
      float& top = tile.at(0, head);
      float& bottom = tile.at(1, head);
      factors[head] = maxima_[head].raise(Tile::across_column(fmaxf(top, bottom), Max{}), rule_.gain);
      top = maxima_[head].weight(top, rule_.gain);
      bottom = maxima_[head].weight(bottom, rule_.gain);
      totals_[head] = fmaf(totals_[head], factors[head], top + bottom);
    }

    const uint32_t near = transpose(pack<Element>(tile.at(0, 0), tile.at(0, 1)));
    const uint32_t far = transpose(pack<Element>(tile.at(1, 0), tile.at(1, 1)));
#pragma unroll
    for (int pair = 0; pair < kWidth / 16; ++pair) {
      const auto word = [&](int key) { return bits_as<Fragment>(values[key][pair / 4]).pairs[pair % 4]; };
      sums_[pair].for_each([&](float& sum, int, int head) { sum *= factors[head]; });
      mma<Element>(sums_[pair].groups[0],
                   {__byte_perm(word(0), word(1), 0x5410), __byte_perm(word(0), word(1), 0x7632),
                    __byte_perm(word(2), word(3), 0x5410), __byte_perm(word(2), word(3), 0x7632)},
                   near, far);
    }
  }

  // One partial result for each of the job's queries.
  SLUICE_DEVICE void write(float* partials) {
#pragma unroll
    for (int own = 0; own < 2; ++own) {
      const float total = Tile::across_column(totals_[own], Plus{});
      if (2 * t() + own >= job_.queries) continue;
      float* partial = partials + (2 * t() + own) * partial_floats(args_.value_size);
#pragma unroll
      for (int pair = 0; pair < kWidth / 16; pair += 2) {
        const int column = value_column(pair / 4) + pair % 4 * 2;
        if (column >= args_.value_size) continue;
        store(partial + column, float4{sums_[pair].at(0, own), sums_[pair].at(1, own), sums_[pair + 1].at(0, own),
                                       sums_[pair + 1].at(1, own)});
      }
      if (value_column(0) == 0) store(partial + args_.value_size, float2{maxima_[own].largest, total});
    }
  }

 private:
  SLUICE_DEVICE static int g() { return lane_index() / 4; }
  SLUICE_DEVICE static int t() { return lane_index() % 4; }
  SLUICE_DEVICE static int key_row(int i) { return g() + 8 * i; }
  SLUICE_DEVICE static int value_row(int i) { return 2 * t() + i % 2 + i / 2 * 8; }
  SLUICE_DEVICE static int key_column(int j) { return 32 * j + 8 * t(); }
  SLUICE_DEVICE static int value_column(int j) { return 64 * j + 8 * g(); }

  const AttentionArgs& args_;
  const Job& job_;
  ScoreRule rule_;
  Query loaded_;
  Query own_[2];
  uint4 queries_[kWidth / 32];
  RunningMax maxima_[2];
  float totals_[2] = {};
  Tile sums_[kWidth / 16] = {};  // a lane's two rows are neighbouring columns of the values
};

}  // namespace sluice::cuda
