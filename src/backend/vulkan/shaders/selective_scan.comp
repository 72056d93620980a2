#version 460
// The SelectiveScan op, for some columns of one head of one run. The state stays in registers, a slice of a column to a
// thread.

#include "common.glsl"
#include "cache.glsl"
#include "journal.glsl"

layout(constant_id = 2) const uint kStateSize = 8;
layout(constant_id = 3) const uint kSlices = 8;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats source;
  Floats steps;
  Floats decay_rates;
  Floats skips;
  Floats target;
  Runs runs;
  Address states;
  Floats source_journal;
  Floats steps_journal;
  uint heads;
  uint size;
  uint groups;
}
args;

const uint kColumns = kThreads / kSlices;
const uint kOwn = (kStateSize + kSlices - 1) / kSlices;

shared float parts[2][kThreads];  // of C . S, for alternate tokens

Floats state(uint sequence, uint index) {
  const uint bytes = 4 * kStateSize * args.size;
  const Address page = page_address(args.states, page_of(args.tables, sequence, index), args.heads * bytes);
  return Floats(advanced(page, GROUP.y * bytes));
}

void main() {
  const Run run = args.runs.at[GROUP.z];
  const uint head = GROUP.y;
  const uint slice = THREAD / kColumns;
  const uint wanted = GROUP.x * kColumns + THREAD % kColumns;
  const uint column = min(wanted, args.size - 1);
  const uint inner = args.heads * args.size;
  const uint all_groups = args.groups * kStateSize;
  const uint own_group = inner + head / (args.heads / args.groups) * kStateSize;

  precise float own[kOwn];
  [[unroll]] for (uint i = 0; i < kOwn; ++i) {
    const uint k = slice * kOwn + i;
    own[i] = run.position > 0 && k < kStateSize ? state(run.sequence, 0).at[k * args.size + column] : 0;
  }
  const uint across = ceil_div(args.size, kColumns);
  journal(args.source, args.source_journal, inner + 2 * all_groups, run, across, args.heads);
  journal(args.steps, args.steps_journal, args.heads, run, across, args.heads);
  for (uint turn = 0; turn < run.accepted + run.count; ++turn) {
    const bool replays = turn < run.accepted;
    const uint row = replays ? run.accepted_from + turn : run.first_row + turn - run.accepted;
    Floats source = args.source;
    Floats steps = args.steps;
    if (replays) {
      source = args.source_journal;
      steps = args.steps_journal;
    }
    const uint first = row * (inner + 2 * all_groups);
    const float x = source.at[first + head * args.size + column];
    const float dt = softplus(steps.at[row * args.heads + head]);
    const float decay = exp(args.decay_rates.at[head] * dt);
    float sum = 0;
    [[unroll]] for (uint i = 0; i < kOwn; ++i) {
      const uint k = slice * kOwn + i;
      if (kStateSize % kSlices != 0 && k >= kStateSize) continue;
      own[i] = fma(source.at[first + own_group + k], dt * x, own[i] * decay);
      sum = fma(source.at[first + own_group + all_groups + k], own[i], sum);
    }
    parts[turn % 2][THREAD] = sum;
    barrier();
    if (slice == 0 && wanted == column && !replays) {
      for (uint other = 1; other < kSlices; ++other) sum += parts[turn % 2][other * kColumns + THREAD];
      args.target.at[row * inner + head * args.size + column] = fma(args.skips.at[head], x, sum);
    }
    if (wanted == column && turn + 1 == run.accepted + run.count - run.drafted) {
      [[unroll]] for (uint i = 0; i < kOwn; ++i) {
        const uint k = slice * kOwn + i;
        if (k < kStateSize) state(run.sequence, 1).at[k * args.size + column] = own[i];
      }
    }
  }
}
