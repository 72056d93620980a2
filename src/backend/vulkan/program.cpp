#include "backend/vulkan/program.h"

#include <atomic>

#include "backend/common/assessing.h"
#include "backend/common/host_half.h"
#include "backend/vulkan/layout.h"
#include "backend/vulkan/stopwatch.h"
#include "base/error.h"
#include "base/log.h"

namespace sluice::vulkan {
namespace {

// For each step in flight. Drafts make many shapes, and recording one again takes about a millisecond.
constexpr size_t kMostRecordings = 128;

class VulkanProgram final : public HostHalf {
 public:
  VulkanProgram(Gpu& gpu, const Tuning& tuning, const Plan& plan, const Limits& limits, const Arenas& counted)
      : HostHalf(plan, limits), gpu_(gpu), tuning_(tuning), arenas_(gpu.device, counted), stream_(gpu.device) {
    Uploader uploader(gpu.device, tuning.host_threads, counted.weight_bytes() + counted.offloaded.used());
    layout_.emplace(tuning_, plan, limits, arenas_, &gpu.pipelines, &uploader);
    uploader.finish();
    if (limits.on_timeline) stopwatch_.emplace(gpu.device, plan, limits.on_timeline);
    gpu.pipelines.build(tuning.host_threads);
    if (layout_->cpu_experts) layout_->cpu_experts->compute_with(gpu.make_host_products());
    if (!limits.offload.experts.empty()) {
      log::info("experts in RAM: {}", layout_->cpu_experts ? "the CPU computes them, and they stay there"
                                                           : "the GPU reads them over the bus");
    }
    if (!tuning.replays || !plan.generates()) return;
    for (int place = 0; place < kMaxStepsInFlight; ++place) {
      for (const bool is_shallow : {true, false})
        recording(plan.text().ops, {.tokens = 1, .runs = 1, .outputs = 1, .is_shallow = is_shallow}, place);
    }
  }

  ~VulkanProgram() override {
    stream_.settle(stream_.last());
    layout_->traffic.finish();
  }

  float* relayed_rows(int port) override { return layout_->mailbox.relayed_rows(port); }
  int64_t page_bytes(int pool) const override { return layout_->cache.page_bytes(pool); }

