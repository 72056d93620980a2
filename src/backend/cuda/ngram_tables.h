#pragma once

#include <memory>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/batch.h"
#include "backend/cuda/paged_cache.h"

namespace sluice::cuda {

// Runs a plan's NgramEmbed ops, whose tables stay in their files. A step may be launched before the host knows its
// tokens, so the device asks for their rows as the step begins, and a thread reads them during the layers before the
// op.
class NgramTables {
 public:
  NgramTables(const Plan& plan, const Limits& limits, const PagedCache& cache, const Arena& workspace);
  ~NgramTables();

  // The thread listens from each call of the first until the matching one of the second.
  void expect_step();
  void finish_step();

  // For the tables among the ops, before the first of those.
  void ask(const Batch& batch, OpRange ops) const;
  void take(const Batch& batch, int op, float* out) const;

 private:
  struct Table;
  class Reader;

  std::vector<Table> tables_;
  std::unique_ptr<Reader> reader_;
};

}  // namespace sluice::cuda
