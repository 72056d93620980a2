// Quantized weights as bytes, for integer dot products. It follows weights.glsl.

// OpSDot, of two words of four signed bytes. Debian 12's glslc has no name for it.
spirv_instruction(extensions = ["SPV_KHR_integer_dot_product"], capabilities = [6018, 6019], id = 4450)
int packed_dot(uint a, uint b, spirv_literal int format);

int add_byte_products(uvec4 a, uvec4 b, int sum) {
  [[unroll]] for (uint i = 0; i < 4; ++i) sum += packed_dot(a[i], b[i], 0);
  return sum;
}

// Whether a unit's halves have the same scale and offset.
bool has_one_scale() {
  return kScales != kTwoFp8 && kScales != kTwoSigned && kScales != kTwoScalesAndMins && kScales != kTwoOdd;
}

// What levels_of gives for a level of zero.
uint byte_zero() { return kBits == 8 ? 0 : level_zero(); }

// In place of load_table. A barrier must follow.
void load_byte_table(Words from) {
  for (uint i = THREAD; i < kTableWords; i += kThreads)
    table[i] = kCodes == kLevels ? uint(int(uintBitsToFloat(from.at[i]))) & 255 : from.at[i];
}

// The levels of the weights [4 * four, 4 * four + 4), plus byte_zero, as signed bytes.
uint levels_of(Unit unit, uint row, uint four) {
  if (kCodes == kEven || kCodes == kTrits) return codes_of(unit, row, four) ^ (kBits == 8 ? 0x80808080u : 0);
  if (kCodes != kLevels) return book_bytes(unit, row, four);
  const uvec4 codes = uvec4(codes_of(unit, row, four)) >> uvec4(0, 8, 16, 24) & 15;
  return table[codes.x] + (table[codes.y] << 8) + (table[codes.z] << 16) + (table[codes.w] << 24);
}

uvec4 half_of_levels(Unit unit, uint row, uint half_index) {
  uvec4 levels;
  [[unroll]] for (uint i = 0; i < 4; ++i) levels[i] = levels_of(unit, row, 4 * half_index + i);
  return levels;
}
