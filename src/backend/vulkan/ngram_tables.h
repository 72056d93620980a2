#pragma once

#include <memory>
#include <vector>

#include "backend/common/ngram_table.h"
#include "backend/vulkan/lowering.h"
#include "base/thread_pool.h"

namespace sluice::vulkan {

// Runs a plan's NgramEmbed ops, whose tables stay in their files. Only the device may know a step's tokens, and a
// shader cannot wait for the host. So a short submission before the step reports its n-grams, and the host then reads
// the rows.
class NgramTables {
 public:
  explicit NgramTables(Arena& host) : host_(host) {}

  // The stage that takes the op's rows.
  Stage add(Lowering& lowering, const NgramEmbed& op);

  bool has_any(OpRange ops) const;
  void ask(Recorder& recorder, const StepAddresses& step, OpRange ops, int rows) const;
  // Once that has run.
  void answer(OpRange ops, int rows) const;

 private:
  struct Arguments {
    PageTables tables;
    Address rows, last_drawn, history, ngrams;
    int row_count, order;
  };
  struct Table {
    int op;
    NgramTable table;
    const Pipeline* pipeline;
    Arguments arguments;
    Place ngrams;
    Place rows;
  };

  Arena& host_;
  std::vector<Table> tables_;
  std::unique_ptr<ThreadPool> pool_;
};

}  // namespace sluice::vulkan
