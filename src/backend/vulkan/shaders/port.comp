#version 460
// The Feed and Emit ops, for one column of one row.

#include "common.glsl"
#include "step.glsl"

layout(push_constant, std430) uniform Arguments {
  Words port;
  Words value;
  Rows rows;
  uint columns;
  uint emits;
  uint relays;
}
args;

void main() {
  const uint column = gl_GlobalInvocationID.x;
  const int port_row = args.relays != 0 ? int(GROUP.y) : args.rows.at[GROUP.y].port_row;
  if (column >= args.columns || port_row < 0) return;
  const uint in_port = port_row * args.columns + column;
  const uint in_value = GROUP.y * args.columns + column;
  if (args.emits != 0) {
    args.port.at[in_port] = args.value.at[in_value];
  } else {
    args.value.at[in_value] = args.port.at[in_port];
  }
}
