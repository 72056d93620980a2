#include "engine/prompt_images.h"

#include <algorithm>

#include "engine/images.h"
#include "models/vision/tower.h"

namespace sluice {

// With axes, all of a tile has one position, and the text goes on after its longer side.
PromptImages::PromptImages(std::span<const Media> media) {
  int shift = 0;
  for (const Media& each : media) {
    if (!each.picture) continue;
    Tile& tile = tiles_.emplace_back(Tile{.media = each, .rope_position = each.first + shift});
    if (const Tower::Traits& traits = each.picture->tower->traits(); traits.has_axes) {
      const int columns = each.picture->pixels.width / traits.token_size();
      for (int index = 0; index < each.count; ++index) tile.cells.push_back({index / columns, index % columns});
      shift += std::max(columns, each.count / columns) - each.count;
    }
    tile.rope_shift = shift;
  }
}

size_t PromptImages::first_ending_after(int position) const {
  return std::ranges::upper_bound(tiles_, position, {}, &Tile::end) - tiles_.begin();
}

std::span<PromptImages::Tile> PromptImages::within(int begin, int end) {
  const size_t first = first_ending_after(begin);
  size_t last = first;
  while (last < tiles_.size() && tiles_[last].media.first < end) ++last;
  return std::span(tiles_).subspan(first, last - first);
}

void PromptImages::drop_rows_before(int position) {
  for (Tile& tile : std::span(tiles_).first(first_ending_after(position))) tile.rows.reset();
}

int PromptImages::rope_shift(int position) const {
  const size_t next = first_ending_after(position);
  return next == 0 ? 0 : tiles_[next - 1].rope_shift;
}

int PromptImages::rest_of_tile(int position) const {
  const size_t next = first_ending_after(position);
  return next < tiles_.size() && tiles_[next].media.first <= position ? tiles_[next].end() - position : 0;
}

int PromptImages::end_of_lone_run(int begin, int furthest) const {
  const size_t next = first_ending_after(begin);
  if (next == tiles_.size()) return furthest;
  const Tile& tile = tiles_[next];
  if (begin < tile.media.first) return std::min(furthest, tile.media.first);
  return tile.end() <= furthest ? tile.end() : begin;
}

void PromptImages::describe(Run& run) {
  const int end = run.position + static_cast<int>(run.tokens.size());
  spans_.clear();
  for (const Tile& tile : within(run.position, end)) {
    const int first = std::max(run.position, tile.media.first);
    const int count = std::min(end, tile.end()) - first;
    const int skipped = first - tile.media.first;
    const size_t width = tile.rows->size() / tile.media.count;
    Span& span = spans_.emplace_back(Span{first, count, std::span(*tile.rows).subspan(skipped * width, count * width)});
    if (!tile.cells.empty()) span.cells = std::span(tile.cells).subspan(skipped, count);
    span.rope_position = tile.rope_position;
    span.rope_shift = tile.rope_shift;
    run.bidirectional = tile.media.picture->tower->traits().bidirectional;
  }
  run.spans = spans_;
  run.rope_shift = rope_shift(run.position);
}

}  // namespace sluice
