#include "backend/cuda/program.h"

#include <algorithm>
#include <map>
#include <optional>
#include <tuple>

#include "backend/common/assessing.h"
#include "backend/common/host_half.h"
#include "backend/cuda/layout.h"
#include "backend/cuda/page_saver.h"
#include "backend/cuda/stopwatch.h"
#include "base/error.h"
#include "base/log.h"

namespace sluice::cuda {
namespace {

class CudaProgram final : public HostHalf {
 public:
  CudaProgram(const Card& card, const BackendOptions& options, const Plan& plan, const Limits& limits,
              const MemoryUse& use, Hosting hosting)
      : HostHalf(plan, limits),
        card_(card),
        stream_(make_stream()),
        memory_(allocate_device(use.total())),
        layout_(
            card.gpu, options, plan, this->limits(),
            {Arena(memory_.get()), Arena(memory_.get() + use.weights), Arena(memory_.get() + use.weights + use.cache)},
            hosting),
        saver_(layout_.cache, plan.pools, stream_.get()) {
    check(cudaMemsetAsync(memory_.get() + use.weights, 0, use.cache + use.workspace, stream_.get()), "clearing memory");
    // A thread that spins would take a core from the CPU's products.
    const unsigned sleeps = layout_.sharing.worker() != nullptr ? cudaEventBlockingSync : 0;
    for (Event& event : finished_) event = make_event(cudaEventDisableTiming | sleeps);
    if (limits.on_timeline) stopwatch_.emplace(plan, limits.on_timeline);
    if (options.enabled(Feature::Graphs) && (plan.generates() || plan.relays())) record_graphs();
    check(cudaStreamSynchronize(stream_.get()), "loading the model");
  }

  // Kernels in flight still write to the mailbox.
  ~CudaProgram() override {
    try {
      card_.select();
      check(cudaStreamSynchronize(stream_.get()), "finishing the last step");
      layout_.traffic.finish(stream_.get());
    } catch (const std::exception& failure) {
      log::warn("{}", failure.what());
    }
  }
  CudaProgram(const CudaProgram&) = delete;
  CudaProgram& operator=(const CudaProgram&) = delete;

  float* relayed_rows(int port) override { return layout_.mailbox.port(port); }
  int64_t page_bytes(int pool) const override { return layout_.cache.page_bytes(pool); }

