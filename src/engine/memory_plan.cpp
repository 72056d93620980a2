#include "engine/memory_plan.h"

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "engine/drafting/head_drafter.h"

namespace sluice {
namespace {

constexpr int64_t kMiB = 1 << 20;
constexpr int kMaxContext = 1 << 24;
constexpr int kMaxParallel = 1024;
constexpr int kMaxSpareRows = 64;  // of a Generated step, and of the outputs, beyond one for each sequence
constexpr int kReplayRows = 16;
// For each sequence. A recurrent model keeps every layer's input for a drafted row, which is 4 MiB in a 27B.
constexpr int kStateDraftRows = 4;
constexpr int kLeastDefaultContext = 512;
// By default, weights leave a GPU to make room for this much. Experts cost little there, and an agent's prompt is long.
constexpr int kUsefulDenseContext = 4096;
constexpr int kUsefulExpertContext = 32768;

// Left free on a GPU, whose other users come and go.
constexpr int64_t kGpuMargin = 256 * kMiB;
// The host's memory is everyone's, so by default the cache takes only a quarter of what is free there, up to this.
constexpr int64_t kMaxDefaultHostCache = 4096 * kMiB;

int pages_for(int positions) { return ceil_div(positions, kPageTokens); }

int pool_pages(const Retention& retention, const Sizing& sizing, const Limits& limits) {
  // In one pool, every sequence but one may leave most of a page empty.
  const int all =
      sizing.unified ? pages_for(sizing.context) + sizing.parallel - 1 : sizing.parallel * pages_for(limits.positions);
  switch (retention.rule) {
    case Retention::Rule::All: return all;
    case Retention::Rule::Window: {
      // A window may start and end inside a page, and a sequence has one more row while a step is launched ahead.
      const int windows = sizing.parallel * (pages_for(std::min(retention.window, limits.positions) + 1) + 2);
      return std::min(all, windows + pages_for(std::max(limits.prompt_rows, limits.generated_rows)));
    }
    case Retention::Rule::State:  // the committed one, one for each step in flight, and one to resume from
      return sizing.parallel * (Program::kMaxStepsInFlight + 2);
  }
  return all;
}

// The context bounds one text. A step takes many, and the pool has room for those of two steps.
Limits limits_for_vectors(const Plan& plan, const Sizing& sizing) {
  const int rows = round_up(std::min(sizing.prompt_rows, kMaxContext), plan.has_state() ? kPageTokens : 1);
  Limits limits{.sequences = sizing.parallel,
                .positions = sizing.context,
                .prompt_rows = plan.needs_whole_runs() ? std::max(rows, sizing.context) : rows,
                .outputs = sizing.parallel};
  const int64_t all_texts = int64_t{sizing.parallel} * sizing.context;
  limits.prompt_rows = static_cast<int>(std::min<int64_t>(limits.prompt_rows, all_texts));
  Sizing pooled = sizing;
  pooled.unified = true;
  pooled.context = static_cast<int>(std::clamp<int64_t>(int64_t{2} * limits.prompt_rows, sizing.context, all_texts));
  for (const Retention& retention : plan.pools) limits.pages.push_back(pool_pages(retention, pooled, limits));
  return limits;
}

void check(const Sizing& sizing) {
  require(sizing.parallel >= 1 && sizing.parallel <= kMaxParallel, "-np must be from 1 to {}, not {}", kMaxParallel,
          sizing.parallel);
  require(sizing.context >= 0 && sizing.context <= kMaxContext, "-c must be at most {} tokens, not {}", kMaxContext,
          sizing.context);
  require(sizing.context == 0 || sizing.unified || sizing.context >= sizing.parallel,
          "-c {} leaves no room for each of {} sequences", sizing.context, sizing.parallel);
}

// The last of [low, high) that passes, or else `low`. Those that pass come first.
int last_passing(int low, int high, const auto& passes) {
  while (high - low > 1) {
    const int middle = low + (high - low) / 2;
    if (passes(middle)) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

}  // namespace

Limits limits_for(const Plan& plan, const Sizing& sizing, int draft_tokens) {
  if (!plan.generates()) return limits_for_vectors(plan, sizing);
  int draft_rows = std::min(kMaxSpareRows, sizing.parallel * draft_tokens);
  if (plan.has_state()) draft_rows = std::min(draft_rows, std::max(draft_tokens, sizing.parallel * kStateDraftRows));
  const bool may_pause = sizing.unified && sizing.parallel > 1;
  // With a state, a prompt is cut only at the edges of pages, even one that is scored.
  const bool has_state = plan.has_state();
  Limits limits{.sequences = sizing.parallel,
                .positions = sizing.unified ? sizing.context : sizing.context / sizing.parallel,
                .prompt_rows = std::min(
                    round_up(std::min(sizing.prompt_rows, kMaxContext), has_state ? kPageTokens : 1), sizing.context),
                .generated_rows = sizing.parallel + std::max(draft_rows, may_pause ? kReplayRows : 0),
                .outputs = sizing.parallel + (sizing.scores_prompts || has_state ? kMaxSpareRows - 1 : 0)};
  limits.outputs = std::max(limits.outputs, sizing.parallel + draft_rows);
  limits.draft_rows = draft_rows;
  if (!plan.ports.empty()) limits.port_rows = port_rows_for(limits);
  for (const Retention& retention : plan.pools) limits.pages.push_back(pool_pages(retention, sizing, limits));
  return limits;
}

MemoryPlan plan_memory(const Backend& backend, const Plan& plan, int trained_context, Sizing sizing, int draft_tokens,
                       const Plan* draft_plan) {
  check(sizing);
  const DeviceInfo& device = backend.device();
  const bool on_host = device.name == "cpu";
  if (sizing.prompt_rows == 0) sizing.prompt_rows = device.preferred_prompt_rows;
  int64_t available = std::max<int64_t>(0, device.free_bytes - (on_host ? 0 : kGpuMargin)) + device.driver_bytes;
  if (sizing.memory_cap > 0) available = std::min(available, sizing.memory_cap);
  const int64_t budget = available - device.driver_bytes;
  const int64_t host_budget = device.offloads ? usable_memory().free_bytes : 0;

  const auto plan_for = [&](int context, Offload offload) {
    Sizing sized = sizing;
    sized.context = context;
    MemoryPlan memory{.context = context,
                      .model = {&plan, limits_for(plan, sized, draft_tokens)},
                      .driver_bytes = device.driver_bytes,
                      .available = available,
                      .host_budget = host_budget};
    memory.placed_by_flags = device.offloads && sizing.placement.is_explicit();
    memory.model.limits.offload = std::move(offload);
    memory.assessment = backend.assess(plan, memory.model.limits);
    if (draft_plan == nullptr) return memory;

    memory.draft_model = {draft_plan, limits_for(*draft_plan, sized, draft_tokens)};
    const Assessment draft = backend.assess(*draft_plan, memory.draft_model.limits);
    for (const std::string& refusal : draft.refusals) memory.assessment.refusals.push_back("draft model: " + refusal);
    memory.assessment.memory.weights += draft.memory.weights;
    memory.assessment.memory.cache += draft.memory.cache;
    memory.assessment.memory.workspace += draft.memory.workspace;
    return memory;
  };
  const int64_t cache_budget =
      on_host && sizing.context == 0 ? std::min(device.free_bytes / 4, kMaxDefaultHostCache) : budget;
  const auto fits = [&](int context, const Offload& offload) {
    const MemoryUse use = plan_for(context, offload).assessment.memory;
    return use.total() <= budget && use.cache <= cache_budget;
  };
  const int64_t shares = sizing.unified || !plan.generates() ? 1 : sizing.parallel;
  const int wanted = static_cast<int>(std::clamp<int64_t>(trained_context * shares, shares, kMaxContext));
  const auto context_beside = [&](const Offload& offload, int most) {
    if (sizing.context > 0) return sizing.context;
    if (most <= kLeastDefaultContext || fits(most, offload)) return most;
    const int least = pages_for(std::max(kLeastDefaultContext, sizing.parallel));  // or what the refusal will quote
    return kPageTokens *
           last_passing(least, pages_for(most), [&](int pages) { return fits(pages * kPageTokens, offload); });
  };
  if (!device.offloads) return plan_for(context_beside({}, wanted), {});

  const OffloadOrder order(plan, sizing.placement);
  const Offload asked = order.as_asked();
  const int useful = sizing.context > 0
                         ? sizing.context
                         : std::min(wanted, order.has_experts() ? kUsefulExpertContext : kUsefulDenseContext);
  if (fits(useful, asked)) return plan_for(context_beside(asked, wanted), asked);
  if (sizing.placement.is_explicit()) {  // llama.cpp's layers do not include the tables, which it always keeps in RAM
    const Offload with_tables = order.as_asked(true);
    return plan_for(context_beside(with_tables, wanted), with_tables);
  }
  const int context = context_beside(order.first(order.size()), useful);
  const int too_few = last_passing(0, order.size(), [&](int count) { return !fits(context, order.first(count)); });
  return plan_for(context, order.first(std::min(too_few + 1, order.size())));
}

bool MemoryPlan::fits() const {
  const MemoryUse& use = assessment.memory;
  return assessment.refusals.empty() && use.total() + driver_bytes <= available && use.offloaded <= host_budget;
}

bool MemoryPlan::offloads_products() const {
  const Offload& offload = model.limits.offload;
  const auto is_table = [&](int op) { return std::holds_alternative<Embed>(model.plan->ops[op]); };
  return !offload.experts.empty() || !std::ranges::all_of(offload.ops, is_table);
}

void MemoryPlan::require_runnable() const {
  if (!assessment.refusals.empty()) {
    const size_t others = assessment.refusals.size() - 1;
    fail("this device cannot run the model: {}{}", assessment.refusals.front(),
         others > 0 ? fmt::format(" (and {} more, which `sluice inspect` lists)", others) : "");
  }
  const char* remedy = assessment.memory.weights + driver_bytes > available
                           ? "use a smaller model or quantization"
                           : "lower -c or -ub, or use -ctk q8_0 -ctv q8_0";
  if (placed_by_flags) remedy = "without -ngl and the flags that place experts, sluice keeps in RAM what does not fit";
  require(assessment.memory.total() + driver_bytes <= available, "the model does not fit: {}; {}", summary(), remedy);
  require(assessment.memory.offloaded <= host_budget,
          "the model does not fit: {}, and {} of RAM is free; use a smaller model or quantization", summary(),
          format_bytes(host_budget));
}

std::string MemoryPlan::summary() const {
  const MemoryUse& use = assessment.memory;
  std::string text =
      fmt::format("weights {} + cache {} for {} tokens + workspace {}{} = {}, with {} available",
                  format_bytes(use.weights), format_bytes(use.cache), context, format_bytes(use.workspace),
                  driver_bytes > 0 ? " + driver " + format_bytes(driver_bytes) : "",
                  format_bytes(use.total() + driver_bytes), format_bytes(available));
  if (!model.limits.offload.empty())
    text += fmt::format("; {} in RAM: {}", format_bytes(use.offloaded),
                        describe_offload(*model.plan, model.limits.offload));
  if (model.plan->find(Pass::Kind::Draft) != nullptr) text += "; with the drafting head";
  return note.empty() ? text : fmt::format("{}; {}", text, note);
}

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  double amount = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return fmt::format("{:.{}f} {}", amount, amount < 10 ? 2 : 1, kUnits[unit]);
}

}  // namespace sluice
