// Reads every weight format, in the arrangement that packing.h describes.

layout(constant_id = 1) const uint kCodes = 0;
layout(constant_id = 2) const uint kBits = 0;
layout(constant_id = 3) const uint kZero = 0;
layout(constant_id = 4) const uint kScales = 0;
layout(constant_id = 5) const uint kQuads = 1;
layout(constant_id = 6) const uint kWords = 0;
layout(constant_id = 7) const uint kFurtherBits = 0;
layout(constant_id = 8) const uint kGroup = 0;  // or kAnyGroup
layout(constant_id = 9) const uint kTableWords = 0;

const uint kF32 = 0, kF16 = 1, kBF16 = 2, kEven = 3, kLevels = 4, kBookOf4 = 5, kBookOf8 = 6, kTernaryBook = 7,
           kF8 = 8, kTrits = 9;
const uint kUnscaled = 0, kPerGroup = 1, kOnePerGroup = 2, kHalf = 3, kPowerOfTwo = 4, kTwoFp8 = 5, kOneSigned = 6,
           kTwoSigned = 7, kScaleAndMin = 8, kTwoScalesAndMins = 9, kTwoOdd = 10, kOddInWord = 11;
const uint kShorts = kFurtherBits / 16;
const uint kSmallBits = kFurtherBits % 16;

bool has_offsets() { return kScales == kPerGroup || kScales == kScaleAndMin || kScales == kTwoScalesAndMins; }

const uint kTileRows = 8, kUnitColumns = 32;

const uint kAnyGroup = 1;  // leaves the group's size to the arguments
uint group_argument();
uint group_units() { return kGroup == 0 ? 1 : (kGroup == kAnyGroup ? group_argument() : kGroup) / kUnitColumns; }

#ifdef TEXTURE
// As device/texture.h lays it out. A tile's address is its offset.
layout(binding = 0) uniform utexture3D weights_texture;

uvec4 tile_quad(Address tile, uint index) {
  const uint texel = tile.x / 16 + index;
  return texelFetch(weights_texture, ivec3(texel % 256, texel / 256 % 256, texel / 65536), 0);
}
uint tile_word(Address tile, uint index) {
  const uvec4 quad = tile_quad(tile, index / 4);
  const uvec2 pair = index % 4 < 2 ? quad.xy : quad.zw;
  return index % 2 == 0 ? pair.x : pair.y;
}
#else
uvec4 tile_quad(Address tile, uint index) { return Words4(tile).at[index]; }
uint tile_word(Address tile, uint index) { return Words(tile).at[index]; }
#endif

shared uint table[kTableWords == 0 ? 1 : kTableWords];

// A barrier must follow.
void load_table(Words from) {
  for (uint i = THREAD; i < kTableWords; i += kThreads) table[i] = from.at[i];
}

// One row's unit, as it was loaded. What a format lacks is never touched, and so takes no registers.
struct Unit {
  uvec4 quads[8];
  uvec3 words;
  // These words have the neighbouring rows' parts too.
  uint shorts;
  uint group;
  uint smalls;
};

uint words_start(uint units) { return units * kQuads * kTileRows * 4; }
uint shorts_start(uint units) { return words_start(units) + units * kWords * kTileRows; }
uint groups_start(uint units) { return shorts_start(units) + units * kShorts * kTileRows / 2; }
uint group_words() { return has_offsets() ? kTileRows : kTileRows / 2; }
uint smalls_start(uint units) {
  return groups_start(units) + (kGroup == 0 ? 0 : ceil_div(units, group_units()) * group_words());
}
uint tile_bytes(uint units) { return 16 * ceil_div(smalls_start(units) + units * kSmallBits / 4, 4); }

uvec4 load_quad(Address tile, uint row, uint unit, uint index) {
  return tile_quad(tile, (unit * kQuads + index) * kTileRows + row);
}

