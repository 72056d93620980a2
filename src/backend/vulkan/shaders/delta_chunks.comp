#version 460
// The GatedDelta op for a prompt, for 32 columns of one head of one run. The state stays in registers, a slice of a
// column to a thread, and meets a chunk of tokens at once. Chunks lie at absolute positions.
//
// With S the state before the chunk, d(s, t) the decay from token s to token t, and n and m the inverse lengths of the
// keys and queries as they come, token t adds k_t w_t to the state, where
//   w_t = n_t b_t (v_t - n_t (d(-1, t) k_t . S + the sum over s < t of d(s, t) (k_t . k_s) w_s))
//   out_t = m_t (d(-1, t) q_t . S + the sum over s <= t of d(s, t) (q_t . k_s) w_s) / sqrt(key_size)

#include "common.glsl"
#include "delta.glsl"

layout(constant_id = 2) const uint kKeySize = 16;  // a multiple of 16

const uint kChunk = 8, kColumns = 32, kSlices = 4;
const uint kFours = kKeySize / 4;
const uint kOwnFours = kFours / kSlices;
const uint kPitch = kFours + 1;  // odd, to spread the vectors over the banks
const uint kOwnLoads = (2 * kChunk * kFours + kThreads - 1) / kThreads;

// Among the factors, [t * kChunk + s] is for k_t . k_s if s < t, and for q_s . k_t if s > t. The diagonal has n.
const uint kOwnKey = kChunk * kChunk;      // q_t . k_t
const uint kQueryLength = kOwnKey + kChunk;  // m
const uint kSinceStart = kQueryLength + kChunk;
const uint kUntilEnd = kSinceStart + kChunk;

shared vec4 vectors[2 * kChunk * kPitch];  // the keys, and then the queries
shared vec2 token_gates[kChunk];           // the decay's logarithm, and b
shared float factors[kUntilEnd + kChunk];
shared float with_state[2 * kChunk][kThreads];

Run run;
vec4 loaded_vectors[kOwnLoads];
vec2 loaded_gates;

bool in_run(uint position) { return position - run.position < run.count; }
// Beyond the run its nearest token stands in, and is given no effect.
uint row_at(uint position) {
  return run.first_row + clamp(position, run.position, run.position + run.count - 1) - run.position;
}

void load_chunk(uint start) {
  [[unroll]] for (uint i = 0; i < kOwnLoads; ++i) {
    const uint index = min(i * kThreads + THREAD, 2 * kChunk * kFours - 1);
    const uint head = key_head() + (index < kChunk * kFours ? args.key_heads : 0);
    const uint first = row_at(start + index / kFours % kChunk) * source_width(kKeySize) + head * kKeySize;
    loaded_vectors[i] = Floats4(args.source).at[first / 4 + index % kFours];
  }
  if (THREAD < kChunk) loaded_gates = load_gates(args.gates, row_at(start + THREAD));
}

void stage_chunk(uint start, float rate) {
  [[unroll]] for (uint i = 0; i < kOwnLoads; ++i) {
    const uint index = i * kThreads + THREAD;
    if (index < 2 * kChunk * kFours) vectors[index / kFours * kPitch + index % kFours] = loaded_vectors[i];
  }
  if (THREAD < kChunk)
    token_gates[THREAD] =
        in_run(start + THREAD) ? vec2(rate * softplus(loaded_gates.x), sigmoid(loaded_gates.y)) : vec2(0);
}

// Over the tokens [first, end).
float decay_over(uint first, uint end) {
  float logarithm = 0;
  [[unroll]] for (uint t = 0; t < kChunk; ++t) logarithm += first <= t && t < end ? token_gates[t].x : 0;
  return exp(logarithm);
}

float factor_at(uint index) {
  const uint s = index % kChunk;
  if (index >= kSinceStart) return index < kUntilEnd ? decay_over(0, s + 1) : decay_over(s + 1, kChunk);
  const uint t = index < kOwnKey ? index / kChunk : s;
  const uint one = s > t || index >= kOwnKey ? kChunk + s : s;
  const uint other = index >= kQueryLength ? one : t;
  vec4 products = vec4(0);
  [[unroll]] for (uint i = 0; i < kFours; ++i)
    products = fma(vectors[one * kPitch + i], vectors[other * kPitch + i], products);
  const float product = products.x + products.y + products.z + products.w;
  return one == other ? inversesqrt(product + 1e-6) : product * decay_over(min(s, t) + 1, max(s, t) + 1);
}

