#version 460
// A ShortConvolution, a GatedDelta and a gated norm, for one head of one generated run. A thread has a few columns of
// the convolution, a slice of four columns of the state, and perhaps a column of the result. The journal has the
// convolution's inputs.

#include "common.glsl"
#define WHOLE_LAYER
#include "delta.glsl"
#include "journal.glsl"

layout(constant_id = 2) const uint kKeySize = 16;
layout(constant_id = 3) const uint kValueSize = 64;
layout(constant_id = 4) const uint kTaps = 4;
layout(constant_id = 5) const uint kGate = kSilu;
layout(constant_id = 6) const float kEpsilon = 0;

const uint kLanes = kValueSize / 4;
const uint kSlices = kThreads / kLanes;
const uint kOwnRows = kKeySize / kSlices;
const uint kInputs = 2 * kKeySize + kValueSize;
const uint kOwnInputs = (kInputs + kThreads - 1) / kThreads;

shared float inputs[kInputs];  // the query, the key and the value
shared float with_key[4 * kThreads];
shared float with_query[4 * kThreads];
shared vec4 lengths[kSlices];  // k . k, q . q and q . k
shared float changes[kValueSize];
shared float output_squares[kValueSize];

uint input_column(uint i) {
  const uint index = min(i * kThreads + THREAD, kInputs - 1);
  if (index < 2 * kKeySize) return (index / kKeySize * args.key_heads + key_head()) * kKeySize + index % kKeySize;
  return 2 * args.key_heads * kKeySize + GROUP.y * kValueSize + index - 2 * kKeySize;
}

// Several value heads convolve each query and key, and the first of them keeps their state.
bool keeps_input(uint i) {
  const uint index = i * kThreads + THREAD;
  const bool is_first = args.tiled != 0 ? GROUP.y < args.key_heads : GROUP.y % (args.value_heads / args.key_heads) == 0;
  return index < kInputs && (index >= 2 * kKeySize || is_first);
}

Floats convolution_state(uint sequence, uint index) {
  const uint bytes = 4 * (kTaps - 1) * source_width(kKeySize);
  const uint page = page_of(PageTables(args.convolution_pages, args.tables.size), sequence, index);
  return Floats(page_address(args.convolution_states, page, bytes));
}

// Adds up the slices of the thread's column, and returns its result before the norm.
float settle_column(float strength) {
  vec2 products = vec2(0);
  vec3 squares = vec3(0);
  for (uint slice = 0; slice < kSlices; ++slice) {
    products += vec2(with_key[slice * kValueSize + THREAD], with_query[slice * kValueSize + THREAD]);
    squares += lengths[slice].xyz;
  }
  const vec2 inverse = inversesqrt(squares.xy + 1e-6);
  const float change = strength * inverse.x * (inputs[2 * kKeySize + THREAD] - products.x * inverse.x);
  const float result = (products.y + squares.z * change) * inverse.y * inversesqrt(float(kKeySize));
  changes[THREAD] = change;
  output_squares[THREAD] = result * result;
  return result;
}

