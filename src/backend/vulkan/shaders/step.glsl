// A step as the device sees it. mailbox.cpp writes these.

const uint kPageTokens = 64;

struct Row {
  int source;  // a token's id, or negative for the one drawn last; for an output, its row among the tokens
  uint position;
  uint sequence;
  uint run;
  uint rope_position;
  uint segment;
  int port_row;  // for an output, negative if it goes to no port
  uint cell;     // in an image: its row in the high half, and its column in the low one
};
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Rows { Row at[]; };

struct Run {
  uint first_row;
  uint count;
  uint position;
  uint sequence;
  // As Journal in backend/common/records.h.
  uint accepted;
  uint accepted_from;
  uint drafted;
  uint drafted_to;
};
layout(buffer_reference, std430, buffer_reference_align = 16) readonly buffer Runs { Run at[]; };
