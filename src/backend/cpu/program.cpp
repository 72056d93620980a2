#include "backend/cpu/program.h"

#include <algorithm>
#include <chrono>
#include <cstring>

#include "backend/common/host_half.h"
#include "base/overloaded.h"
#include "plan/buffers.h"

namespace sluice::cpu {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kLineFloats = 64 / sizeof(float);

// What a step in flight leaves for the host half.
struct Place {
  float* logits = nullptr;
  DrawResult* draws = nullptr;
};

// All the memory that steps write to, but for the cache.
struct Workspace {
  Workspace(const Capacity& capacity, Carver&& carver)
      : lookups(capacity, carver),
        ngrams(capacity, carver),
        products(capacity, carver),
        router(capacity, carver),
        mixture(capacity, carver),
        rotations(capacity, carver),
        block_index(capacity, carver),
        attention(capacity, carver),
        recurrences(capacity, carver),
        ports(capacity, carver),
        media(capacity, carver),
        sampler(capacity, carver),
        tokens(carver.take<FlatRow>(capacity.token_rows())),
        buffers(capacity.plan.buffers) {
    const Plan& plan = capacity.plan;
    const int64_t outputs = capacity.limits.outputs;
    for (Place& place : places)
      place = {carver.take<float>(outputs * logits_width(plan)), carver.take<DrawResult>(outputs)};

    std::vector<int64_t> floats(buffers.size());
    for (const ValueInfo& value : plan.values)
      floats[value.buffer] = round_up(capacity.rows(value) * value.width, kLineFloats);
    for (const Op& op : plan.ops) {
      if (const auto* sample = std::get_if<Sample>(&op)) logits_buffers.push_back(plan[sample->logits].buffer);
    }
    for (const int buffer : logits_buffers) floats[buffer] = 0;
    const PackedBuffers packed = pack_buffers(plan, floats);
    if (float* const start = carver.take<float>(packed.size)) {
      std::ranges::transform(packed.offsets, buffers.begin(), [&](int64_t offset) { return start + offset; });
    }
    bytes = carver.used();
  }

  Lookups lookups;
  Ngrams ngrams;
  Products products;
  Router router;
  Mixture mixture;
  Rotations rotations;
  BlockIndex block_index;
  FlashAttention attention;
  Recurrences recurrences;
  Ports ports;
  MediaPort media;
  Sampler sampler;
  FlatRow* tokens;
  std::vector<float*> buffers;
  std::vector<int> logits_buffers;  // a step computes its logits straight into its place
  std::array<Place, Program::kMaxStepsInFlight> places;
  int64_t bytes = 0;
};

// A step runs within submit, on the caller's thread and the pool's.
class CpuProgram final : public HostHalf {
 public:
  CpuProgram(const Capacity& capacity, const Kernels& kernels, ThreadPool& pool)
      : HostHalf(capacity.plan, capacity.limits),
        kernels_(kernels),
        pool_(pool),
        cache_(plan(), limits().pages),
        region_(Workspace(capacity, Carver()).bytes, Region::Pages::Small),
        workspace_(capacity, Carver(region_.data())),
        weights_(plan(), pool),
        last_drawn_(limits().sequences) {}

  float* relayed_rows(int port) override { return workspace_.ports.rows(port); }
  int64_t page_bytes(int pool) const override { return std::ssize(cache_.page(pool, 0)); }

  std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override {
    try {
      return std::make_unique<Block>(*this, bytes);
    } catch (const std::exception&) {
      return nullptr;
    }
  }

  Fence fence() override {
    return [] {};
  }

 private:
  class Block final : public HostBlock {
   public:
    Block(const CpuProgram& program, int64_t bytes)
        : program_(program), region_(bytes, Region::Pages::Huge), size_(bytes) {}

    std::span<std::byte> bytes() const override { return {region_.data(), size_}; }
    void save(PageId from, const PagePart& part) override {
      std::memcpy(region_.data() + part.offset, place_of(from, part), part.bytes);
    }
    void load(PageId to, const PagePart& part) override {
      std::memcpy(place_of(to, part), region_.data() + part.offset, part.bytes);
    }

   private:
    std::byte* place_of(PageId page, const PagePart& part) const {
      program_.check_part(page, part, *this);
      return program_.cache_.page(part.pool, page).data() + part.first;
    }

