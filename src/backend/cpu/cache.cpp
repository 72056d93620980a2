#include "backend/cpu/cache.h"

#include <algorithm>
#include <cmath>

#include "plan/nibble_rounding.h"

namespace sluice::cpu {
namespace {

constexpr int kQ8Block = blocks::Q8_0::kWeights;

int64_t page_bytes(const Plan& plan, const CacheSlot& slot) {
  const bool is_state = plan.pools[slot.pool].rule == Retention::Rule::State;
  return slot.heads * (is_state ? stored_bytes(slot.format, round_up(slot.width, kPanelRows))
                                : HeadPage::bytes(slot.format, slot.width));
}

// Transposes each square of 16 positions and 16 elements.
template <class T>
void transpose_tiles(const T* keys, int key_width, int width, int end, T* __restrict values) {
  for (int position = 0; position < end; position += kPanelRows) {
    for (int element = 0; element < width; element += kPanelRows) {
      const T* from = &keys[position * key_width + element * kPanelRows];
      T* to = &values[element * kPageTokens + position * kPanelRows];
      for (int row = 0; row < kPanelRows; ++row) {
        for (int lane = 0; lane < kPanelRows; ++lane) to[row * kPanelRows + lane] = from[lane * kPanelRows + row];
      }
    }
  }
}

// As plan/nibble_rounding.h, with 8 added to each code. Returns the scale.
float round_to_nibbles(const float* block, uint8_t* codes) {
  float extreme = 0;
  float poison = 0;
  for (const float x : std::span(block, kQ8Block)) {
    if (std::abs(x) > std::abs(extreme)) extreme = x;
    poison += 0 * x;
  }
  std::fill_n(codes, kQ8Block, 8);
  if (std::isnan(poison) || std::abs(extreme) < kLeastNibbleExtreme) return poison;  // what is not finite stays so

  float best_fit = 0;
  float scale = 0;
  for (int trial = 0; trial < kNibbleTrials; ++trial) {
    const float factor = -nibble_reach(trial) / extreme;
    std::array<uint8_t, kQ8Block> tried;
    float products = 0;
    float squares = 0;
    for (int i = 0; i < kQ8Block; ++i) {
      tried[i] = static_cast<uint8_t>(std::clamp(block[i] * factor + 8.5F, 0.0F, 15.0F));
      const auto code = static_cast<float>(tried[i] - 8);
      products += code * block[i];
      squares += code * code;
    }
    const float fit = products * products / squares;
    if (fit <= best_fit) continue;
    best_fit = fit;
    scale = products / squares;
    std::ranges::copy(tried, codes);
  }
  return scale;
}

// Where the next page waits. On Zen 4, L2 takes 10 to 40% off a token's attention with 16 bits, and nothing with bytes.
CacheLevel level_for(Format format) { return format == Format::Q8_0 ? CacheLevel::L1 : CacheLevel::L2; }

}  // namespace

int64_t HeadPage::bytes(Format format, int width) {
  return kPageTokens * stored_bytes(format, round_up(width, kPanelRows));
}

uint16_t* HeadPage::scales(int element) const {
  return reinterpret_cast<uint16_t*>(data_ + int64_t{kPageTokens} * tiled_width()) +
         int64_t{element / kQ8Block} * kPageTokens;
}

// place(tiles, elements, first, count) puts elements [first, first + count) of the row where they belong.
template <class Place>
void HeadPage::store(const Kernels& kernels, int position, const float* row, const Place& place) const {
  if (format_ == Format::Q8_0) {
    static_assert(kQ8Block == kSpan);
    for (int first = 0; first < width_; first += kQ8Block) {
      QuantizedSpan span;
      kernels.quantize(row + first, 1, &span, 1);
      scales(first)[position] = float_to_f16(span.scale);
      place(codes(), span.values.data(), first, kQ8Block);
    }
    return;
  }
  if (format_ == Format::Q4_0) {
    std::array<uint8_t, kMaxHeadSize> nibbles;
    for (int first = 0; first < width_; first += kQ8Block)
      scales(first)[position] = float_to_f16(round_to_nibbles(row + first, &nibbles[first]));
    for (int i = 0; i < tiled_width(); ++i) nibbles[i] |= nibbles[tiled_width() + i] << 4;
    return place(reinterpret_cast<uint8_t*>(data_), nibbles.data(), 0, tiled_width());
  }
  std::array<uint16_t, kMaxHeadSize> halves;
  if (format_ == Format::F16) {
    kernels.narrow_to_f16(row, padded_width(), halves.data());
  } else {
    std::transform(row, row + padded_width(), halves.begin(), float_to_bf16);
  }
  place(reinterpret_cast<uint16_t*>(data_), halves.data(), 0, padded_width());
}

void HeadPage::store_key(const Kernels& kernels, int position, const float* row) const {
  const int lane = position % kPanelRows;
  const int start = (position - lane) * tiled_width() + lane;
  store(kernels, position, row, [&](auto* tiles, const auto* elements, int first, int count) {
    for (int i = 0; i < count; ++i) tiles[start + (first + i) * kPanelRows] = elements[i];
  });
}

void HeadPage::store_value(const Kernels& kernels, int position, const float* row) const {
  store(kernels, position, row, [&](auto* tiles, const auto* elements, int first, int count) {
    for (int i = 0; i < count; i += kPanelRows) {
      std::memcpy(&tiles[(first + i) * kPageTokens + position * kPanelRows], elements + i, kPanelRows * sizeof *tiles);
    }
  });
}

HeadPage HeadPage::unpacked(const Kernels& kernels, std::byte* room, Holds holds) const {
  if (format_ != Format::Q4_0) return *this;
  const HeadPage page(room, Format::Q8_0, width_);
  // The second half of the elements follows the first within each panel of keys, and within the whole page of values.
  const int stretch = (holds == Holds::Keys ? kPanelRows : kPageTokens) * tiled_width();
  for (int64_t first = 0; first < int64_t{kPageTokens} * tiled_width(); first += stretch)
    kernels.unpack_nibbles(data_ + first, stretch, page.codes() + 2 * first);
  std::copy(scales(0), scales(width_), page.scales(0));
  return page;
}

HeadPage HeadPage::keys_as_values(int width, int end, std::byte* room) const {
  const HeadPage values(room, format_, width);
  if (format_ == Format::Q8_0) {
    transpose_tiles(codes(), padded_width(), width, end, values.codes());
    std::copy(scales(0), scales(width), values.scales(0));
  } else {
    transpose_tiles(reinterpret_cast<const uint16_t*>(data_), padded_width(), width, end,
                    reinterpret_cast<uint16_t*>(room));
  }
  return values;
}

void HeadPage::score(const Visit& visit, ConstRows queries, Rows scores, const HeadPage& next) const {
  const int first = round_down(visit.begin, kPanelRows);
  const int64_t element_bytes = format_ == Format::Q8_0 ? sizeof(int8_t) : sizeof(uint16_t);
  const int64_t row_bytes = padded_width() * element_bytes;
  PanelSet panels{data_ + first * row_bytes, kPanelRows * row_bytes, ceil_div(visit.end - first, kPanelRows),
                  next.data_ - data_, level_for(format_)};
  if (format_ != Format::Q8_0) {
    return visit.kernels.for_format(format_).float_product(
        {queries, visit.rows, panels, width_, {scores.data + first, scores.stride}});
  }
  for (int element = 0; element < width_; element += kQ8Block, panels.first += kQ8Block * sizeof(ByteTile)) {
    visit.kernels.byte_product({{queries.data + element, queries.stride},
                                visit.rows,
                                panels,
                                kQ8Block,
                                {visit.scratch.data + first, visit.scratch.stride}});
    visit.kernels.scale_page(visit.scratch, visit.rows, scales(element), scores, element > 0);
  }
}

void HeadPage::mix(const Visit& visit, ConstRows weights, Rows sums, const HeadPage& next) const {
  const int64_t tile_bytes = format_ == Format::Q8_0 ? sizeof(ByteTile) : sizeof(Lanes<uint16_t>);
  FloatProduct product{.in = {weights.data + visit.begin, weights.stride},
                       .rows = visit.rows,
                       .panels = {data_ + visit.begin * tile_bytes, kPageTokens * tile_bytes,
                                  padded_width() / kPanelRows, next.data_ - data_, level_for(format_)},
                       .depth = visit.end - visit.begin,
                       .out = sums,
                       .accumulate = true};
  if (format_ != Format::Q8_0) return visit.kernels.for_format(format_).float_product(product);
  // A block's scales go into the weights.
  product.in = {visit.scratch.data + visit.begin, visit.scratch.stride};
  product.panels.count = kQ8Block / kPanelRows;
  for (int element = 0; element < width_; element += kQ8Block) {
    visit.kernels.scale_page(weights, visit.rows, scales(element), visit.scratch, false);
    visit.kernels.byte_product(product);
    product.panels.first += product.panels.count * product.panels.stride;
    product.out.data += kQ8Block;
  }
}

bool Cache::supports(Format format) {
  return format == Format::F16 || format == Format::BF16 || format == Format::Q8_0 || format == Format::Q4_0;
}

int64_t Cache::bytes(const Plan& plan, std::span<const int> pages) {
  int64_t total = 0;
  for (const CacheSlot& slot : plan.slots) total += pages[slot.pool] * page_bytes(plan, slot);
  return total;
}

Cache::Cache(const Plan& plan, std::span<const int> pages)
    : slots_(plan.slots), region_(bytes(plan, pages), Region::Pages::Huge), pools_(plan.pools.size()) {
  for (const CacheSlot& slot : slots_) {
    offsets_.push_back(pools_[slot.pool].page_bytes);
    pools_[slot.pool].page_bytes += page_bytes(plan, slot);
  }
  std::byte* start = region_.data();
  for (size_t pool = 0; pool < pools_.size(); ++pool) {
    pools_[pool].start = start;
    start += pages[pool] * pools_[pool].page_bytes;
  }
}

HeadPage Cache::at(int slot, PageId page, int head) const {
  const auto& [heads, width, format, pool] = slots_[slot];
  const auto& [start, page_bytes] = pools_[pool];
  return {start + page * page_bytes + offsets_[slot] + head * HeadPage::bytes(format, width), format, width};
}

float* Cache::state(int slot, PageId page) const {
  const auto& [start, page_bytes] = pools_[slots_[slot].pool];
  return reinterpret_cast<float*>(start + page * page_bytes + offsets_[slot]);
}

std::span<std::byte> Cache::page(int pool, PageId page) const {
  const auto& [start, page_bytes] = pools_[pool];
  return {start + page * page_bytes, static_cast<size_t>(page_bytes)};
}

}  // namespace sluice::cpu