  std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override {
    // Each is an allocation, of which some drivers allow only 4096.
    if (host_blocks_ >= gpu_.device.adapter().properties.limits.maxMemoryAllocationCount / 4) return nullptr;
    try {
      return std::make_unique<Block>(*this, bytes);
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  Fence fence() override {
    return [this, ticket = stream_.last()] { stream_.wait(ticket); };
  }

 private:
  class Block final : public HostBlock {
   public:
    Block(VulkanProgram& program, int64_t bytes)
        : program_(program), memory_(program.gpu_.device, Storage::Host, bytes), size_(bytes) {
      ++program_.host_blocks_;
    }
    ~Block() override {
      program_.stream_.settle(last_used_);
      --program_.host_blocks_;
    }

    std::span<std::byte> bytes() const override { return {memory_.start().host(), size_}; }
    void save(PageId from, const PagePart& part) override { transfer(from, part, PagedCache::Direction::ToHost); }
    void load(PageId to, const PagePart& part) override { transfer(to, part, PagedCache::Direction::ToDevice); }

   private:
    void transfer(PageId page, const PagePart& part, PagedCache::Direction direction) {
      program_.check_part(page, part, *this);
      VkCommandBuffer commands = program_.stream_.begin();
      program_.layout_->cache.transfer(commands, page, part, memory_.start() + part.offset, direction);
      last_used_ = program_.stream_.run_once(commands);
    }

    VulkanProgram& program_;
    Buffer memory_;
    size_t size_;
    Stream::Ticket last_used_ = 0;
  };

  void launch(const FlatStep& step) override {
    const StepShape shape = StepShape::of(step);
    layout_->mailbox.post(step);
    if (layout_->ngrams.has_any(step.ops)) read_ngram_rows(step, shape);
    const bool is_block = shape.pass == Pass::Kind::Draft && plan().blocks;
    if (step.step->role == Role::Generated && tuning_.replays && !is_block) {
      for (const Piece& piece : recording(step.ops, shape, step.place)) run(piece);
    } else {
      record(step.ops, shape, step.place, step.step->role, step.step->runs, step.spans, [&](const Piece& piece) {
        run(piece);
        stream_.retire(piece.commands);
      });
    }
    finished_[step.place] = stream_.last();
    if (stopwatch_)
      stopwatch_->expect(step.place, step.step->role,
                         step.rows.empty() ? OpRange{step.ops.begin, step.ops.begin} : step.ops);
    if (step.step->role == Role::Generated && step.step->pass == Pass::Kind::Text)
      layout_->traffic.after_generated_step(stream_);
  }

  // The host works between two submissions, so the device never waits for it within one, where a watchdog would.
  void run(const Piece& piece) {
    stream_.submit(piece.commands);
    if (piece.feeds_host) fed_host_ = stream_.last();
    if (!piece.host_work) return;
    stream_.wait_briefly(fed_host_);
    piece.host_work();
  }

  // Fetching the step's description twice changes nothing.
  void read_ngram_rows(const FlatStep& step, const StepShape& shape) {
    Recorder recorder(stream_, gpu_.pipelines.layout(), tuning_.most_work, [&](const Piece& piece) {
      run(piece);
      stream_.retire(piece.commands);
    });
    layout_->ngrams.ask(recorder, layout_->mailbox.begin(recorder, layout_->begin_step, shape, step.place), step.ops,
                        shape.tokens);
    recorder.finish();
    stream_.wait(stream_.last());
    layout_->ngrams.answer(step.ops, shape.tokens);
  }

  Delivery wait(int place) override {
    stream_.wait(finished_[place]);
    if (stopwatch_) stopwatch_->report(place);
    return layout_->mailbox.delivery(place);
  }

  void copy_checked_page(int pool, PageId from, PageId to) override {
    VkCommandBuffer commands = stream_.begin();
    layout_->cache.copy_page(commands, pool, from, to);
    stream_.run_once(commands);
  }

  float* media_port() override { return layout_->mailbox.media_port().host<float>(); }

  void record(OpRange ops, const StepShape& shape, int place, Role role, std::span<const Run> runs,
              std::span<const FlatSpan> spans, std::function<void(Piece)> deliver) {
    Recorder recorder(stream_, gpu_.pipelines.layout(), tuning_.most_work, std::move(deliver));
    Batch batch{layout_->mailbox.begin(recorder, layout_->begin_step, shape, place),
                recorder,
                layout_->scratch,
                shape,
                role,
                runs,
                spans};
    if (stopwatch_) stopwatch_->start(recorder.commands(), place, ops);
    for (int op = ops.begin; op < ops.end && shape.tokens > 0; ++op) {
      if (shape.pass == Pass::Kind::Image) batch.shape.tokens = shape.tokens / plan().patches_of(op);
      recorder.use_buffers(layout_->buffer_sizes[op]);
      layout_->stages[op].record(batch);
      if (stopwatch_) stopwatch_->lap(recorder.commands(), place, op);
    }
    recorder.finish();
  }

  // The shape settles the ops.
  const std::vector<Piece>& recording(OpRange ops, const StepShape& shape, int place) {
    auto& known = recordings_[place];
    if (const auto found = known.find(shape); found != known.end()) return found->second;
    if (known.size() == kMostRecordings) {
      for (const auto& old : std::exchange(known, {})) {
        for (const Piece& piece : old.second) stream_.retire(piece.commands);
      }
    }
    std::vector<Piece> recorded;
    record(ops, shape, place, Role::Generated, {}, {}, [&](Piece piece) { recorded.push_back(std::move(piece)); });
    return known[shape] = std::move(recorded);
  }

  Gpu& gpu_;
  Tuning tuning_;
  Arenas arenas_;
  std::optional<Layout> layout_;
  std::optional<Stopwatch> stopwatch_;
  Stream stream_;  // after the memory, since it ends by waiting for what still uses that
  std::array<std::map<StepShape, std::vector<Piece>>, kMaxStepsInFlight> recordings_;
  std::array<Stream::Ticket, kMaxStepsInFlight> finished_{};
  Stream::Ticket fed_host_ = 0;
  std::atomic<uint32_t> host_blocks_ = 0;
};

}  // namespace

Assessment assess_program(const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Arenas counted(tuning);
  return assess_layout(counted, tuning, plan, limits);
}

std::unique_ptr<Program> compile_program(Gpu& gpu, const Tuning& tuning, const Plan& plan, const Limits& limits) {
  Arenas counted(tuning);
  require_no_refusal(assess_layout(counted, tuning, plan, limits));
  return std::make_unique<VulkanProgram>(gpu, tuning, plan, limits, counted);
}

}  // namespace sluice::vulkan
