#include "backend/cpu/program.h"

#include <algorithm>
#include <cstring>

#include "backend/common/step_checker.h"
#include "backend/cpu/overlap.h"
#include "base/error.h"
#include "base/overloaded.h"
#include "plan/buffers.h"

namespace sluice::cpu {
namespace {

constexpr int kLineFloats = 64 / sizeof(float);

// What a step leaves for collect.
struct Delivery {
  float* logits = nullptr;
  OutputResult* results = nullptr;
  size_t count = 0;
};

// All the memory that steps write to, but for the cache.
struct Workspace {
  Workspace(const Capacity& capacity, Carver&& carver)
      : products(capacity, carver),
        router(capacity, carver),
        mixture(capacity, carver),
        rotations(capacity, carver),
        attention(capacity, carver),
        sampler(capacity, carver),
        tokens(carver.take<TokenRow>(capacity.token_rows())),
        buffers(capacity.plan.buffers),
        logits_buffer(capacity.plan[std::get<Sample>(capacity.plan.ops.back()).logits].buffer) {
    std::vector<int64_t> floats(buffers.size());
    for (const ValueInfo& value : capacity.plan.values) {
      floats[value.buffer] = round_up(capacity.rows(value) * value.width, kLineFloats);
    }
    for (Delivery& delivery : deliveries) {
      delivery = {carver.take<float>(floats[logits_buffer]), carver.take<OutputResult>(capacity.limits.outputs)};
    }
    floats[logits_buffer] = 0;
    const Overlap overlap = overlap_buffers(capacity.plan, floats);
    if (float* const start = carver.take<float>(overlap.size)) {
      std::ranges::transform(overlap.offsets, buffers.begin(), [&](int64_t offset) { return start + offset; });
    }
    bytes = carver.used();
  }

  Products products;
  Router router;
  Mixture mixture;
  Rotations rotations;
  FlashAttention attention;
  Sampler sampler;
  TokenRow* tokens;
  std::vector<float*> buffers;
  int logits_buffer;  // each step computes its logits straight into its delivery
  std::array<Delivery, Program::kMaxStepsInFlight> deliveries;
  int64_t bytes = 0;
};

// A step runs within submit, on the caller's thread and the pool's.
class CpuProgram final : public Program {
 public:
  CpuProgram(const Capacity& capacity, const Kernels& kernels, ThreadPool& pool)
      : plan_(capacity.plan),
        limits_(capacity.limits),
        checker_(plan_, limits_),
        kernels_(kernels),
        pool_(pool),
        cache_(plan_, limits_.pages),
        region_(Workspace(capacity, Carver()).bytes, Region::Pages::Small),
        workspace_(capacity, Carver(region_.data())),
        weights_(plan_, pool),
        last_drawn_(limits_.sequences),
        ops_that_fill_cache_(ops_that_fill_cache(plan_)) {}

  void submit(const Step& step) override {
    require(submitted_ - collected_ < kMaxStepsInFlight, "more than {} steps are in flight", kMaxStepsInFlight);
    checker_.check(step);
    const std::span<const TokenRow> tokens = list_tokens(step);
    if (collected_ == submitted_) collected_ = submitted_ = 0;  // so one step at a time needs one delivery's memory
    Delivery& delivery = workspace_.deliveries[submitted_++ % kMaxStepsInFlight];
    delivery.count = step.outputs.size();
    workspace_.buffers[workspace_.logits_buffer] = delivery.logits;

    const Context context{plan_, kernels_, pool_, weights_, cache_, workspace_.buffers, step, tokens};
    const Overloaded execute{
        [&](const Embed& op) { run(context, op); },
        [&](const Linear& op) { workspace_.products.run(context, op); },
        [&](const GatedLinear& op) { workspace_.products.run(context, op); },
        [&](const Route& op) { workspace_.router.run(context, op); },
        [&](const Experts& op) { workspace_.mixture.run(context, op); },
        [&](const RopeAndStore& op) { workspace_.rotations.run(context, op); },
        [&](const Attention& op) { workspace_.attention.run(context, op); },
        [&](const HeadLinear& op) { workspace_.products.run(context, op); },
        [&](const RopeAndStoreLatent& op) { workspace_.rotations.run(context, op); },
        [&](const Combine& op) { run(context, op); },
        [&](const ShortConvolution& op) { run(context, op); },
        [&](const GatedDelta& op) { run(context, op); },
        [&](const SelectRows& op) { run(context, op); },
        [&](const Sample& op) { workspace_.sampler.run(context, op, last_drawn_, delivery.results); },
    };
    workspace_.rotations.prepare(context);
    const size_t needed = step.outputs.empty() ? ops_that_fill_cache_ : plan_.ops.size();
    for (const Op& op : std::span(plan_.ops).first(needed)) std::visit(execute, op);
  }

  std::span<const OutputResult> collect() override {
    require(collected_ < submitted_, "no step is in flight");
    const Delivery& delivery = workspace_.deliveries[collected_++ % kMaxStepsInFlight];
    return {delivery.results, delivery.count};
  }

  void copy_page(int pool, PageId from, PageId to) override {
    std::memmove(page(pool, to), page(pool, from), page_bytes(pool));
  }

  int64_t page_bytes(int pool) const override { return std::ssize(cache_.page(pool, 0)); }

  std::unique_ptr<HostPage> make_host_page(int pool) override {
    try {
      return std::make_unique<SavedPage>(*this, pool);
    } catch (const std::bad_alloc&) {
      return nullptr;
    }
  }

 private:
  class SavedPage final : public HostPage {
   public:
    SavedPage(const CpuProgram& program, int pool) : program_(program), pool_(pool), bytes_(program.page_bytes(pool)) {}

    void save(PageId from) override { std::memcpy(bytes_.data(), program_.page(pool_, from), bytes_.size()); }
    void load(PageId to) override { std::memcpy(program_.page(pool_, to), bytes_.data(), bytes_.size()); }

   private:
    const CpuProgram& program_;
    int pool_;
    std::vector<std::byte> bytes_;
  };

  std::byte* page(int pool, PageId page) const {
    checker_.check_page(pool, page);
    return cache_.page(pool, page).data();
  }

  std::span<const TokenRow> list_tokens(const Step& step) const {
    int rows = 0;
    for (const Run& run : step.runs) {
      int position = run.position;
      for (const Token given : run.tokens) {
        const Token token = given == kLastDrawn ? last_drawn_[run.sequence] : given;
        workspace_.tokens[rows++] = {&run, position++, token};
      }
    }
    return {workspace_.tokens, static_cast<size_t>(rows)};
  }

  const Plan& plan_;
  Limits limits_;
  StepChecker checker_;
  const Kernels& kernels_;
  ThreadPool& pool_;
  Cache cache_;
  Region region_;
  Workspace workspace_;
  Weights weights_;
  std::vector<Token> last_drawn_;
  size_t ops_that_fill_cache_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
};

}  // namespace

MemoryUse memory_use(const Capacity& capacity) {
  return {.weights = Weights::bytes(capacity.plan),
          .cache = Cache::bytes(capacity.plan, capacity.limits.pages),
          .workspace = Workspace(capacity, Carver()).bytes};
}

std::unique_ptr<Program> make_program(const Plan& plan, const Limits& limits, const Kernels& kernels,
                                      ThreadPool& pool) {
  return std::make_unique<CpuProgram>(Capacity{plan, limits, pool.size()}, kernels, pool);
}

}  // namespace sluice::cpu
