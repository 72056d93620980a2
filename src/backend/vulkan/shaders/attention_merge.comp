#version 460
// Merges the segments that a dispatch before it made.

#include "common.glsl"
#include "attention.glsl"
#include "attention_merge.glsl"

void main() { merge(GROUP.y * args.heads + GROUP.x, segment_count(args.rows.at[GROUP.y].position)); }