float whole_product(uint vector) {
  float sum = 0;
  [[unroll]] for (uint slice = 0; slice < kSlices; ++slice)
    sum += with_state[vector][slice * kColumns + THREAD % kColumns];
  return sum;
}

void main() {
  run = args.runs.at[GROUP.z];
  const uint slice = THREAD / kColumns;
  const uint wanted = GROUP.x * kColumns + THREAD % kColumns;
  const uint column = min(wanted, args.value_size - 1);
  const uint own_value = GROUP.y * args.value_size + column;
  const uint first_element = 4 * slice * kOwnFours * args.value_size + column;
  const float rate = args.decay_rates.at[GROUP.y];
  const uint first_start = run.position / kChunk * kChunk;
  load_chunk(first_start);
  vec4 own[kOwnFours];
  [[unroll]] for (uint i = 0; i < kOwnFours; ++i) own[i] = vec4(0);
  if (run.position > 0) {
    Floats before = Floats(state_address(run.sequence, 0, kKeySize));
    [[unroll]] for (uint i = 0; i < 4 * kOwnFours; ++i)
      own[i / 4][i % 4] = before.at[first_element + i * args.value_size];
  }

  [[dont_unroll]] for (uint start = first_start; start < run.position + run.count; start += kChunk) {
    barrier();
    stage_chunk(start, rate);
    barrier();
    load_chunk(start + kChunk);
    float w[kChunk];
    [[unroll]] for (uint t = 0; t < kChunk; ++t)
      w[t] =
          Floats(args.source).at[row_at(start + t) * source_width(kKeySize) + 2 * args.key_heads * kKeySize + own_value];
    if (THREAD < kUntilEnd + kChunk) factors[THREAD] = factor_at(THREAD);
    [[dont_unroll]] for (uint first = 0; first < 2 * kChunk; first += 4) {
      vec4 products = vec4(0);
      [[unroll]] for (uint i = 0; i < 4 * kOwnFours; ++i)
        products[i % 4] =
            add_products(vectors[(first + i % 4) * kPitch + slice * kOwnFours + i / 4], own[i / 4], products[i % 4]);
      [[unroll]] for (uint i = 0; i < 4; ++i) with_state[first + i][THREAD] = products[i];
    }
    barrier();

    [[unroll]] for (uint t = 0; t < kChunk; ++t) {
      float recalled = factors[kSinceStart + t] * whole_product(t);
      [[unroll]] for (uint s = 0; s < t; ++s) recalled = fma(factors[t * kChunk + s], w[s], recalled);
      const float n = factors[t * kChunk + t];
      w[t] = n * token_gates[t].y * (w[t] - n * recalled);
    }
    [[unroll]] for (uint t = 0; t < kChunk; ++t) {
      if (t % kSlices != slice || wanted != column || !in_run(start + t)) continue;
      float sum = fma(factors[kSinceStart + t], whole_product(kChunk + t), factors[kOwnKey + t] * w[t]);
      [[unroll]] for (uint s = 0; s < t; ++s) sum = fma(factors[s * kChunk + t], w[s], sum);
      args.target.at[row_at(start + t) * args.value_heads * args.value_size + own_value] =
          sum * factors[kQueryLength + t] * inversesqrt(float(kKeySize));
    }
    [[unroll]] for (uint i = 0; i < kOwnFours; ++i) own[i] *= factors[kSinceStart + kChunk - 1];
    [[unroll]] for (uint t = 0; t < kChunk; ++t) {
      const vec4 change = vec4(w[t] * factors[kUntilEnd + t]);
      [[unroll]] for (uint i = 0; i < kOwnFours; ++i)
        own[i] = fma(vectors[t * kPitch + slice * kOwnFours + i], change, own[i]);
    }
  }

  if (wanted != column) return;
  Floats after = Floats(state_address(run.sequence, 1, kKeySize));
  [[unroll]] for (uint i = 0; i < 4 * kOwnFours; ++i) after.at[first_element + i * args.value_size] = own[i / 4][i % 4];
}
