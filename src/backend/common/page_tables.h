#pragma once

#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "backend/common/records.h"

namespace sluice {

// The host's copy of a GPU's page tables, [pool][sequence][page], so that a step brings only what has changed.
class PageTableMirror {
 public:
  PageTableMirror(const Plan& plan, const Limits& limits);

  int table_size() const { return table_size_; }
  int64_t pool_entries() const { return int64_t{sequences_} * table_size_; }
  int64_t entries() const { return pools_ * pool_entries(); }

  // Writes the edits that the step needs, at most entries() of them, and returns their number.
  int update(const Step& step, PageEdit* edits);

 private:
  int pools_;
  int sequences_;
  int table_size_;
  std::vector<PageId> pages_;  // empty until the first step, since most layouts only count
};

}  // namespace sluice
