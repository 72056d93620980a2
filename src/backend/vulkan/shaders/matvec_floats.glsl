// The matrix-vector product's arithmetic in F32.

const uint kRecord = 5;  // half a unit, and its sum of squares

void load_own_table() { load_table(args.table); }

void write_record(out uvec4 record[kRecord], vec4 x[4], float squares) {
  [[unroll]] for (uint i = 0; i < 4; ++i) record[i] = floatBitsToUint(x[i]);
  record[4] = uvec4(floatBitsToUint(squares), 0, 0, 0);
}

struct Decoded {
  vec4 weights[4];
};

Decoded decode(Unit unit, uint row, uint half_index) {
  const vec4 scales = scales_of(unit, row);
  Decoded decoded;
  [[unroll]] for (uint i = 0; i < 4; ++i) decoded.weights[i] = weights_of(unit, scales, row, 4 * half_index + i);
  return decoded;
}

float add_half_unit(Decoded decoded, uvec4 record[kRecord], float sum) {
  [[unroll]] for (uint i = 0; i < 4; ++i) sum = add_products(decoded.weights[i], uintBitsToFloat(record[i]), sum);
  return sum;
}
