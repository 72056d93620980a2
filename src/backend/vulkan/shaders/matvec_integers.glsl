// The matrix-vector product's arithmetic in integers. Each 16 inputs get a scale, and are rounded to 16 bits, which
// take two dot products of bytes. That is about as fine as F16, where one byte would be 16 times as coarse.

#include "integers.glsl"

const uint kRecord = 3;  // the high bytes; the low bytes; and the sum of squares, the scale and the sum

void load_own_table() { load_byte_table(args.table); }

void write_record(out uvec4 record[kRecord], vec4 x[4], float squares) {
  const float kLargestCode = 32000;
  const vec4 sizes = max(max(abs(x[0]), abs(x[1])), max(abs(x[2]), abs(x[3])));
  const float largest = max(max(max(sizes.x, sizes.y), max(sizes.z, sizes.w)), 1e-30);
  precise vec4 sums = x[0] + x[1] + x[2] + x[3];
  precise float sum = sums.x + sums.y + sums.z + sums.w;
  precise float factor = kLargestCode / largest;
  precise float scale = is_finite(sum) ? largest * (1 / kLargestCode) : sum;
  [[unroll]] for (uint i = 0; i < 4; ++i) {
    // The mantissa's end has the code plus 128, whose bytes are the high one and the low one plus 128.
    precise vec4 placed = fma(x[i], vec4(factor), vec4(12582912 + 128));
    const uvec2 pairs = floatBitsToUint(placed.xy) & 0xffff | floatBitsToUint(placed.zw) << 16;
    record[0][i] = pairs.x >> 8 & 0x00ff00ffu | pairs.y & 0xff00ff00u;
    record[1][i] = (pairs.x & 0x00ff00ffu | pairs.y << 8 & 0xff00ff00u) ^ 0x80808080u;
  }
  record[2] = floatBitsToUint(vec4(squares, scale, sum, 0));
}

struct Decoded {
  uvec4 levels;
  float scale;
  float offset;
};

Decoded decode(Unit unit, uint row, uint half_index) {
  const vec4 scales = scales_of(unit, row);
  const vec2 own = half_index == 0 ? scales.xz : scales.yw;
  precise float offset = byte_zero() == 0 ? own.y : fma(own.x, -float(byte_zero()), own.y);
  return Decoded(half_of_levels(unit, row, half_index), own.x, offset);
}

float add_half_unit(Decoded decoded, uvec4 record[kRecord], float sum) {
  const int high = add_byte_products(decoded.levels, record[0], 0);
  const int products = add_byte_products(decoded.levels, record[1], 256 * high);
  const vec4 note = uintBitsToFloat(record[2]);
  precise float total = fma(float(products) * note.y, decoded.scale, sum);
  if (has_offsets() || byte_zero() != 0) total = fma(note.z, decoded.offset, total);
  return total;
}
