// Reads every weight format, in the arrangement that packing.h describes.

layout(constant_id = 1) const uint kCodes = 0;
layout(constant_id = 2) const uint kBits = 0;
layout(constant_id = 3) const uint kZero = 0;
layout(constant_id = 4) const uint kScales = 0;
layout(constant_id = 5) const uint kQuads = 1;
layout(constant_id = 6) const uint kWords = 0;
layout(constant_id = 7) const uint kShorts = 0;
layout(constant_id = 8) const uint kGroup = 0;  // or kAnyGroup
layout(constant_id = 9) const uint kTableWords = 0;

const uint kF32 = 0, kF16 = 1, kBF16 = 2, kEven = 3, kLevels = 4, kBookOf4 = 5, kBookOf8 = 6, kTernaryBook = 7,
           kF8 = 8;
const uint kUnscaled = 0, kPerGroup = 1, kHalf = 2, kBrainFloat = 3, kTwoSigned = 4, kScaleAndMin = 5,
           kTwoScalesAndMins = 6, kTwoFp8 = 7, kOddInShort = 8, kOddInWord = 9;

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
  uint shorts;  // this row's and its neighbour's
  uint group;
};

uint words_start(uint units) { return units * kQuads * kTileRows * 4; }
uint shorts_start(uint units) { return words_start(units) + units * kWords * kTileRows; }
uint groups_start(uint units) { return shorts_start(units) + units * kShorts * kTileRows / 2; }
uint tile_bytes(uint units) {
  return 4 * (groups_start(units) + (kGroup == 0 ? 0 : ceil_div(units, group_units()) * kTileRows));
}

uvec4 load_quad(Address tile, uint row, uint unit, uint index) {
  return tile_quad(tile, (unit * kQuads + index) * kTileRows + row);
}

// `row` is within the tile, and a row has `units`. Without `new_group`, the group's word stays as it is.
void load_unit(inout Unit to, Address tile, uint units, uint row, uint unit, bool new_group) {
  [[unroll]] for (uint i = 0; i < kQuads; ++i) to.quads[i] = load_quad(tile, row, unit, i);
  [[unroll]] for (uint i = 0; i < kWords; ++i)
    to.words[i] = tile_word(tile, words_start(units) + (unit * kWords + i) * kTileRows + row);
  if (kShorts != 0) to.shorts = tile_word(tile, shorts_start(units) + (unit * kTileRows + row) / 2);
  if (kGroup != 0 && new_group)
    to.group = tile_word(tile, groups_start(units) + unit / group_units() * kTileRows + row);
}

uint short_of(Unit unit, uint row) { return unit.shorts >> row % 2 * 16 & 0xffff; }

// The scales of the unit's two halves, and then their offsets.
vec4 scales_of(Unit unit, uint row) {
  const uint own = short_of(unit, row);
  const uvec2 bytes = uvec2(own & 255, own >> 8);
  const vec2 group = unpackHalf2x16(unit.group);
  precise vec4 scales = vec4(0);
  if (kScales == kPerGroup) scales = group.xxyy;
  if (kScales == kHalf) scales.xy = unpackHalf2x16(own).xx;
  if (kScales == kBrainFloat) scales.xy = vec2(uintBitsToFloat(own << 16));
  if (kScales == kTwoSigned) scales.xy = group.x * from_bytes(own, 128).xy;
  if (kScales == kScaleAndMin) scales = (vec2(group.x, -group.y) * from_bytes(own, 0).xy).xxyy;
  if (kScales == kTwoScalesAndMins) scales = vec4(group.x * vec2(bytes & 15), -group.y * vec2(bytes >> 4));
  if (kScales == kTwoFp8) scales.xy = unpackHalf2x16(bytes.x << 7 | bytes.y << 23) * 128;
  if (kScales == kOddInShort || kScales == kOddInWord) {
    uvec2 odd = kScales == kOddInShort ? uvec2(own >> 8 & 15, own >> 12) : uvec2(unit.words[kWords - 1] >> 28);
    if (kCodes == kTernaryBook) odd = kScales == kOddInShort ? odd.yy & 7 : uvec2(unit.words.y >> 24 & 15, odd.y);
    // kBits has the codebook's unit as a power of two.
    scales.xy = group.x * vec2(2 * odd + 1) * (1.0 / float(1 << kBits));
  }
  return scales;
}

// Four codes, a byte each.
uint codes_of(Unit unit, uint four) {
  if (kBits == 8) return unit.quads[four / 4][four % 4];
  if (kBits == 1) return (unit.words.x >> four & 0x01010101u) << 1;
  const uint pairs = unit.words[four / 4] >> four % 4 * 2 & 0x03030303u;
  if (kBits == 2) return pairs;
  if (kBits == 3) return pairs | (unit.words.z >> four & 0x01010101u) << 2;
  const uint nibbles = unit.quads[0][four / 2] >> four % 2 * 4 & 0x0f0f0f0fu;
  if (kBits == 4) return nibbles;
  return nibbles | (kBits == 5 ? unit.words.x >> four & 0x01010101u : pairs) << 4;
}

vec4 book_levels(Unit unit, uint row, uint four) {
  const uint own = kShorts == 0 ? 0 : short_of(unit, row);
  const uint eight = four / 2;
  uint entry = kCodes == kBookOf4 ? unit.words[four / 4] >> four % 4 * 8 & 255 : unit.words.x >> eight * 8 & 255;
  if (kCodes == kTernaryBook) {
    // Three more bits of the entry, and whether it is lowered. The levels count eighths.
    const uint rest = kShorts != 0 ? own >> eight * 3 & 7 | own >> 15 << 3 : unit.words.y >> eight * 4 & 15;
    const uint digits = table[entry | (rest & 7) << 8] >> four % 2 * 4 & 0x03030303u;
    return from_bytes(digits * 8 + (rest >= 8 ? 0 : 0x02020202u), 9);
  }
  entry |= (kCodes == kBookOf4 ? own >> four & 1 : own >> eight * 2 & 3) << 8;
  uint levels = table[entry];
  if (kCodes == kBookOf8) {
    const uint digits = levels >> four % 2 * 4 & 0x03030303u;
    levels = 0x08080808u + 17 * digits + (digits >> 1 & 0x01010101u);  // 8, 25 and 43
  }
  uint signs = unit.words[kWords - 1] >> eight * 8;
  if (kScales == kOddInWord) {
    signs = unit.words[kWords - 1] >> eight * 7 & 127;
    signs |= uint(bitCount(signs)) << 7;
  }
  const uvec4 flips = uvec4(signs >> four % 2 * 4) << uvec4(31, 30, 29, 28) & 0x80000000u;
  return uintBitsToFloat(floatBitsToUint(from_bytes(levels, 0)) ^ flips);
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
  if (kCodes == kEven) {
    levels = from_bytes(codes_of(unit, four), float(kZero));
  } else if (kCodes == kLevels) {
    const uvec4 codes = uvec4(codes_of(unit, four)) >> uvec4(0, 8, 16, 24) & 15;
    levels = uintBitsToFloat(uvec4(table[codes.x], table[codes.y], table[codes.z], table[codes.w]));
  } else {
    levels = book_levels(unit, row, four);
  }
  const vec2 scale = four < 4 ? scales.xz : scales.yw;
  precise vec4 weights = fma(levels, scale.xxxx, scale.yyyy);
  return weights;
}
