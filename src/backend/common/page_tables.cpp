#include "backend/common/page_tables.h"

#include <algorithm>
#include <utility>

#include "backend/common/media_port.h"
#include "base/arithmetic.h"

namespace sluice {

PageTableMirror::PageTableMirror(const Plan& plan, const Limits& limits)
    : pools_(static_cast<int>(plan.pools.size())),
      sequences_(limits.sequences),
      table_size_(std::max(ceil_div(most_positions(plan, limits), kPageTokens), 2)) {}  // a state's table has two pages

int PageTableMirror::update(const Step& step, PageEdit* edits) {
  pages_.resize(entries(), kNoPage);
  int count = 0;
  for (const Run& run : step.runs) {
    for (int pool = 0; pool < std::min<int64_t>(pools_, std::ssize(run.page_tables)); ++pool) {
      const int first = (pool * sequences_ + run.sequence) * table_size_;
      const std::span<const PageId> table = run.page_tables[pool];
      for (int index = 0; index < std::min<int64_t>(std::ssize(table), table_size_); ++index) {
        const PageId page = table[index];
        if (std::exchange(pages_[first + index], page) != page) edits[count++] = {first + index, page};
      }
    }
  }
  return count;
}

}  // namespace sluice
