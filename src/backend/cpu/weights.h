#pragma once

#include <map>
#include <tuple>

#include "backend/cpu/memory.h"
#include "base/thread_pool.h"
#include "plan/plan.h"

namespace sluice::cpu {

// A matrix in the panels of layout.h. The last one is padded with rows of zeros.
struct Panels {
  const std::byte* data = nullptr;
  int64_t panel_bytes = 0;

  const std::byte* operator[](int64_t panel) const { return data + panel * panel_bytes; }
};

// Every matrix that a plan multiplies by, repacked once. The file's own copy leaves resident memory as it goes.
class Weights {
 public:
  Weights(const Plan& plan, ThreadPool& pool);

  // Counts embedding tables too, which are read where they lie unless a product shares them.
  static int64_t bytes(const Plan& plan);

  // Null data if no product uses the weight.
  Panels operator[](const Weight& weight) const;

  // The matrices of the dense product that follows the one which makes `out`. None where experts come between.
  const Upcoming& after(Value out) const { return after_[out.id]; }

 private:
  using Key = std::tuple<const std::byte*, Format, int64_t, int64_t>;
  struct Placement {
    std::map<Key, int64_t> offsets;
    std::vector<const Weight*> weights;
    int64_t bytes = 0;
  };

  static Key key(const Weight& weight) { return {weight.data, weight.format, weight.rows, weight.columns}; }
  static Placement place(const Plan& plan);
  void find_successors(const Plan& plan);

  Placement placement_;
  Region region_;
  std::vector<Upcoming> after_;  // by value
};

}  // namespace sluice::cpu
