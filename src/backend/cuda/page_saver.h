#pragma once

#include <map>
#include <span>
#include <utility>

#include "backend/common/flat_step.h"
#include "backend/cuda/device/runtime.h"
#include "backend/cuda/paged_cache.h"

namespace sluice::cuda {

// Copies cache pages to the host on a stream of its own, while steps run. To the program's caller all still takes
// effect in order: a save waits for what was queued before it, and later work waits for the saves of the pages that it
// writes.
class PageSaver {
 public:
  // The cache, the pools and the steps' stream must outlive it.
  PageSaver(const PagedCache& cache, std::span<const Retention> pools, cudaStream_t steps);

  void save(PageId page, const PagePart& part, std::byte* host);

  // One of these is called before anything is queued on the steps' stream.
  void before_step(const FlatStep& step);
  void before_copy_to(int pool, PageId page);
  void before_load();  // which may also read what a save is still writing

  // A stream on which all that has been queued so far, here or among the steps, comes before what is queued next.
  cudaStream_t after_everything();
  // Reports no failure, so that a destructor may call it.
  void finish() const;

 private:
  const PagedCache& cache_;
  std::span<const Retention> pools_;
  cudaStream_t steps_;
  Stream saves_ = make_stream();
  Event meeting_ = make_event();
  bool steps_went_on_ = true;                          // since the saves last waited for them
  std::map<std::pair<int, PageId>, Event> unawaited_;  // by pool and page: the end of its last save
};

}  // namespace sluice::cuda
