#pragma once

// The KV cache. One head's part of a page is laid out as the panels that attention multiplies by:
//   keys    4 panels of 16 positions, with a tile for each element
//   values  a panel for every 16 elements, with a tile for each position
// In Q8_0 the tiles hold the codes, and the F16 scales follow them as [element / 32][position].
// Q4_0 is the same for half the width: a byte has the code of an element in the row's first half, and in its high
// nibble that of the same element in the second half.

#include <span>
#include <vector>

#include "backend/cpu/kernels.h"
#include "backend/cpu/memory.h"
#include "plan/plan.h"

namespace sluice::cpu {

constexpr int kMaxHeadSize = 1024;

// The part of a page that belongs to one head of one slot.
class HeadPage {
 public:
  HeadPage(std::byte* data, Format format, int width) : data_(data), format_(format), width_(width) {}

  static int64_t bytes(Format format, int width);

  // For a slot that its ops lay out themselves.
  template <class T>
  T* elements() const {
    return reinterpret_cast<T*>(data_);
  }

  // `row` is padded with zeros to a multiple of 16.
  void store_key(const Kernels& kernels, int position, const float* row) const;
  void store_value(const Kernels& kernels, int position, const float* row) const;

  // A Q4_0 page as a Q8_0 one in `room`. Any other stays where it is.
  enum class Holds { Keys, Values };
  HeadPage unpacked(const Kernels& kernels, std::byte* room, Holds holds) const;

  // The first `width` elements of these keys as values, in `room` of bytes(format, width), for positions below `end`.
  HeadPage keys_as_values(int width, int end, std::byte* room) const;

  // What attention asks of a page.
  struct Visit {
    const Kernels& kernels;
    int rows;
    int begin;  // positions
    int end;
    Rows scratch;  // of kPageTokens for each row
  };

  // Neither takes Q4_0. Both fetch `next` from memory as they go.
  // Sets scores[r][p] to queries[r] . key p, at least for the positions asked.
  void score(const Visit& visit, ConstRows queries, Rows scores, const HeadPage& next) const;
  // Adds weights[r][p] * value p to sums[r], for exactly the positions asked.
  void mix(const Visit& visit, ConstRows weights, Rows sums, const HeadPage& next) const;

 private:
  template <class Place>
  void store(const Kernels& kernels, int position, const float* row, const Place& place) const;
  int padded_width() const { return round_up(width_, kPanelRows); }
  // The elements of a row in the tiles.
  int tiled_width() const { return format_ == Format::Q4_0 ? width_ / 2 : padded_width(); }
  int8_t* codes() const { return reinterpret_cast<int8_t*>(data_); }
  uint16_t* scales(int element) const;

  std::byte* data_;
  Format format_;
  int width_;
};

class Cache {
 public:
  // `pages` has a count for each of the plan's pools.
  Cache(const Plan& plan, std::span<const int> pages);

  static bool supports(Format format);
  static int64_t bytes(const Plan& plan, std::span<const int> pages);

  HeadPage at(int slot, PageId page, int head) const;
  float* state(int slot, PageId page) const;
  std::span<std::byte> page(int pool, PageId page) const;

 private:
  // A page's slots lie together, so the pages in use are a few long stretches of memory and the rest is never touched.
  struct Pool {
    std::byte* start = nullptr;
    int64_t page_bytes = 0;
  };

  std::span<const CacheSlot> slots_;
  Region region_;
  std::vector<Pool> pools_;
  std::vector<int64_t> offsets_;  // of each slot within a page
};

}  // namespace sluice::cpu
