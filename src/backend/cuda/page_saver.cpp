#include "backend/cuda/page_saver.h"

#include <algorithm>

namespace sluice::cuda {
namespace {

constexpr std::string_view kDoing = "copying a cache page";

}  // namespace

PageSaver::PageSaver(const PagedCache& cache, std::span<const Retention> pools, cudaStream_t steps)
    : cache_(cache), pools_(pools), steps_(steps) {}

void PageSaver::save(PageId page, const PagePart& part, std::byte* host) {
  cache_.transfer(after_everything(), page, part, host, cudaMemcpyDeviceToHost);
  Event& saved = unawaited_[{part.pool, page}];
  if (!saved) saved = make_event();
  check(cudaEventRecord(saved.get(), saves_.get()), kDoing);
}

void PageSaver::before_step(const FlatStep& step) {
  steps_went_on_ = true;
  if (unawaited_.empty()) return;
  for (const Run& run : step.step->runs) {
    for (int pool = 0; pool < std::ssize(run.page_tables); ++pool) {
      const std::span<const PageId> table = run.page_tables[pool];
      const size_t first = pools_[pool].rule == Retention::Rule::State ? 0 : run.position / kPageTokens;
      for (const PageId page : table.subspan(std::min(first, table.size()))) before_copy_to(pool, page);
    }
  }
}

void PageSaver::before_copy_to(int pool, PageId page) {
  steps_went_on_ = true;
  if (const auto saved = unawaited_.extract({pool, page})) {
    check(cudaStreamWaitEvent(steps_, saved.mapped().get()), kDoing);
  }
}

void PageSaver::before_load() {
  steps_went_on_ = true;
  if (unawaited_.empty()) return;
  check(cudaEventRecord(meeting_.get(), saves_.get()), kDoing);
  check(cudaStreamWaitEvent(steps_, meeting_.get()), kDoing);
  unawaited_.clear();
}

cudaStream_t PageSaver::after_everything() {
  if (std::exchange(steps_went_on_, false)) {
    check(cudaEventRecord(meeting_.get(), steps_), kDoing);
    check(cudaStreamWaitEvent(saves_.get(), meeting_.get()), kDoing);
  }
  return saves_.get();
}

void PageSaver::finish() const {
  cudaStreamSynchronize(steps_);
  cudaStreamSynchronize(saves_.get());
}

}  // namespace sluice::cuda
