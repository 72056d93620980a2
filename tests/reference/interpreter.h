#pragma once

// The ops of plan/ops.h in scalar F64, for one sequence and with no pages, batches or rounding. Beside each number it
// carries how far a device's stated rounding may move it, so tests need no tolerances of their own. An op that
// looks at a whole run takes all of the sequence as that run.

#include <map>
#include <span>
#include <vector>

#include "backend/step.h"
#include "base/token.h"
#include "plan/plan.h"
#include "reference/estimate.h"

namespace sluice::reference {

// Where a device rounds to less than F32. Caches round as their formats say.
struct Rounding {
  bool int8_activations = false;  // before a quantized weight, with a scale for every 32
  bool half_products = false;     // both factors of every product are 16-bit floats
  bool int8_experts = false;      // the same rounding, in experts alone
  bool float_angles = false;      // RoPE's angles are F32
  bool narrow_prompts = false;    // prompts alone have int8_activations and half_sums, which a caller must then set
  bool half_sums = false;         // with an unquantized weight, each 64 columns are summed in F16
  bool byte_prompts = false;      // as narrow_prompts, without half_sums
};

class Interpreter {
 public:
  Interpreter(const Plan& plan, Rounding rounding, std::vector<std::vector<Token>> sequences);

  // These two come before any result is asked for.
  void set_second_segment(int sequence, int position) { second_segments_[sequence] = position; }
  // Whole tiles, in order. The sequence of an Image pass is one span of patches.
  void set_spans(int sequence, std::span<const Span> spans) { spans_[sequence] = spans; }

  // What the text pass ends in. Computes only what this needs, and remembers it.
  const Row& logits(int sequence, int position);
  // One of the rows that the Image pass delivers.
  Row image_row(int sequence, int row);

 private:
  struct Place {
    int sequence;
    int position;
    auto operator<=>(const Place&) const = default;
  };
  struct Stored {
    Row keys;
    Row values;
  };

  const Row& value(Value value, Place place);
  Row evaluate(const Embed& op, Place place);
  Row evaluate(const Linear& op, Place place);
  Row evaluate(const GatedLinear& op, Place place);
  Row evaluate(const Route& op, Place place);
  Row evaluate(const Experts& op, Place place);
  Row evaluate(const RopeAndStore& op, Place place);
  Row evaluate(const Attention& op, Place place);
  Row evaluate(const HeadLinear& op, Place place);
  Row evaluate(const Combine& op, Place place);
  Row evaluate(const RopeAndStoreLatent& op, Place place);
  Row evaluate(const ShortConvolution& op, Place place);
  Row evaluate(const GatedDelta& op, Place place);
  Row evaluate(const SelectiveScan& op, Place place);
  Row evaluate(const NgramEmbed& op, Place place);
  Row evaluate(const MixStreams& op, Place place);
  Row evaluate(const SpreadStreams& op, Place place);
  Row evaluate(const MatchStreams& op, Place place);
  Row evaluate(const StoreBlockKeys& op, Place place);
  Row evaluate(const SelectBlocks& op, Place place);
  Row evaluate(const Hadamard& op, Place place);
  Row evaluate(const BlockConvolution& op, Place place);
  Row evaluate(const Candidates& op, Place place);
  Row evaluate(const Pool& op, Place place);
  Row evaluate(const SelectRows& op, Place place) { return value(op.in, place); }
  Row evaluate(const Feed& op, Place place);
  Row evaluate(const Emit& op, Place place) { return value(op.in, place); }
  Row evaluate(const Splice& op, Place place);
  Row evaluate(const Copy& op, Place place);
  Row evaluate(const Deliver& op, Place place) { return value(op.in, place); }
  Row evaluate(const Sample& op, Place place) { return value(op.logits, place); }

  int length(int sequence) const { return static_cast<int>(sequences_.at(sequence).size()); }
  const Span* span_at(Place place) const;
  Cell cell_at(Place place) const;
  int rope_position(Place place, Rope::Axis axis) const;
  int last_seen(Visibility visibility, Place place) const;
  int index_of(Embed::Index index, Place place) const;
  Row plus(Row row, std::optional<Value> residual, Place place);
  Row finished_queries(Row queries, const Rope& rope, const CacheView& keys, int position) const;
  double attention_precision(const CacheView& view) const;
  Row product(const Weight& weight, Row in);
  Row input(const Input& input, Place place);
  Row rotated_heads(const RopeAndStore& op, const std::optional<Norm>& norm, int first, int count, Place place);
  void rotate(const Rope& rope, Place place, std::span<Estimate> head) const;
  const Stored& stored(int key_slot, Place place);
  const Row& block_key(const Indexer& indexer, int sequence, int block);

  const Plan& plan_;
  Rounding rounding_;
  std::vector<std::vector<Token>> sequences_;
  std::map<int, int> second_segments_;          // by sequence
  std::map<int, std::span<const Span>> spans_;  // by sequence
  std::map<int, const Op*> writers_;            // by value
  std::map<int, const Op*> storers_;            // by the slot of the keys
  std::map<std::pair<int, Place>, Row> values_;
  std::map<std::pair<int, Place>, Stored> stored_;
  std::map<std::pair<int, int>, Row> states_;  // by slot and sequence, as of the last position evaluated
  std::map<const Weight*, std::vector<float>> decoded_;
};

}  // namespace sluice::reference