    const CpuProgram& program_;
    Region region_;
    size_t size_;
  };

  void launch(const FlatStep& step) override {
    const Place& place = workspace_.places[step.place];
    for (const int buffer : workspace_.logits_buffers) workspace_.buffers[buffer] = place.logits;
    const Context context{plan(),     kernels_,           pool_,     weights_,     cache_,    workspace_.buffers,
                          *step.step, known_tokens(step), step.runs, step.outputs, step.spans};
    const Overloaded execute{
        [&](const Embed& op) { workspace_.lookups.run(context, op); },
        [&](const Feed& op) { workspace_.ports.run(context, op); },
        [&](const Linear& op) { workspace_.products.run(context, op); },
        [&](const GatedLinear& op) { workspace_.products.run(context, op); },
        [&](const Route& op) { workspace_.router.run(context, op); },
        [&](const Experts& op) { workspace_.mixture.run(context, op); },
        [&](const RopeAndStore& op) { workspace_.rotations.run(context, op); },
        [&](const Attention& op) { workspace_.attention.run(context, op); },
        [&](const HeadLinear& op) { workspace_.products.run(context, op); },
        [&](const RopeAndStoreLatent& op) { workspace_.rotations.run(context, op); },
        [&](const Combine& op) { run(context, op); },
        [&](const ShortConvolution& op) { workspace_.recurrences.run(context, op); },
        [&](const GatedDelta& op) { workspace_.recurrences.run(context, op); },
        [&](const SelectiveScan& op) { workspace_.recurrences.run(context, op); },
        [&](const NgramEmbed& op) { workspace_.ngrams.run(context, op); },
        [&](const StoreBlockKeys& op) { workspace_.block_index.run(context, op); },
        [&](const SelectBlocks& op) { workspace_.block_index.run(context, op); },
        [&](const MixStreams& op) { run(context, op); },
        [&](const SpreadStreams& op) { run(context, op); },
        [&](const MatchStreams& op) { run(context, op); },
        [&](const Hadamard& op) { run(context, op); },
        [&](const BlockConvolution& op) { run(context, op); },
        [&](const Candidates& op) { run(context, op); },
        [&](const Pool& op) { run(context, op); },
        [&](const SelectRows& op) { run(context, op); },
        [&](const Emit& op) { workspace_.ports.run(context, op); },
        [&](const Splice& op) { workspace_.media.run(context, op); },
        [&](const Copy& op) { run(context, op); },
        [&](const Deliver& op) { workspace_.media.run(context, op); },
        [&](const Sample& op) { workspace_.sampler.run(context, op, last_drawn_, place.draws); },
    };
    workspace_.rotations.prepare(context);
    std::vector<double> seconds;
    for (const Op& op : plan()[step.ops]) {
      const auto begun = limits().on_timeline ? Clock::now() : Clock::time_point();
      std::visit(execute, op);
      if (limits().on_timeline) seconds.push_back(std::chrono::duration<double>(Clock::now() - begun).count());
    }
    if (limits().on_timeline) limits().on_timeline(step.step->role, step.ops.begin, seconds);
  }

  Delivery wait(int place) override {
    rewind_if_idle();  // so that one step at a time touches the memory of one place
    return {workspace_.places[place].draws, workspace_.places[place].logits, workspace_.ports.to_host()};
  }

  void copy_checked_page(int pool, PageId from, PageId to) override {
    std::memmove(page(pool, to), page(pool, from), page_bytes(pool));
  }

  float* media_port() override { return workspace_.media.floats(); }

  std::byte* page(int pool, PageId page) const {
    check_page(pool, page);
    return cache_.page(pool, page).data();
  }

  std::span<const FlatRow> known_tokens(const FlatStep& step) const {
    const std::span rows(workspace_.tokens, step.rows.size());
    std::ranges::copy(step.rows, rows.begin());
    for (FlatRow& row : rows) {
      if (row.token == kLastDrawn) row.token = last_drawn_[row.run->sequence];
    }
    return rows;
  }

  const Kernels& kernels_;
  ThreadPool& pool_;
  Cache cache_;
  Region region_;
  Workspace workspace_;
  Weights weights_;
  std::vector<Token> last_drawn_;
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
