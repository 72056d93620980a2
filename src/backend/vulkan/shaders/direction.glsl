// What a pair of a token turns by. `turns` has the pairs' angles, and then their axes.
uint position_of_pair(Row row, Words2 turns, uint pairs, uint pair) {
  const uint axis = row.cell != 0 ? turns.at[pairs + pair].x : 0;
  return row.rope_position + (axis == 1 ? row.cell >> 16 : axis == 2 ? row.cell & 0xffffu : 0);
}

// The cosine and the sine of a 32-bit fraction of a turn. The built-in ones need be right to only 11 bits.
vec2 direction(uint phase) {
  const uint quarter = phase + 0x20000000u >> 30;
  const float x = float(int(phase - (quarter << 30))) * 1.4629180792671596e-9;
  const float s = x * x;
  const float sine = x + x * s * (-1.0 / 6 + s * (1.0 / 120 + s * (-1.0 / 5040 + s * (1.0 / 362880))));
  const float cosine = 1 + s * (-0.5 + s * (1.0 / 24 + s * (-1.0 / 720 + s * (1.0 / 40320))));
  const vec2 turned = quarter % 2 == 0 ? vec2(cosine, sine) : vec2(-sine, cosine);
  return quarter < 2 ? turned : -turned;
}
