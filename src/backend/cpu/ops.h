#pragma once

// What the ops share. An op that needs memory of its own is a class that takes it from a Carver when it is made.

#include <map>
#include <span>
#include <vector>

#include "backend/common/host_half.h"
#include "backend/common/ngram_table.h"
#include "backend/cpu/cache.h"
#include "backend/cpu/kernels.h"
#include "backend/cpu/product.h"
#include "backend/cpu/weights.h"
#include "base/thread_pool.h"

namespace sluice::cpu {

// What a program is being sized for.
struct Capacity {
  const Plan& plan;
  const Limits& limits;
  int threads;

  int64_t token_rows() const { return std::max(most_prompt_rows(plan, limits), limits.generated_rows); }
  int64_t rows(const ValueInfo& value) const {
    if (value.rows == ValueInfo::Rows::Outputs) return limits.outputs;
    return std::max(most_prompt_rows(plan, limits, value.patches), limits.generated_rows);
  }
};

// The step that is running, and all that it runs on.
struct Context {
  const Plan& plan;
  const Kernels& kernels;
  ThreadPool& pool;
  const Weights& weights;
  const Cache& cache;
  std::span<float* const> buffers;
  const Step& step;
  std::span<const FlatRow> tokens;  // none is kLastDrawn
  std::span<const FlatRun> runs;
  std::span<const FlatOutput> outputs;
  std::span<const FlatSpan> spans;

  Rows operator[](Value value) const { return {buffers[plan[value].buffer], plan[value].width}; }
  int rows(Value value) const {
    if (plan[value].rows == ValueInfo::Rows::Outputs) return static_cast<int>(step.outputs.size());
    return static_cast<int>(tokens.size()) / std::max(plan[value].patches, 1);
  }
  // The token that a value's row belongs to, as an index of `tokens`.
  int64_t token_index(Value value, int64_t row) const {
    return plan[value].rows == ValueInfo::Rows::Tokens ? row : step.outputs[row].row;
  }
  const FlatRow& token(Value value, int64_t row) const { return tokens[token_index(value, row)]; }
  // How many tokens of its run come before a token, and after it. The text pass generates each in a run of its own.
  struct Neighbours {
    int before = 0;
    int after = 0;
  };
  Neighbours run_around(const FlatRow& token) const {
    if (step.role == Role::Generated && step.pass == Pass::Kind::Text) return {};
    const int before = token.position - token.run->position;
    return {before, static_cast<int>(token.run->tokens.size()) - before - 1};
  }
  HeadPage page(const CacheView& view, const Run& run, int position, int head) const {
    return cache.at(view.slot, run.page_tables[plan.slots[view.slot].pool][position / kPageTokens], head);
  }
};

void run(const Context& context, const SelectRows& select);
void run(const Context& context, const Pool& op);
void run(const Context& context, const Combine& op);
void run(const Context& context, const Hadamard& op);
void run(const Context& context, const MixStreams& op);
void run(const Context& context, const SpreadStreams& op);
void run(const Context& context, const MatchStreams& op);
void run(const Context& context, const BlockConvolution& op);
void run(const Context& context, const Candidates& op);
void run(const Context& context, const Copy& op);

// The Hadamard op on one row, in place. Order 0 does nothing.
void transform_hadamard(std::span<float> row, int order);

class Lookups {
 public:
  Lookups(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Embed& embed) const;

 private:
  Rows scratch_;  // a row a thread, for what is added to a residual
};

class Ngrams {
 public:
  Ngrams(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const NgramEmbed& op) const;

 private:
  std::map<int, NgramTable> tables_;  // by slot
  Ngram* ngrams_;
};

class Ports {
 public:
  Ports(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Feed& feed) const;
  void run(const Context& context, const Emit& emit) const;
  const float* to_host() const { return to_host_; }
  float* rows(int port) const { return ports_.at(port).data; }

 private:
  std::vector<Rows> ports_;
  const float* to_host_ = nullptr;
};

class MediaPort {
 public:
  MediaPort(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Splice& op) const;
  void run(const Context& context, const Deliver& op) const;
  float* floats() const { return floats_; }

 private:
  MediaLayout layout_;
  float* floats_;
};

class Recurrences {
 public:
  Recurrences(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const ShortConvolution& op) const;
  void run(const Context& context, const GatedDelta& op) const;
  void run(const Context& context, const SelectiveScan& op) const;

 private:
  class Inputs;
  void follow_head(const Context& context, const FlatRun& run, int slot, int head, int thread, const auto& step) const;

  std::vector<Rows> journals_;  // by value; only the inputs of these ops have one
  Rows scratch_;                // one head's state for each thread
};

class Products {
 public:
  Products(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Linear& linear) const;
  void run(const Context& context, const GatedLinear& gated) const;
  void run(const Context& context, const HeadLinear& linear) const;

 private:
  struct Reads;  // the forms of the input that an op's weights multiply
  // Normalises the input, and rounds it to 8 bits if that is read.
  Operand prepare(const Context& context, const Input& input, Reads reads) const;

  float* normalized_;
  QuantizedSpan* quantized_;
};

class Router {
 public:
  Router(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Route& route) const;

 private:
  Rows scratch_;  // a row a thread
};

class Mixture {
 public:
  Mixture(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Experts& op) const;

 private:
  // A token's visit to one of its experts takes a line, and an expert's lines are consecutive.
  struct Group {
    int expert;
    int first_line;
    int lines;
  };
  struct Visit {
    int line;
    int group;
  };
  std::span<const Group> group_by_expert(const Context& context, const Experts& op) const;
  void fill_lines(const Context& context, const Experts& op, const Operand& inputs) const;

  int* group_of_;  // by expert
  Group* groups_;
  Visit* visits_;  // by token, then by rank
  float* outer_;   // each line's input, and later its result
  float* hidden_;
  QuantizedSpan* quantized_inputs_;
  QuantizedSpan* quantized_hidden_;
};

class Rotations {
 public:
  Rotations(const Capacity& capacity, Carver& carver);
  // Works out the step's angles, once for all the layers that share them.
  void prepare(const Context& context) const;
  void run(const Context& context, const RopeAndStore& op) const;
  void run(const Context& context, const RopeAndStoreLatent& op) const;

 private:
  struct Table {
    const Rope* rope;
    bool is_for_patches;
    Rows turns;  // for each token, the cosines and then the sines
  };
  const Table* find(const Rope& rope, bool is_for_patches = false) const;

  std::vector<Table> tables_;
};

class BlockIndex {
 public:
  BlockIndex(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const StoreBlockKeys& op) const;
  void run(const Context& context, const SelectBlocks& op) const;

 private:
  Rows scores_;  // of every block, for as many tokens as there are threads
  Rows ranked_;  // a row a thread
};

class FlashAttention {
 public:
  FlashAttention(const Capacity& capacity, Carver& carver);
  void run(const Context& context, const Attention& op) const;

 private:
  struct Block;
  class Worker;

  Block* blocks_;
  Rows scratch_;  // a row a thread
  float* partials_;
  int64_t partial_floats_;
};

class Sampler {
 public:
  Sampler(const Capacity& capacity, Carver& carver);
  // `last_drawn` has a token for each sequence.
  void run(const Context& context, const Sample& sample, std::span<Token> last_drawn, DrawResult* results) const;

 private:
  Rows scratch_;             // a row a thread
  float* maxima_ = nullptr;  // of each block of each output's logits
};

}  // namespace sluice::cpu
