#pragma once

#include <memory>
#include <span>
#include <vector>

#include "backend/step.h"
#include "cache/prefix.h"

namespace sluice {

// A tile as the text pass takes it: [tokens, ImageShape::row_width].
using EncodedRows = std::shared_ptr<const std::vector<float>>;

// The images of one prompt, and what they mean for its runs. A tile has its rows only while the prompt is near it.
class PromptImages {
 public:
  struct Tile {
    Media media;
    std::vector<Cell> cells;  // empty if RoPE takes its tokens as text
    int rope_position = 0;
    int rope_shift = 0;  // of the tokens after it
    EncodedRows rows;

    int end() const { return media.first + media.count; }
  };

  explicit PromptImages(std::span<const Media> media);

  // The tiles that have any of the positions from `begin` up to `end`.
  std::span<Tile> within(int begin, int end);
  void drop_rows_before(int position);

  // For a token outside the tiles, after all that end by `position`.
  int rope_shift(int position) const;
  // Where a run from `begin` must end, up to `furthest`, if each tile is a run of its own. Not past `begin` if its tile
  // does not fit.
  int end_of_lone_run(int begin, int furthest) const;
  // What is left of the tile that has this position; 0 if none does.
  int rest_of_tile(int position) const;

  // Gives the run its spans, which last until the next call. Their tiles must have rows.
  void describe(Run& run);

 private:
  size_t first_ending_after(int position) const;

  std::vector<Tile> tiles_;
  std::vector<Span> spans_;
};

}  // namespace sluice