// `row` is within the tile, and a row has `units`.
void load_unit(inout Unit to, Address tile, uint units, uint row, uint unit) {
  [[unroll]] for (uint i = 0; i < kQuads; ++i) to.quads[i] = load_quad(tile, row, unit, i);
  [[unroll]] for (uint i = 0; i < kWords; ++i)
    to.words[i] = tile_word(tile, words_start(units) + (unit * kWords + i) * kTileRows + row);
  if (kShorts != 0) to.shorts = tile_word(tile, shorts_start(units) + (unit * kTileRows + row) / 2);
  if (kGroup != 0)
    to.group =
        tile_word(tile, groups_start(units) + unit / group_units() * group_words() + (has_offsets() ? row : row / 2));
  if (kSmallBits != 0) to.smalls = tile_word(tile, smalls_start(units) + (unit * kTileRows + row) * kSmallBits / 32);
}

uint further_bits(Unit unit, uint row) {
  const uint low = kShorts == 0 ? 0 : unit.shorts >> row % 2 * 16 & 0xffff;
  return kSmallBits == 0 ? low : low | (unit.smalls >> row * kSmallBits % 32 & (1 << kSmallBits) - 1) << 16 * kShorts;
}

// The scales of the unit's two halves, and then their offsets.
vec4 scales_of(Unit unit, uint row) {
  const uint own = further_bits(unit, row);
  const uvec2 bytes = uvec2(own & 255, own >> 8);
  const vec2 group = unpackHalf2x16(has_offsets() ? unit.group : unit.group >> row % 2 * 16);
  precise vec4 scales = vec4(0);
  if (kScales == kPerGroup) scales = group.xxyy;
  if (kScales == kOnePerGroup) scales.xy = group.xx;
  if (kScales == kHalf) scales.xy = unpackHalf2x16(own).xx;
  if (kScales == kPowerOfTwo) scales.xy = vec2(uintBitsToFloat(own < 2 ? 0x00200000u << own : own - 1 << 23));
  if (kScales == kTwoFp8) scales.xy = unpackHalf2x16(bytes.x << 7 | bytes.y << 23) * 128;
  if (kScales == kOneSigned) scales.xy = group.x * from_bytes(own, 128).xx;
  if (kScales == kTwoSigned) scales.xy = group.x * from_bytes(own, 128).xy;
  if (kScales == kScaleAndMin) scales = (vec2(group.x, -group.y) * from_bytes(own, 0).xy).xxyy;
  if (kScales == kTwoScalesAndMins) scales = vec4(group.x * vec2(bytes & 15), -group.y * vec2(bytes >> 4));
  if (kScales == kTwoOdd || kScales == kOddInWord) {
    const uint top = own >> max(kFurtherBits, 8) - 8;
    uvec2 odd = kScales == kTwoOdd ? uvec2(top & 15, top >> 4) : uvec2(unit.words[kWords - 1] >> 28);
    if (kCodes == kTernaryBook && kFurtherBits == 16) odd = odd.yy & 7;
    // kBits has the codebook's unit as a power of two.
    scales.xy = group.x * vec2(2 * odd + 1) * (1.0 / float(1 << kBits));
  }
  return scales;
}

// The two-bit codes of half a unit, from three bytes of five trits and from the nibble.
uint widened_trits(Unit unit, uint row, uint half_index) {
  const uint own = further_bits(unit, row);
  const uint bytes = half_index == 0 ? unit.words.x : unit.words.x >> 24 | own << 8;
  return table[bytes & 255] | table[bytes >> 8 & 255] << 10 | table[bytes >> 16 & 255] << 20 |
         own >> 16 + 2 * half_index << 30;
}

// Four codes, a byte each.
uint codes_of(Unit unit, uint row, uint four) {
  if (kCodes == kTrits) return widened_trits(unit, row, four / 4) >> four % 4 * 2 & 0x03030303u;
  if (kBits == 8) return unit.quads[four / 4][four % 4];
  if (kBits == 1) return (unit.words.x >> four & 0x01010101u) << 1;
  const uint pairs = unit.words[four / 4] >> four % 4 * 2 & 0x03030303u;
  if (kBits == 2) return pairs;
  if (kBits == 3) return pairs | (unit.words.z >> four & 0x01010101u) << 2;
  const uint nibbles = unit.quads[0][four / 2] >> four % 2 * 4 & 0x0f0f0f0fu;
  if (kBits == 4) return nibbles;
  return nibbles | (kBits == 5 ? unit.words.x >> four & 0x01010101u : pairs) << 4;
}

