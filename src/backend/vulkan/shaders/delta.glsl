// What the shaders of the GatedDelta op share. A workgroup's y is its value head, and its z is its run.

#include "cache.glsl"

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Address source;
  Floats gates;
  Floats decay_rates;
  Floats target;
  Runs runs;
  Address states;
  Floats source_journal;
  Floats gates_journal;
  uint key_heads;
  uint value_heads;
  uint value_size;
  uint tiled;
#ifdef WHOLE_LAYER
  Words convolution_pages;  // tables of the same size
  Floats weights;  // the convolution's taps, and then the norm's weights
  Address convolution_states;
  Floats output_gates;
#endif
}
args;

uint key_head() { return args.tiled != 0 ? GROUP.y % args.key_heads : GROUP.y / (args.value_heads / args.key_heads); }
uint source_width(uint key_size) { return 2 * args.key_heads * key_size + args.value_heads * args.value_size; }

// The head's a and b.
vec2 load_gates(Floats gates, uint row) {
  return vec2(gates.at[2 * row * args.value_heads + GROUP.y], gates.at[(2 * row + 1) * args.value_heads + GROUP.y]);
}

// Of the head's state to read (0) or to write (1).
Address state_address(uint sequence, uint index, uint key_size) {
  const uint bytes = 4 * key_size * args.value_size;
  const Address page = page_address(args.states, page_of(args.tables, sequence, index), args.value_heads * bytes);
  return advanced(page, GROUP.y * bytes);
}
