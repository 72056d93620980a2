#version 460
// Stores one row's token, and tells the host its n-gram, as backend/common/ngram_table.h has it.

#include "common.glsl"
#include "cache.glsl"

const uint kMaxOrder = 8, kBeforeStart = ~0u;

layout(push_constant, std430) uniform Arguments {
  PageTables tables;
  Rows rows;
  Words last_drawn;
  Address history;
  Words ngrams;
  uint row_count;
  uint order;
}
args;

Words history_page(uint sequence, uint position) {
  return Words(head_address(args.history, kCacheF16, 2, 1, page_of(args.tables, sequence, position / kPageTokens), 0));
}

uint token_of(Row row) { return row.source < 0 ? args.last_drawn.at[row.sequence] : uint(row.source); }

void main() {
  const uint index = gl_GlobalInvocationID.x;
  if (index >= args.row_count) return;
  const Row row = args.rows.at[index];
  for (uint back = 0; back < args.order; ++back) {
    uint token = kBeforeStart;
    if (back <= index && args.rows.at[index - back].run == row.run) {
      token = token_of(args.rows.at[index - back]);
    } else if (back <= row.position) {
      token = history_page(row.sequence, row.position - back).at[(row.position - back) % kPageTokens];
    }
    args.ngrams.at[index * kMaxOrder + back] = token;
  }
  history_page(row.sequence, row.position).at[row.position % kPageTokens] = token_of(row);
}