void main() {
  const Run run = args.runs.at[GROUP.z];
  const uint width = source_width(kKeySize);
  const uint lane = THREAD % kLanes;
  const uint slice = THREAD / kLanes;
  const float rate = args.decay_rates.at[GROUP.y];
  const uint column = min(THREAD, kValueSize - 1);
  const float norm = args.weights.at[kTaps * width + column];
  float taps[kOwnInputs * kTaps];
  float window[kOwnInputs * kTaps];  // the latest inputs, oldest first, from each column's second place on
  vec4 own[kOwnRows];
  [[unroll]] for (uint i = 0; i < kOwnInputs * kTaps; ++i) {
    taps[i] = args.weights.at[i % kTaps * width + input_column(i / kTaps)];
    window[i] = 0;
  }
  [[unroll]] for (uint i = 0; i < kOwnRows; ++i) own[i] = vec4(0);
  Floats window_after = convolution_state(run.sequence, 1);
  Floats4 after = Floats4(state_address(run.sequence, 1, kKeySize));
  if (run.position > 0) {
    Floats window_before = convolution_state(run.sequence, 0);
    Floats4 before = Floats4(state_address(run.sequence, 0, kKeySize));
    [[unroll]] for (uint i = 0; i < kOwnInputs * kTaps; ++i) {
      if (i % kTaps != 0) window[i] = window_before.at[(i % kTaps - 1) * width + input_column(i / kTaps)];
    }
    [[unroll]] for (uint i = 0; i < kOwnRows; ++i) own[i] = before.at[(slice * kOwnRows + i) * kLanes + lane];
  }

  [[dont_unroll]] for (uint turn = 0; turn < run.accepted + run.count; ++turn) {
    const bool replays = turn < run.accepted;
    const bool saves = turn + 1 == run.accepted + run.count - run.drafted;
    const uint row = replays ? run.accepted_from + turn : run.first_row + turn - run.accepted;
    const uint place = (row * args.value_heads + GROUP.y) * kValueSize + column;
    Floats source = Floats(args.source);
    Floats gates = args.gates;
    if (replays) {
      source = args.source_journal;
      gates = args.gates_journal;
    }
    float fresh[kOwnInputs];
    [[unroll]] for (uint i = 0; i < kOwnInputs; ++i) fresh[i] = source.at[row * width + input_column(i)];
    const vec2 own_gates = load_gates(gates, row);
    float output_gate = 0;
    if (THREAD < kValueSize && !replays) output_gate = args.output_gates.at[place];
    [[unroll]] for (uint i = 0; i < kOwnInputs; ++i) {
      float sum = 0;
      [[unroll]] for (uint tap = 0; tap < kTaps; ++tap) {
        const float x = tap + 1 < kTaps ? window[i * kTaps + min(tap + 1, kTaps - 1)] : fresh[i];
        window[i * kTaps + tap] = x;
        sum = fma(taps[i * kTaps + tap], x, sum);
      }
      if (i * kThreads + THREAD < kInputs) inputs[i * kThreads + THREAD] = sum * sigmoid(sum);
    }
    barrier();

    // Since q . (S + k d) = q . S + (q . k) d, the slices need only one exchange.
    const float decay = exp(rate * softplus(own_gates.x));
    float key[kOwnRows];
    vec4 recalled = vec4(0);
    vec4 answer = vec4(0);
    vec3 squares = vec3(0);
    [[unroll]] for (uint i = 0; i < kOwnRows; ++i) {
      const vec2 pair = vec2(inputs[kKeySize + slice * kOwnRows + i], inputs[slice * kOwnRows + i]);
      key[i] = pair.x;
      own[i] *= decay;
      recalled += pair.x * own[i];
      answer += pair.y * own[i];
      squares += pair.xyy * pair.xyx;
    }
    [[unroll]] for (uint i = 0; i < 4; ++i) {
      with_key[4 * THREAD + i] = recalled[i];
      with_query[4 * THREAD + i] = answer[i];
    }
    if (lane == 0) lengths[slice] = vec4(squares, 0);
    barrier();

    float result = 0;
    if (THREAD < kValueSize) result = settle_column(sigmoid(own_gates.y));
    barrier();

    vec4 change;
    [[unroll]] for (uint i = 0; i < 4; ++i) change[i] = changes[4 * lane + i];
    [[unroll]] for (uint i = 0; i < kOwnRows; ++i) own[i] = fma(vec4(key[i]), change, own[i]);
    if (saves) {
      [[unroll]] for (uint i = 0; i < kOwnRows; ++i) after.at[(slice * kOwnRows + i) * kLanes + lane] = own[i];
      [[unroll]] for (uint i = 0; i < kOwnInputs * kTaps; ++i) {
        if (i % kTaps != 0 && keeps_input(i / kTaps))
          window_after.at[(i % kTaps - 1) * width + input_column(i / kTaps)] = window[i];
      }
    }
    if (THREAD < kValueSize && !replays) {
      vec4 totals = vec4(0);
      for (uint i = 0; i < kValueSize; i += 4)
        totals += vec4(output_squares[i], output_squares[i + 1], output_squares[i + 2], output_squares[i + 3]);
      const float factor = inversesqrt((totals.x + totals.y + totals.z + totals.w) / float(kValueSize) + kEpsilon);
      args.target.at[place] = gated(Gating(kGate, 1, 0), output_gate, result * factor * norm);
    }
  }
  if (run.drafted == 0) return;
  journal(Floats(args.source), args.source_journal, width, run, 1, args.value_heads);
  journal(args.gates, args.gates_journal, 2 * args.value_heads, run, 1, args.value_heads);
}
