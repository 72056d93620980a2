// What the two shaders of the SelectBlocks op share. They take some of a step's rows, each in the workgroups of one y.

#include "cache.glsl"

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Floats4 queries;
  Rows rows;
  Address keys;
  Words scores;  // the bits of floats that are not negative, which sort as those do
  Floats target;
  uint first_row;
  uint score_pitch;
  uint heads;
  uint block;
  uint wanted;
}
args;

uint own_row() { return args.first_row + GROUP.y; }
uint complete_blocks() { return (args.rows.at[own_row()].position + 1) / args.block; }
