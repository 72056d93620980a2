#pragma once

#include <list>
#include <string>
#include <vector>

#include "engine/options.h"
#include "engine/sequence.h"
#include "models/vision/tower.h"

namespace sluice {

// Fails if a program of this shape and these limits cannot take the request's images.
void check_pictures(const Request& request, const ImageShape& shape, const Limits& limits);

// Runs the Image pass for the tiles that prompts are about to reach. A tile that the cache serves is never encoded.
class ImageEncoder {
 public:
  // The program must outlive it.
  ImageEncoder(Program& program, const Workload& model);

  // The first tile that the sequence's next run may need, and whose rows are not at hand. Null if there is none.
  PromptImages::Tile* next_missing(Sequence& sequence);
  // No step may be in flight. It returns when the rows are there.
  void encode(const Sequence& sequence, PromptImages::Tile& tile);

 private:
  struct Kept {
    std::string owner;
    Digest digest;
    EncodedRows rows;
  };

  EncodedRows find(const Request& request, const Digest& digest);
  void keep(const Request& request, const PromptImages::Tile& tile);

  Program& program_;
  int prompt_rows_;
  int row_width_;
  std::vector<PageId> pages_;
  std::vector<std::span<const PageId>> page_tables_;
  Patches patches_;
  // A state resumes only at a page's edge, so a later turn may begin within the last image. The latest is first.
  std::list<Kept> kept_;
  size_t kept_bytes_ = 0;
};

}  // namespace sluice