// What a code, or a codebook's byte, has for a level of zero.
uint level_zero() { return kCodes == kTernaryBook ? 9 : kZero; }

// Four levels plus level_zero, as signed bytes.
uint book_bytes(Unit unit, uint row, uint four) {
  const uint own = further_bits(unit, row);
  const uint eight = four / 2;
  uint entry = kCodes == kBookOf4 ? unit.words[four / 4] >> four % 4 * 8 & 255 : unit.words.x >> eight * 8 & 255;
  if (kCodes == kTernaryBook) {
    // Three more bits of the entry, and whether it is lowered. The levels count eighths.
    const uint rest = kFurtherBits == 16 ? own >> eight * 3 & 7 | own >> 15 << 3 : own >> eight * 4 & 15;
    const uint digits = table[entry | (rest & 7) << 8] >> four % 2 * 4 & 0x03030303u;
    return digits * 8 + (rest >= 8 ? 0 : 0x02020202u);
  }
  const uint last = unit.words[kWords - 1];
  uint signs = last >> eight * 8;
  if (kShorts != 0) {
    entry |= (kCodes == kBookOf4 ? own >> four & 1 : own >> eight * 2 & 3) << 8;
  } else {
    if (kSmallBits != 0) entry |= (last >> 28 + eight & 1) << 8;
    signs = last >> eight * 7 & 127;
    signs |= uint(bitCount(signs)) << 7;
  }
  uint levels = table[entry];
  if (kCodes == kBookOf8) {
    const uint digits = levels >> four % 2 * 4 & 0x03030303u;
    levels = 0x08080808u + 17 * digits + (digits >> 1 & 0x01010101u);  // 8, 25 and 43
  }
  // No level is zero, so negating one carries nothing into the next.
  const uint negated = (signs >> four % 2 * 4 & 15) * 0x00204081u & 0x01010101u;
  return (levels ^ negated * 255) + negated;
}

vec4 widened(uvec4 quad, uint four) {
  if (kCodes == kF32) return uintBitsToFloat(quad);
  if (kCodes == kF8) {
    // A device may flush subnormal F16s, so the subnormal codes are converted as integers.
    const uvec4 bytes = uvec4(quad[four % 4]) >> uvec4(0, 8, 16, 24);
    const uvec4 magnitudes = bytes & 127;
    const vec4 finite = mix(uintBitsToFloat((magnitudes << 20) + (120 << 23)), vec4(magnitudes) * (1.0 / 512),
                            lessThan(magnitudes, uvec4(8)));
    const uvec4 nans = (magnitudes + 1 >> 7) * 0x7fc00000u;
    return uintBitsToFloat(floatBitsToUint(finite) | nans | bytes >> 7 << 31);
  }
  const uvec2 bits = four % 2 == 0 ? quad.xy : quad.zw;
  return kCodes == kF16 ? from_halves(bits) : from_brain_floats(bits);
}

// The exact weights [4 * four, 4 * four + 4) of the unit.
vec4 weights_of(Unit unit, vec4 scales, uint row, uint four) {
  if (kScales == kUnscaled) return widened(unit.quads[four * kQuads / 8], four);
  vec4 levels;
  if (kCodes == kEven || kCodes == kTrits) {
    levels = from_bytes(codes_of(unit, row, four), float(kZero));
  } else if (kCodes == kLevels) {
    const uvec4 codes = uvec4(codes_of(unit, row, four)) >> uvec4(0, 8, 16, 24) & 15;
    levels = uintBitsToFloat(uvec4(table[codes.x], table[codes.y], table[codes.z], table[codes.w]));
  } else {
    levels = from_bytes(book_bytes(unit, row, four) ^ 0x80808080u, float(128 + level_zero()));
  }
  const vec2 scale = four < 4 ? scales.xz : scales.yw;
  precise vec4 weights = fma(levels, scale.xxxx, scale.yyyy);
  return weights;
}
