#version 460
// The Pool op, for one column of one output.

#include "common.glsl"
#include "step.glsl"

const uint kMean = 0, kFirst = 1, kLast = 2;

layout(push_constant, std430) uniform Arguments {
  Floats source;
  Floats target;
  Rows outputs;
  Runs runs;
  uint columns;
  uint kind;
  uint generated;  // if so, each token is a run of its own
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  if (column >= args.columns) return;
  const Row row = args.outputs.at[GROUP.y];
  uint first = uint(row.source);
  uint count = 1;
  if (args.generated == 0) {
    const Run run = args.runs.at[row.run];
    first = run.first_row + (args.kind == kLast ? run.count - 1 : 0);
    if (args.kind == kMean) count = run.count;
  }
  precise float sum = 0;
  for (uint i = 0; i < count; ++i) sum += args.source.at[(first + i) * args.columns + column];
  args.target.at[GROUP.y * args.columns + column] = count == 1 ? sum : sum / float(count);
}
