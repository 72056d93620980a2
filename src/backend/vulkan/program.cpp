#include "backend/vulkan/program.h"

#include "backend/common/step_checker.h"
#include "backend/vulkan/layout.h"
#include "base/error.h"
#include "plan/buffers.h"

namespace sluice::vulkan {
namespace {

// For each slot. Drafts make many shapes, and recording one again takes about a millisecond.
constexpr size_t kMostRecordings = 128;

class VulkanProgram final : public Program {
 public:
  VulkanProgram(Gpu& gpu, const Tuning& tuning, const Plan& plan, const Limits& limits, const Arenas& counted)
      : gpu_(gpu),
        tuning_(tuning),
        checker_(plan, limits),
        stages_that_fill_cache_(ops_that_fill_cache(plan)),
        arenas_(gpu.device, counted),
        stream_(gpu.device) {
    Uploader uploader(gpu.device, tuning.host_threads, counted.weight_bytes());
    layout_.emplace(tuning_, plan, limits, arenas_, &gpu.pipelines, &uploader);
    uploader.finish();
    gpu.pipelines.build(tuning.host_threads);
    for (int slot = 0; slot < kMaxStepsInFlight && tuning.replays; ++slot) recording({1, 1, 1}, slot);
  }

  void submit(const Step& step) override {
    require(submitted_ - collected_ < kMaxStepsInFlight, "more than {} steps are in flight", kMaxStepsInFlight);
    checker_.check(step);
    const auto slot = static_cast<int>(submitted_ % kMaxStepsInFlight);
    const StepShape shape = StepShape::of(step);
    layout_->mailbox.post(step, slot);
    if (step.role == Role::Generated && tuning_.replays) {
      for (VkCommandBuffer commands : recording(shape, slot)) stream_.submit(commands);
    } else {
      record(shape, slot, step.role, step.runs, [&](VkCommandBuffer commands) {
        stream_.submit(commands);
        stream_.retire(commands);
      });
    }
    finished_[slot] = stream_.last();
    ++submitted_;
  }

  std::span<const OutputResult> collect() override {
    require(collected_ < submitted_, "no step is in flight");
    const auto slot = static_cast<int>(collected_++ % kMaxStepsInFlight);
    stream_.wait(finished_[slot]);
    return layout_->mailbox.results(slot);
  }

  void copy_page(int pool, PageId from, PageId to) override {
    checker_.check_page(pool, from);
    checker_.check_page(pool, to);
    VkCommandBuffer commands = stream_.begin();
    layout_->cache.copy_page(commands, pool, from, to);
    stream_.run_once(commands);
  }

  int64_t page_bytes(int pool) const override { return layout_->cache.page_bytes(pool); }

  std::unique_ptr<HostPage> make_host_page(int pool) override {
    // Each is an allocation, of which some drivers allow only 4096.
    if (host_pages_ >= gpu_.device.adapter().properties.limits.maxMemoryAllocationCount / 4) return nullptr;
    try {
      return std::make_unique<SavedPage>(*this, pool);
    } catch (const Error&) {
      return nullptr;
    }
  }

 private:
  class SavedPage final : public HostPage {
   public:
    SavedPage(VulkanProgram& program, int pool)
        : program_(program), pool_(pool), memory_(program.gpu_.device, Storage::Host, program.page_bytes(pool)) {
      ++program_.host_pages_;
    }
    ~SavedPage() override {
      program_.stream_.settle(last_used_);
      --program_.host_pages_;
    }

    void save(PageId from) override {
      program_.checker_.check_page(pool_, from);
      VkCommandBuffer commands = program_.stream_.begin();
      program_.layout_->cache.save_page(commands, pool_, from, memory_.start());
      last_used_ = program_.stream_.run_once(commands);
    }
    void load(PageId to) override {
      program_.checker_.check_page(pool_, to);
      VkCommandBuffer commands = program_.stream_.begin();
      program_.layout_->cache.load_page(commands, pool_, memory_.start(), to);
      last_used_ = program_.stream_.run_once(commands);
    }

   private:
    VulkanProgram& program_;
    int pool_;
    Buffer memory_;
    Stream::Ticket last_used_ = 0;
  };

  void record(const StepShape& shape, int slot, Role role, std::span<const Run> runs,
              std::function<void(VkCommandBuffer)> deliver) {
    Recorder recorder(stream_, gpu_.pipelines.layout(), tuning_.most_work, std::move(deliver));
    const Batch batch{layout_->mailbox.begin(recorder, layout_->begin_step, shape, slot),
                      recorder,
                      layout_->scratch,
                      shape,
                      role,
                      runs};
    const size_t needed = shape.outputs == 0 ? stages_that_fill_cache_ : layout_->stages.size();
    for (const Stage& stage : std::span(layout_->stages).first(shape.tokens == 0 ? 0 : needed)) stage.record(batch);
    recorder.finish();
  }

  const std::vector<VkCommandBuffer>& recording(const StepShape& shape, int slot) {
    auto& known = recordings_[slot];
    if (const auto found = known.find(shape); found != known.end()) return found->second;
    if (known.size() == kMostRecordings) {
      for (const auto& old : std::exchange(known, {})) {
        for (VkCommandBuffer commands : old.second) stream_.retire(commands);
      }
    }
    std::vector<VkCommandBuffer> recorded;
    record(shape, slot, Role::Generated, {}, [&](VkCommandBuffer commands) { recorded.push_back(commands); });
    return known[shape] = std::move(recorded);
  }

  Gpu& gpu_;
  Tuning tuning_;
  StepChecker checker_;
  size_t stages_that_fill_cache_;
  Arenas arenas_;
  std::optional<Layout> layout_;
  Stream stream_;  // after the memory, since it ends by waiting for what still uses that
  std::array<std::map<StepShape, std::vector<VkCommandBuffer>>, kMaxStepsInFlight> recordings_;
  std::array<Stream::Ticket, kMaxStepsInFlight> finished_{};
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
  uint32_t host_pages_ = 0;
};

}  // namespace

Assessment assess_program(const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Arenas counted(tuning);
  return assess_layout(counted, tuning, plan, limits);
}

std::unique_ptr<Program> compile_program(Gpu& gpu, const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Arenas counted(tuning);
  const Assessment assessment = assess_layout(counted, tuning, plan, limits);
  if (!assessment.refusals.empty()) fail("{}", assessment.refusals.front());
  return std::make_unique<VulkanProgram>(gpu, tuning, plan, limits, counted);
}

}  // namespace sluice::vulkan
