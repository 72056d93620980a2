#include "engine/memory_plan.h"

#include <algorithm>
#include <array>

#include "backend/common/media_port.h"
#include "base/arithmetic.h"
#include "base/error.h"
#include "base/machine.h"
#include "engine/drafting/head_drafter.h"
#include "plan/properties.h"

namespace sluice {
namespace {

constexpr int kMaxParallel = 1024;
constexpr int kMaxSpareRows = 64;  // of a Generated step, and of the outputs, beyond one for each sequence
constexpr int kReplayRows = 16;
// For each sequence. A recurrent model keeps every layer's input for a drafted row, which is 4 MiB in a 27B.
constexpr int kStateDraftRows = 4;
constexpr int kLeastDefaultContext = 512;
// By default, weights leave a GPU to make room for this much. Experts cost little there, and an agent's prompt is long.
constexpr int kUsefulDenseContext = 4096;
constexpr int kUsefulExpertContext = kAgentContext;

// A default chunk is halved, down to this, where its workspace would cost too much.
constexpr int kLeastDefaultChunk = 1024;
constexpr int64_t kModestWorkspace = 512 * kMiB;

// Left free on a GPU, whose other users come and go.
constexpr int64_t kGpuMargin = 256 * kMiB;
// The host's memory is everyone's, so by default the cache takes only a quarter of what is free there, up to this.
constexpr int64_t kMaxDefaultHostCache = 4096 * kMiB;

int pool_pages(const Plan& plan, const Retention& retention, const Sizing& sizing, const Limits& limits) {
  // In one pool, every sequence but one may leave most of a page empty.
  const int all =
      sizing.unified ? pages_for(sizing.context) + sizing.parallel - 1 : sizing.parallel * pages_for(limits.positions);
  switch (retention.rule) {
    case Retention::Rule::All: return all;
    case Retention::Rule::Step: return pages_for(most_patches(plan, limits));
    case Retention::Rule::Window: {
      // A window may start and end inside a page, and a sequence has one more row while a step is launched ahead.
      const int windows = sizing.parallel * (pages_for(std::min(retention.window, limits.positions) + 1) + 2);
      return std::min(all, windows + pages_for(std::max(limits.prompt_rows, limits.generated_rows)));
    }
    case Retention::Rule::State: {
      // A step reads a sequence's state, and writes that or another. The pages beyond those hold resume points.
      const bool in_place = retention.writing == Retention::Writing::InPlace;
      if (!sizing.ram_keeps_states) return sizing.parallel * (in_place ? 3 : 4);
      return in_place ? std::max(sizing.parallel, 2) : 2 * sizing.parallel + 1;
    }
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
  for (const Retention& retention : plan.pools) limits.pages.push_back(pool_pages(plan, retention, pooled, limits));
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

std::vector<MemoryPlan::Card> cards_of(const Backend& backend, const Sizing& sizing) {
  std::vector<MemoryPlan::Card> cards;
  for (const DeviceInfo& card : backend.cards()) {
    // Whoever sets a cap has said what the desktop may have.
    const int64_t margin = card.name == "cpu" ? 0 : kGpuMargin + (sizing.memory_cap > 0 ? 0 : card.desktop_bytes);
    const int64_t available = std::max<int64_t>(0, card.free_bytes - margin) + card.driver_bytes;
    cards.push_back(
        {card.name, card.driver_bytes, sizing.memory_cap > 0 ? std::min(available, sizing.memory_cap) : available});
  }
  return cards;
}

// Whether reading a token's row of any embedding table over the bus takes little time beside its products.
bool lookups_are_cheap(const Plan& plan) {
  constexpr int64_t kLeastRatio = 4'000'000;  // of the bytes that a token multiplies to those that it looks up
  using Use = OpProperties::Matrices::Use;
  int64_t looked_up = 0;
  int64_t multiplied = 0;
  for (const Op& op : plan[plan.text().ops]) {
    const OpProperties::Matrices matrices = properties(op).matrices;
    for (const Weight* weight : matrices.weights) {
      if (matrices.use == Use::LookedUp) looked_up = std::max(looked_up, weight->row_bytes());
      if (matrices.use == Use::Multiplied) multiplied += weight->bytes();
    }
  }
  return looked_up > 0 && multiplied > kLeastRatio * looked_up;
}

std::string describe_split(const MemoryPlan& memory) {
  std::string text;
  int first = 0;
  for (size_t card = 0; card < memory.model.limits.split.size(); ++card) {
    const int layers = memory.model.limits.split[card];
    const MemoryPlan::Card& own = memory.cards[card];
    text += fmt::format("; {} has {}, in {} of {}", own.name,
                        layers > 0 ? fmt::format("layers {} to {}", first, first + layers - 1) : "no layer",
                        format_bytes(memory.assessment.shares[card].total() + own.driver_bytes),
                        format_bytes(own.available));
    first += layers;
  }
  return text;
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
  if (plan.image.bidirectional) {  // a tile cannot be cut, even to be scored
    const int tile = std::min(plan.image.most_rows, limits.positions);
    limits.prompt_rows = std::max(limits.prompt_rows, tile);
    if (sizing.scores_prompts) limits.outputs = std::max(limits.outputs, sizing.parallel + tile);
  }
  if (!plan.ports.empty()) limits.port_rows = port_rows_for(limits);
  for (const Retention& retention : plan.pools) limits.pages.push_back(pool_pages(plan, retention, sizing, limits));
  return limits;
}

MemoryPlan plan_memory(const Backend& backend, const Plan& plan, int trained_context, Sizing sizing, int draft_tokens,
                       const Plan* draft_plan) {
  check(sizing);
  const DeviceInfo& device = backend.device();
  const std::vector<MemoryPlan::Card> cards = cards_of(backend, sizing);
  const bool on_host = std::ranges::count(cards, "cpu", &MemoryPlan::Card::name) == std::ssize(cards);
  const bool chooses_chunk = sizing.prompt_rows == 0;
  if (chooses_chunk) sizing.prompt_rows = device.preferred_prompt_rows;
  int64_t available = 0;
  std::vector<int64_t> budgets;
  for (const MemoryPlan::Card& card : cards) {
    available += card.available;
    budgets.push_back(card.budget());
  }

  const auto plan_with = [&](int context, Offload offload, std::vector<int> split) {
    Sizing sized = sizing;
    sized.context = context;
    MemoryPlan memory{.context = context,
                      .model = {&plan, limits_for(plan, sized, draft_tokens)},
                      .driver_bytes = device.driver_bytes,
                      .available = available,
                      .cards = cards};
    memory.placed_by_flags = device.offloads && sizing.placement.is_explicit();
    memory.model.limits.offload = std::move(offload);
    memory.model.limits.split = std::move(split);
    Assessment& assessment = memory.assessment = backend.assess(plan, memory.model.limits);
    if (cards.size() == 1) assessment.shares = {assessment.memory};
    if (draft_plan == nullptr) return memory;

    sized.ram_keeps_states = false;
    memory.draft_model = {draft_plan, limits_for(*draft_plan, sized, draft_tokens)};
    const Assessment draft = backend.assess(*draft_plan, memory.draft_model.limits);
    for (const std::string& refusal : draft.refusals) assessment.refusals.push_back("draft model: " + refusal);
    assessment.memory += draft.memory;
    assessment.shares.front() += draft.memory;  // it is not split
    return memory;
  };
  using Goal = LayerSplitter::Goal;
  LayerSplitter splitter(plan, budgets, sizing.cards.shares);
  const auto plan_for = [&](int context, const Offload& offload, Goal goal = Goal::Even) {
    const auto shares = [&](const std::vector<int>& split) {
      return plan_with(context, offload, split).assessment.shares;
    };
    return plan_with(context, offload, splitter.choose(goal, shares));
  };
  const bool bounds_cache = on_host && sizing.context == 0;
  const int64_t cache_budget = bounds_cache ? std::min(device.free_bytes / 4, kMaxDefaultHostCache) : available;
  const auto fits = [&](int context, const Offload& offload) {
    const MemoryPlan memory = plan_for(context, offload, Goal::Fits);
    return memory.fits_its_cards() && memory.assessment.memory.cache <= cache_budget;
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
  // Cheap tables stay in RAM where the context or further sequences have a use for their room.
  const bool spares_tables =
      device.reads_tables_in_host && lookups_are_cheap(plan) &&
      (sizing.parallel > 1 || !fits(sizing.context > 0 ? sizing.context : wanted, order.as_asked()));
  const Offload asked = order.as_asked(spares_tables);
  const int useful = sizing.context > 0
                         ? sizing.context
                         : std::min(wanted, order.has_experts() ? kUsefulExpertContext : kUsefulDenseContext);
  const auto may_halve_chunk = [&] { return chooses_chunk && sizing.prompt_rows / 2 >= kLeastDefaultChunk; };
  // A dense model gains little from its largest chunks, which stall the other sequences for long.
  if (sizing.parallel > 1 && !order.has_experts() && may_halve_chunk() &&
      plan_for(useful, asked, Goal::Fits).assessment.memory.workspace > kModestWorkspace) {
    sizing.prompt_rows /= 2;
  }
  if (fits(useful, asked)) return plan_for(context_beside(asked, wanted), asked);

  // A smaller chunk costs less than any matrix in RAM. Once one is there, a large chunk makes up for its copy.
  const Offload with_tables = order.as_asked(true);
  const int largest_chunk = sizing.prompt_rows;
  while (!fits(useful, with_tables) && may_halve_chunk()) sizing.prompt_rows /= 2;
  if (sizing.prompt_rows < largest_chunk && fits(useful, with_tables)) return plan_for(useful, with_tables);
  sizing.prompt_rows = largest_chunk;
  if (sizing.placement.is_explicit()) {  // llama.cpp's layers do not include the tables, which it always keeps in RAM
    return plan_for(context_beside(with_tables, wanted), with_tables);
  }
  const int context = context_beside(order.first(order.size()), useful);
  const int too_few = last_passing(0, order.size(), [&](int count) { return !fits(context, order.first(count)); });
  return plan_for(context, order.first(std::min(too_few + 1, order.size())));
}

bool MemoryPlan::fits() const { return assessment.refusals.empty() && fits_its_cards(); }

bool MemoryPlan::fits_its_cards() const {
  for (size_t card = 0; card < cards.size(); ++card) {
    if (assessment.shares[card].total() > cards[card].budget()) return false;
  }
  return true;
}

bool MemoryPlan::offloads_products() const {
  const Offload& offload = model.limits.offload;
  const auto is_spare = [&](int op) {
    return std::holds_alternative<Embed>(model.plan->ops[op]) || model.plan->patches_of(op) > 0;
  };
  return !offload.experts.empty() || !std::ranges::all_of(offload.ops, is_spare);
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
  if (assessment.memory.total() + driver_bytes <= available)
    remedy = "share the layers otherwise with -ts, or lower -c";
  if (placed_by_flags) remedy = "without -ngl and the flags that place experts, sluice keeps in RAM what does not fit";
  require(fits_its_cards(), "the model does not fit: {}; {}", summary(), remedy);
}

std::string MemoryPlan::summary() const {
  const MemoryUse& use = assessment.memory;
  std::string text =
      fmt::format("weights {} + cache {} for {} tokens + workspace {}{} = {}, with {} available",
                  format_bytes(use.weights), format_bytes(use.cache), context, format_bytes(use.workspace),
                  driver_bytes > 0 ? " + driver " + format_bytes(driver_bytes) : "",
                  format_bytes(use.total() + driver_bytes), format_bytes(available));
  text += describe_split(*this);
  if (!model.limits.offload.empty())
    text += fmt::format("; {} in RAM: {}", format_bytes(use.offloaded),
                        describe_offload(*model.plan, model.limits.offload));
  if (model.plan->find(Pass::Kind::Draft) != nullptr) text += "; with the drafting head";
  if (model.plan->find(Pass::Kind::Image) != nullptr) text += "; with the image encoder";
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
