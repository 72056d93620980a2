#version 460
// The GatedDelta op, for some columns of one head of one run. The state stays in registers, a slice of a column to a
// thread. Since q . (S + k d) = q . S + (q . k) d, a token needs only one exchange between the slices.

#include "common.glsl"
#include "delta.glsl"
#include "journal.glsl"

layout(constant_id = 2) const uint kKeySize = 8;
layout(constant_id = 3) const uint kSlices = 8;

const uint kColumns = kThreads / kSlices;
const uint kOwn = (kKeySize + kSlices - 1) / kSlices;

// For alternate tokens.
shared vec2 with_state[2][kThreads];  // k . S and q . S
shared vec4 lengths[2][kSlices];      // k . k, q . q and q . k

Floats state(uint sequence, uint index) { return Floats(state_address(sequence, index, kKeySize)); }

void main() {
  const Run run = args.runs.at[GROUP.z];
  const uint head = GROUP.y;
  const uint slice = THREAD / kColumns;
  const uint wanted = GROUP.x * kColumns + THREAD % kColumns;
  const uint column = min(wanted, args.value_size - 1);
  const uint keys_width = args.key_heads * kKeySize;
  const uint values_width = args.value_heads * args.value_size;

  float own[kOwn];
  [[unroll]] for (uint i = 0; i < kOwn; ++i) {
    const uint k = slice * kOwn + i;
    own[i] = run.position > 0 && k < kKeySize ? state(run.sequence, 0).at[k * args.value_size + column] : 0;
  }
  const uint certain = run.count - run.drafted;
  const uint across = ceil_div(args.value_size, kColumns);
  journal(Floats(args.source), args.source_journal, 2 * keys_width + values_width, run, across, args.value_heads);
  journal(args.gates, args.gates_journal, 2 * args.value_heads, run, across, args.value_heads);
  for (uint turn = 0; turn < run.accepted + run.count; ++turn) {
    const bool replays = turn < run.accepted;
    const uint row = replays ? run.accepted_from + turn : run.first_row + turn - run.accepted;
    Floats source = Floats(args.source);
    Floats gates = args.gates;
    if (replays) {
      source = args.source_journal;
      gates = args.gates_journal;
    }
    const uint first = row * (2 * keys_width + values_width);
    const float value = source.at[first + 2 * keys_width + head * args.value_size + column];
    const float decay = exp(args.decay_rates.at[head] * softplus(gates.at[2 * row * args.value_heads + head]));
    const float strength = sigmoid(gates.at[(2 * row + 1) * args.value_heads + head]);
    float key[kOwn];
    vec2 products = vec2(0);
    vec3 squares = vec3(0);
    [[unroll]] for (uint i = 0; i < kOwn; ++i) {
      const uint k = slice * kOwn + i;
      const uint at = first + key_head() * kKeySize + k;
      vec2 pair = vec2(0);
      if (kKeySize % kSlices == 0 || k < kKeySize) pair = vec2(source.at[at + keys_width], source.at[at]);
      key[i] = pair.x;
      own[i] *= decay;
      products += pair * own[i];
      squares += pair.xyy * pair.xyx;
    }
    with_state[turn % 2][THREAD] = products;
    if (THREAD % kColumns == 0) lengths[turn % 2][slice] = vec4(squares, 0);
    barrier();
    products = vec2(0);
    squares = vec3(0);
    for (uint other = 0; other < kSlices; ++other) {
      products += with_state[turn % 2][other * kColumns + THREAD % kColumns];
      squares += lengths[turn % 2][other].xyz;
    }
    const vec2 inverse = inversesqrt(squares.xy + 1e-6);
    const float change = strength * (value - products.x * inverse.x) * inverse.x;
    [[unroll]] for (uint i = 0; i < kOwn; ++i) own[i] = fma(key[i], change, own[i]);
    if (slice == 0 && wanted == column && !replays) {
      args.target.at[row * values_width + head * args.value_size + column] =
          (products.y + squares.z * change) * inverse.y * inversesqrt(float(kKeySize));
    }
    if (wanted == column && turn + 1 == run.accepted + certain) {
      [[unroll]] for (uint i = 0; i < kOwn; ++i) {
        const uint k = slice * kOwn + i;
        if (k < kKeySize) state(run.sequence, 1).at[k * args.value_size + column] = own[i];
      }
    }
  }
}
