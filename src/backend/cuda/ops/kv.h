#pragma once

// How the attention kernels find sequences and their keys and values. The engine's paged cache and the GQA operator's
// contiguous one differ only in these views.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "plan/retention.h"

namespace sluice::cuda {

// The type of queries, and of keys and values that are not quantized.
enum class ElementType { F16, BF16 };

// One warp follows the whole of a head up to the first size. A wider head, up to the others, is split among several.
constexpr int kMaxWholeHeadSize = 256;
constexpr int kMaxKeySize = 576;
constexpr int kMaxValueSize = 512;

// One sequence's new tokens.
struct NewTokens {
  int past = 0;  // the position of the first
  int count = 0;
  int64_t first_row = 0;

  constexpr int total() const { return past + count; }
};

// The arrays are in device memory, with an entry for each sequence.
struct Sequences {
  int count = 0;
  int tokens = 0;    // the most that any brings
  int capacity = 0;  // positions in each; lengths are clamped to it
  const int32_t* past = nullptr;
  const int32_t* total = nullptr;
  const int32_t* first_rows = nullptr;   // null: each takes `tokens` rows, padding included
  const int32_t* rope_shifts = nullptr;  // what RoPE adds to positions; null: nothing

  // Which page table each sequence uses. Null: the cache is contiguous.
  const int32_t* tables = nullptr;
  const PageId* pages = nullptr;
  int table_size = 0;

  constexpr NewTokens operator[](int sequence) const {
    const int before = std::clamp(past[sequence], 0, capacity);
    const int after = std::clamp(total[sequence], before, capacity);
    return {.past = before,
            .count = std::min(after - before, tokens),
            .first_row = first_rows != nullptr ? first_rows[sequence] : int64_t{sequence} * tokens};
  }
  constexpr const PageId* table(int sequence) const {
    return tables != nullptr ? pages + int64_t{tables[sequence]} * table_size : nullptr;
  }
};

// The rows of one head in one page. Quantized ones are bytes, followed by an F16 scale for every 32. In Q4_0
// eight elements take four bytes, with the first four in the low nibbles and the others in the high ones.
struct PageRows {
  static constexpr int kGroup = 32;
  std::byte* data = nullptr;
  int size = 0;

  constexpr std::byte* elements(int position, int column) const {
    return data + static_cast<ptrdiff_t>(index(position, column) * 2);
  }
  constexpr std::byte* codes(int position, int column) const { return data + index(position, column); }
  constexpr std::byte* scale(int position, int column) const {
    return data + static_cast<ptrdiff_t>(kPageTokens * size + index(position, column) / kGroup * 2);
  }
  constexpr std::byte* nibbles(int position, int column) const { return data + index(position, column) / 2; }
  constexpr std::byte* nibble_scale(int position, int column) const {
    return data + static_cast<ptrdiff_t>(kPageTokens / 2 * size + index(position, column) / kGroup * 2);
  }
  constexpr unsigned index(unsigned position, int column) const { return position % kPageTokens * size + column; }
};

// Keys or values: [page][head][position][size] if paged, and [sequence][head][position][size] if not.
struct HeadCache {
  std::byte* data = nullptr;
  int64_t outer_stride = 0;
  int64_t head_stride = 0;
  int size = 0;
  bool quantized = false;
  bool nibbles = false;  // if quantized: Q4_0, and not Q8_0

  // The page that holds the position. `table` is Sequences::table(sequence).
  constexpr PageRows page(const PageId* table, int sequence, int head, unsigned position) const {
    const int64_t index = position / kPageTokens;
    const int64_t offset =
        table != nullptr ? table[index] * outer_stride : sequence * outer_stride + index * kPageTokens * size * 2;
    return {data + offset + head * head_stride, size};
  }
};

struct KvCache {
  HeadCache keys;
  HeadCache values;
  ElementType element = ElementType::F16;
};

}  // namespace sluice::cuda
