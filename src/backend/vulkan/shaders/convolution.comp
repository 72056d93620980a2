#version 460
// The ShortConvolution op, for one column of one row. A state has the latest rows of the input, oldest first.

#include "common.glsl"
#include "cache.glsl"

layout(constant_id = 2) const uint kTaps = 2;
layout(constant_id = 3) const uint kActivation = kSilu;
layout(constant_id = 4) const bool kHasBias = false;  // which then follows the taps

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats source;
  Floats taps;
  Floats target;
  Rows rows;
  Runs runs;
  Address states;
  Floats journal;
  uint columns;
}
args;

Floats state(uint sequence, uint index) {
  return Floats(page_address(args.states, page_of(args.tables, sequence, index), 4 * (kTaps - 1) * args.columns));
}

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.columns) return;
  const Run run = args.runs.at[args.rows.at[GROUP.y].run];
  const uint within = GROUP.y - run.first_row;
  const uint certain = run.count - run.drafted;
  if (within >= certain)
    args.journal.at[(run.drafted_to + within - certain) * args.columns + column] = args.source.at[GROUP.y * args.columns + column];
  float sum = kHasBias ? args.taps.at[kTaps * args.columns + column] : 0;
  for (uint tap = 0; tap < kTaps; ++tap) {
    const uint back = kTaps - 1 - tap;
    float x = 0;
    if (back <= within) {
      x = args.source.at[(GROUP.y - back) * args.columns + column];
    } else if (back <= within + run.accepted) {
      x = args.journal.at[(run.accepted_from + run.accepted + within - back) * args.columns + column];
    } else if (run.position > 0) {
      x = state(run.sequence, 0).at[(run.accepted + within + tap) * args.columns + column];
    }
    sum = fma(args.taps.at[tap * args.columns + column], x, sum);
    if (tap > 0 && within == certain - 1) state(run.sequence, 1).at[(tap - 1) * args.columns + column] = x;
  }
  args.target.at[GROUP.y * args.columns + column] = activated(kActivation, sum);
}
