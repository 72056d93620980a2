#pragma once

// Brings keys and values from the cache into a tile in shared memory. T has the tile's shape.

#include "backend/cuda/ops/attention.cuh"

namespace sluice::cuda {

constexpr int kCopiers = 128;  // threads

struct KeyRange {
  int sequence;
  int kv_head;
  int begin;
  int end;
};

// Keys outside the range become zeros: whatever their pages hold must not reach a product.
template <class T>
SLUICE_DEVICE void copy_tile(std::byte* stage, const HeadCache& cache, const PageId* table, const KeyRange& range,
                             int first) {
  constexpr int kPageRows = std::min(T::kKeys, kPageTokens);
  constexpr int kRowsAtOnce = kCopiers / T::kChunksAtOnce;
  constexpr int kTurns = kPageRows / kRowsAtOnce;
  constexpr int kCopies = kTurns * T::kChunks / T::kChunksAtOnce;
  const unsigned own_row = threadIdx.x % kCopiers / T::kChunksAtOnce;
  const unsigned own_chunk = threadIdx.x % T::kChunksAtOnce;
  const auto rows_down = [](int copy) { return copy % kTurns * kRowsAtOnce; };
  const auto chunks_across = [](int copy) { return copy / kTurns * T::kChunksAtOnce; };
#pragma unroll
  for (int offset = 0; offset < T::kKeys; offset += kPageRows) {
    const PageRows page =
        cache.page(table, range.sequence, range.kv_head, min(max(first + offset, range.begin), range.end - 1));
    const int key = first + offset + own_row;
    const auto present = [&](int copy) {
      const unsigned visible = (own_chunk + chunks_across(copy)) * 8 < cache.size ? range.end - range.begin : 0;
      return static_cast<unsigned>(key - range.begin + rows_down(copy)) < visible;
    };
    const auto place = [&](int copy) {
      const int row = offset + rows_down(copy);
      return stage + tile_offset<T::kKeys>(row / 8 * 8, chunks_across(copy)) +
             tile_offset<T::kKeys>(row % 8 + own_row, own_chunk);
    };
    if (!T::quantized(cache)) {
      const std::byte* from = page.elements(key, own_chunk * 8);
#pragma unroll
      for (int copy = 0; copy < kCopies; ++copy)
        copy_async(place(copy), from + rows_down(copy) * 2 * cache.size + chunks_across(copy) * 16, present(copy));
      continue;
    }
    constexpr int kBatch = T::kSplitsHead ? 9 : kCopies;  // as many as the copiers' registers hold
#pragma unroll
    for (int batch = 0; batch < kCopies; batch += kBatch) {
      QuantizedOctet packed[kBatch];
#pragma unroll
      for (int copy = batch; copy < batch + kBatch; ++copy) {
        if (present(copy))
          packed[copy - batch] = QuantizedOctet::read(page, T::nibbles(cache), key + rows_down(copy),
                                                      (own_chunk + chunks_across(copy)) * 8);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        store(place(batch + i), packed[i].template widen<typename T::Element>(T::nibbles(cache)));
    }
  }
}

template <class T>
SLUICE_DEVICE bool values_are_in_keys(const AttentionArgs& args) {
  return T::kSplitsHead && args.cache.values.data == args.cache.keys.data;
}

}  // namespace sluice::cuda
