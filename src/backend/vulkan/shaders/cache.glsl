// Where paged_cache.cpp puts things. A page has each head's rows together; in Q8_0 and Q4_0, F32 scales follow them.
// A word of Q4_0 has four elements in its low nibbles, and the next four in its high ones.

#include "step.glsl"

// Unless 0, a slot is larger than one allocation, and its address is that of a list of its segments.
layout(constant_id = 1) const uint kSegmentBytes = 0;

const uint kCacheF16 = 0, kCacheBF16 = 1, kCacheQ8 = 2, kCacheQ4 = 3;

struct PageTables {
  Words pages;
  uint size;  // of one sequence's
};

uint page_of(PageTables tables, uint sequence, uint index) { return tables.pages.at[sequence * tables.size + index]; }

Address page_address(Address slot, uint page, uint page_bytes) {
  if (kSegmentBytes == 0) return advanced(slot, page * page_bytes);
  const uint each = kSegmentBytes / page_bytes;
  return advanced(Words2(slot).at[page / each], page % each * page_bytes);
}

Address head_address(Address slot, uint format, uint width, uint heads, uint page, uint head) {
  const uint code_bytes = format == kCacheQ8 ? width : width / 2;
  const uint bytes = kPageTokens * (format >= kCacheQ8 ? code_bytes + width / 8 : 2 * width);
  return advanced(page_address(slot, page, heads * bytes), head * bytes);
}

// Elements [8 * octet, 8 * octet + 8) of a row, as they are stored. A scale is in w.
uvec4 load_octet(Address head, uint format, uint width, uint row, uint octet) {
  const uint index = row * (width / 8) + octet;
  if (format == kCacheQ8) return uvec4(Words2(head).at[index], 0, Words(head).at[kPageTokens * width / 4 + index / 4]);
  if (format == kCacheQ4)
    return uvec4(Words(head).at[index], 0, 0, Words(head).at[kPageTokens * width / 8 + index / 4]);
  return Words4(head).at[index];
}

void widen_octet(uvec4 bits, uint format, out vec4 low, out vec4 high) {
  const float scale = uintBitsToFloat(bits.w);
  if (format == kCacheQ8) {
    low = from_bytes(bits.x, 128) * scale;
    high = from_bytes(bits.y, 128) * scale;
  } else if (format == kCacheQ4) {
    low = from_bytes(bits.x & 0x0f0f0f0fu, 8) * scale;
    high = from_bytes(bits.x >> 4 & 0x0f0f0f0fu, 8) * scale;
  } else {
    low = format == kCacheF16 ? from_halves(bits.xy) : from_brain_floats(bits.xy);
    high = format == kCacheF16 ? from_halves(bits.zw) : from_brain_floats(bits.zw);
  }
}

void read_octet(Address head, uint format, uint width, uint row, uint octet, out vec4 low, out vec4 high) {
  widen_octet(load_octet(head, format, width, row, octet), format, low, high);
}
