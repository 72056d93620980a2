#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "base/mapped_file.h"
#include "plan/drafting.h"
#include "plan/ops.h"
#include "plan/retention.h"

namespace sluice {

struct ValueInfo {
  enum class Rows { Tokens, Outputs };
  int width = 0;
  Rows rows = Rows::Tokens;
  int buffer = 0;   // its own, unless it takes over that of a residual
  int patches = 0;  // in the Image pass, how many a row stands for; 0 in any other
};

// For each position, or in a state for all of them, `heads` rows of `width` elements. How they lie within a page is the
// back end's choice.
struct CacheSlot {
  int heads = 0;
  int width = 0;
  Format format = Format::F16;
  int pool = 0;  // indexes Plan::pools
};

// Rows of floats that outlast a step: one pass emits them, and another pass or the host takes them.
struct Port {
  int width = 0;
  bool to_host = false;
  bool relays = false;  // it joins two parts of a cut plan: it lies in the host's memory, and has a row for each token
};

// Indices into Plan::ops.
struct OpRange {
  int begin = 0;
  int end = 0;

  bool contains(int op) const { return begin <= op && op < end; }
  bool operator==(const OpRange&) const = default;
};

// The ops that one step runs, in order. Passes share weights, the cache and ports, but no value.
struct Pass {
  enum class Kind {
    Text,   // the model itself
    Draft,  // a head that guesses the token after next, one row for each sequence, or else Plan::blocks
    Image,  // the encoder of an image, whose tokens are patches; it is the last
  };
  Kind kind = Kind::Text;
  OpRange ops;
};

// What the Image pass takes, and what it makes for the text pass.
struct ImageShape {
  int patch_width = 0;
  int group = 1;  // the patches that make one row
  int row_width = 0;
  int most_rows = 0;           // of one tile; 0: the plan has no Image pass
  bool bidirectional = false;  // the text pass must take a tile's rows as a run of their own
};

// All that a model computes. It points into the checkpoint, which must outlive it.
struct Plan {
  std::vector<Op> ops;
  std::vector<Pass> passes;     // the text pass is first
  std::vector<OpRange> layers;  // of the text pass
  std::vector<ValueInfo> values;
  int buffers = 0;
  std::vector<Port> ports;
  std::vector<CacheSlot> slots;
  // Slots with the same retention share page ids, and so one page table a sequence.
  std::vector<Retention> pools;
  Shortlists shortlists;
  std::optional<BlockDrafting> blocks;
  ImageShape image;
  // Where the weights lie. A back end that has copied some may release their pages.
  std::vector<const MappedFile*> files;
  // The bytes of weights that the checkpoint has in another arrangement.
  std::vector<std::shared_ptr<const std::vector<std::byte>>> rearranged;

  const ValueInfo& operator[](Value value) const { return values.at(value.id); }
  std::span<const Op> operator[](OpRange range) const {
    return std::span(ops).subspan(range.begin, range.end - range.begin);
  }

  // Null if the plan has no such pass.
  const Pass* find(Pass::Kind kind) const;
  const Pass& text() const { return passes.front(); }
  // -1 outside the layers.
  int layer_of(int op) const;
  // ValueInfo::patches of the rows that the op makes or delivers.
  int patches_of(int op) const;
  // The first pools, which are all but that of the Image pass.
  std::vector<Retention> kept_pools() const;
  bool has_state() const;
  // Whether a text must be one run, because a row depends on those after it.
  bool needs_whole_runs() const;

  // Whether the text pass ends in logits. If not, it gives the host a vector for each output.
  bool generates() const { return std::holds_alternative<Sample>(ops[text().ops.end - 1]); }
  // Whether it is a part of a cut plan other than the last, and so ends by relaying its rows.
  bool relays() const;
  // Of those logits, or of that vector.
  int output_width() const;
  int vocabulary() const;
  // Of the vectors that the pass gives the host; 0 if it ends in logits.
  int vector_width(const Pass& pass) const;
};

}  // namespace sluice
