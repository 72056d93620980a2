// What the prompt's products share. A workgroup multiplies kBlockLines lines of an operand by kBlockRows rows, going
// through the columns in order, so the block's size changes no bits.
//
// A round stages kDepth units in shared memory and multiplies them. Registers are the second buffer: the next round's
// loads arrive during this one's products. Weights come from far, and take few registers, so those of several rounds
// are asked for at once.

#include "product.glsl"

layout(constant_id = 13) const uint kBlockRows = 64;
layout(constant_id = 14) const uint kBlockLines = 16;
layout(constant_id = 15) const uint kDepth = 1;  // 1 or 2
// The rounds whose weights are loaded together, and likewise for the operand.
layout(constant_id = 22) const uint kUnitsAhead = 1;
layout(constant_id = 23) const uint kPiecesAhead = 1;
layout(constant_id = 24) const bool kLinesFirst = false;  // in the grid

// Of 16 bytes, in a unit of a line.
#ifdef BYTE_OPERAND
const uint kUnitPieces = 3;
#else
const uint kUnitPieces = kHalfInput ? 4 : 8;
#endif
const uint kLinePieces = kDepth * kUnitPieces;
const uint kPieces = kBlockLines * kLinePieces;
const uint kOwnPieces = (kPieces + kThreads - 1) / kThreads;
const uint kUnits = kBlockRows * kDepth;  // of a round, row by row and then unit by unit
const uint kOwnUnits = (kUnits + kThreads - 1) / kThreads;

shared uint block_lines[kBlockLines];
shared float block_scales[kBlockLines];
uint matrix;
uint line_count;
Address own_tiles[kOwnUnits];
uint piece_starts[kOwnPieces];

// The next round's come first.
Unit loaded_units[kUnitsAhead * kOwnUnits];
uvec4 loaded_pieces[kPiecesAhead * kOwnPieces];

uint row_block() { return kLinesFirst ? GROUP.y : GROUP.x; }
uint line_block() { return kLinesFirst ? GROUP.x : GROUP.y; }
uint input_line(uint line) { return args.shares_input != 0 ? line / args.fan : line; }
uint rounds() { return ceil_div(units(), kDepth); }
bool decodes() { return kThreads <= kUnits || THREAD < kUnits; }

// Whether the block has any lines. Beyond them, the last stands in. It ends with a barrier.
bool begin_block() {
  uint first = line_block() * kBlockLines;
  matrix = GROUP.z;
  line_count = min(kBlockLines, args.tokens - first);
  if (present(args.routes)) {
    const uvec4 block = Words4(args.routes).at[line_block()];
    matrix = block.x;
    first = block.y;
    line_count = block.z;
  }
  if (line_count == 0) return false;
  find_matrix(matrix);
  for (uint i = THREAD; i < kBlockLines; i += kThreads) {
    const uint index = first + min(i, line_count - 1);
    const uint line = present(args.routes) ? Words(args.routes).at[index] : index * args.fan + GROUP.z;
    block_lines[i] = line;
    block_scales[i] = Floats(args.factors).at[input_line(line)];
  }
  barrier();
  [[unroll]] for (uint i = 0; i < kOwnUnits; ++i)
    own_tiles[i] = tile_address((row_block() * kBlockRows + (i * kThreads + THREAD) % kBlockRows) / kTileRows);
  [[unroll]] for (uint i = 0; i < kOwnPieces; ++i) {
    const uint piece = min(i * kThreads + THREAD, kPieces - 1);
    const uint pitch = args.source_pitch / kUnitColumns * kUnitPieces;
    piece_starts[i] = input_line(block_lines[piece / kLinePieces]) * pitch + piece % kLinePieces;
  }
  return true;
}

// Brings that round's units and pieces to the front. An operand is padded with zeros, so the last unit can stand in
// for one beyond it.
void load_round(uint round) {
  if (round % kPiecesAhead == 0) {
    [[unroll]] for (uint i = 0; i < kPiecesAhead * kOwnPieces; ++i) {
      const uint own_round = min(round + i / kOwnPieces, rounds() - 1);
      loaded_pieces[i] = Words4(args.source).at[piece_starts[i % kOwnPieces] + own_round * kLinePieces];
    }
  } else {
    [[unroll]] for (uint i = kOwnPieces; i < kPiecesAhead * kOwnPieces; ++i)
      loaded_pieces[i - kOwnPieces] = loaded_pieces[i];
  }
  if (round % kUnitsAhead == 0) {
    [[unroll]] for (uint i = 0; i < kUnitsAhead * kOwnUnits; ++i) {
      const uint unit = (round + i / kOwnUnits) * kDepth + (i % kOwnUnits * kThreads + THREAD) / kBlockRows;
      if (decodes())
        load_unit(loaded_units[i], own_tiles[i % kOwnUnits], units(), THREAD % kTileRows, min(unit, units() - 1));
    }
  } else {
    [[unroll]] for (uint i = kOwnUnits; i < kUnitsAhead * kOwnUnits; ++i) loaded_units[i - kOwnUnits] = loaded_units[i];
  }
}

void emit_in_block(uint line, uint row, vec4 sums) {
  if (line < line_count) emit(matrix, block_lines[line], row_block() * kBlockRows + row, sums, block_scales[line]);
}