  std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override {
    try {
      card_.select();
      return std::make_unique<PinnedBlock>(*this, bytes);
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  Fence fence() override {
    card_.select();
    const std::shared_ptr<CUevent_st> event = make_event(cudaEventDisableTiming | cudaEventBlockingSync);
    check(cudaEventRecord(event.get(), saver_.after_everything()), "copying a cache page");
    return [this, event] {
      card_.select();
      check(cudaEventSynchronize(event.get()), "copying a cache page");
    };
  }

 private:
  class PinnedBlock final : public HostBlock {
   public:
    PinnedBlock(CudaProgram& program, int64_t bytes) : program_(program), memory_(bytes) {}
    // A queued copy still uses the memory.
    ~PinnedBlock() override { program_.saver_.finish(); }

    std::span<std::byte> bytes() const override { return memory_.bytes(); }
    void save(PageId from, const PagePart& part) override { program_.saver_.save(from, part, place_of(from, part)); }
    void load(PageId to, const PagePart& part) override {
      std::byte* const host = place_of(to, part);
      program_.saver_.before_load();
      program_.layout_.cache.transfer(program_.stream_.get(), to, part, host, cudaMemcpyHostToDevice);
    }

   private:
    std::byte* place_of(PageId page, const PagePart& part) const {
      program_.check_part(page, part, *this);
      program_.card_.select();
      return bytes().data() + part.offset;
    }

    CudaProgram& program_;
    RegisteredMemory memory_;
  };

  void launch(const FlatStep& step) override {
    card_.select();
    saver_.before_step(step);
    const BatchShape shape = layout_.mailbox.post(step);
    layout_.media.post(step, stream_.get());
    layout_.ngrams.expect_step();
    if (shape.role == Role::Generated && step.step->pass == Pass::Kind::Text)
      layout_.traffic.before_step(stream_.get());
    if (HostWorker* worker = layout_.sharing.worker()) worker->begin_step();
    const OpRange ops = shape.role == Role::Prompt ? step.ops : plan().find(step.step->pass)->ops;
    if (shape.role == Role::Prompt) {
      launch_ops(ops, shape);
    } else if (const auto graph = graphs_.find({step.step->pass, shape.rows, shape.gap}); graph != graphs_.end()) {
      check(cudaGraphLaunch(graph->second.get(), stream_.get()), "launching a step");
    } else {
      launch_ops(ops, shape);
    }
    if (stopwatch_) stopwatch_->fetch(stream_.get(), step.place, shape.role, ops);
    check(cudaEventRecord(finished_[step.place].get(), stream_.get()), "launching a step");
  }

  Delivery wait(int place) override {
    card_.select();  // so that a failure names it
    check(cudaEventSynchronize(finished_[place].get()), "running a step");
    layout_.ngrams.finish_step();
    if (HostWorker* worker = layout_.sharing.worker()) worker->end_step();
    if (stopwatch_) stopwatch_->report(place);
    return layout_.mailbox.delivery(place);
  }

  void copy_checked_page(int pool, PageId from, PageId to) override {
    card_.select();
    saver_.before_copy_to(pool, to);
    layout_.cache.copy_page(stream_.get(), pool, from, to);
  }

  float* media_port() override { return layout_.media.floats(); }

  void launch_ops(OpRange ops, const BatchShape& shape) {
    const Queue queue{stream_.get(), card_.gpu};
    Batch batch = layout_.mailbox.begin(queue, shape);
    if (shape.rows == 0) return;
    layout_.ngrams.ask(batch, ops);
    const bool encodes =
        shape.role == Role::Prompt && ops.begin >= plan().text().ops.end && plan().patches_of(ops.begin) > 0;
    if (shape.role == Role::Prompt) {
      batch.streamer = &layout_.streamer;
      batch.streamer->begin_step(stream_.get(), ops, shape.rows);
    }
    if (stopwatch_) stopwatch_->start(queue, ops);
    for (int op = ops.begin; op < ops.end; ++op) {
      // The first stage is fenced, so that every later kernel may read the step's description before it waits.
      batch.queue = op == ops.begin ? queue.fenced() : queue;
      if (encodes) batch.shape.rows = shape.rows / plan().patches_of(op);
      layout_.stages[op].launch(batch);
      if (stopwatch_) stopwatch_->lap(queue, op);
    }
  }

  void record_graphs() {
    for (const Pass& pass : plan().passes) {
      if (pass.kind == Pass::Kind::Image) continue;
      const bool drafts = pass.kind == Pass::Kind::Draft;
      const int most = drafts && !plan().blocks ? limits().sequences : limits().generated_rows;
      std::vector<VocabularyGap> gaps = drafts ? plan().shortlists.gaps : std::vector<VocabularyGap>();
      gaps.emplace_back();
      for (int rows = 1; rows <= most; rows = bucket_for(rows) + 1) {
        for (const VocabularyGap gap : gaps)
          graphs_[{pass.kind, bucket_for(rows), gap}] = record(pass.ops, BatchShape::generated(bucket_for(rows), gap));
      }
    }
  }

  Graph record(OpRange ops, const BatchShape& shape) {
    check(cudaStreamBeginCapture(stream_.get(), cudaStreamCaptureModeThreadLocal), "recording a step");
    launch_ops(ops, shape);
    cudaGraph_t recorded = nullptr;
    check(cudaStreamEndCapture(stream_.get(), &recorded), "recording a step");
    const std::unique_ptr<CUgraph_st, Release<cudaGraphDestroy>> recording(recorded);
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, recorded, 0), "recording a step");
    Graph graph(executable);
    check(cudaGraphUpload(executable, stream_.get()), "recording a step");
    return graph;
  }

  Card card_;
  Stream stream_;
  DeviceMemory memory_;
  Layout layout_;
  PageSaver saver_;
  std::optional<Stopwatch> stopwatch_;
  std::map<std::tuple<Pass::Kind, int, VocabularyGap>, Graph> graphs_;  // by bucket
  std::array<Event, kMaxStepsInFlight> finished_;
};

}  // namespace

Assessment assess_program(const Card& card, const BackendOptions& options, const Plan& plan, const Limits& limits) {
  return Layout(card.gpu, options, plan, limits, {}).assessment;
}

std::unique_ptr<Program> compile_program(const Card& card, const BackendOptions& options, const Plan& plan,
                                         const Limits& limits, const HostProductsMaker& make_products) {
  const Assessment assessment = assess_program(card, options, plan, limits);
  require_no_refusal(assessment);
  card.select();
  const int64_t offloaded = assessment.memory.offloaded;
  const bool pins = offloaded > 0 && options.enabled(Feature::Pinning) && has_room_for_copy(offloaded);
  return std::make_unique<CudaProgram>(card, options, plan, limits, assessment.memory, Hosting{pins, &make_products});
}

}  // namespace sluice::cuda
