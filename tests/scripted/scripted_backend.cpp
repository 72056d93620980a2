#include "scripted/scripted_backend.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <numeric>
#include <utility>

#include "base/error.h"
#include "base/os/memory.h"

namespace sluice::scripted {
namespace {

uint64_t mix(uint64_t bits, uint64_t more) {
  bits = (bits ^ more) * 0x9e3779b97f4a7c15 + 1;
  return bits ^ bits >> 29;
}

// What the cache holds of a position. A state is one cell.
struct Cell {
  int position = -1;
  Token token = 0;
  int generated = 0;
  uint64_t hash = 0;  // of the token, its role and the cell before
};

// Drops the logits that top_k, top_p and min_p do not keep.
void truncate(std::vector<float>& logits, const SamplerSettings& settings) {
  if (settings.top_k == 0 && settings.top_p == 1 && settings.min_p == 0) return;
  std::vector<float> sorted = logits;
  const size_t top_k = settings.top_k == 0 ? sorted.size() : std::min<size_t>(settings.top_k, sorted.size());
  std::ranges::partial_sort(sorted, sorted.begin() + static_cast<int>(top_k), std::greater{});
  sorted.resize(top_k);
  const auto weight = [&](float logit) { return std::exp(static_cast<double>(logit - sorted.front())); };
  double wanted = 0;
  for (const float logit : sorted) wanted += settings.top_p * weight(logit);
  size_t last = 0;
  while (last + 1 < top_k && (wanted -= weight(sorted[last])) > 0 && weight(sorted[last + 1]) >= settings.min_p) ++last;
  std::ranges::replace_if(
      logits, [&](float logit) { return logit < sorted[last]; }, -INFINITY);
}

OutputResult sample(std::vector<float> logits, const Draw& draw, int position, Token last_drawn) {
  for (const LogitBias& bias : draw.biases) logits.at(bias.token) += bias.bias;
  std::vector<int> occurrences(logits.size());
  for (const Tally& tally : draw.tallies) occurrences.at(tally.token) = tally.count;
  for (const Token& token : draw.recent) {
    ++occurrences.at(token == kLastDrawn && &token == &draw.recent.back() ? last_drawn : token);
  }
  for (size_t token = 0; token < logits.size(); ++token) {
    const bool allowed = draw.mask.empty() || (draw.mask[token / 32] >> token % 32 & 1) != 0;
    logits[token] = allowed ? draw.settings.penalised(logits[token], occurrences[token]) : -INFINITY;
  }
  for (const Tally& tally : draw.tallies) logits[tally.token] -= tally.deduction;
  if (std::ranges::max(logits) == -INFINITY) return {.status = OutputResult::Status::NothingAllowed};
  if (draw.settings.temperature > 0) {
    truncate(logits, draw.settings);
    for (Token token = 0; token < std::ssize(logits); ++token) {
      const float noise = uniform_noise(draw.settings.seed, position, token);
      logits[token] = logits[token] / draw.settings.temperature - std::log(-std::log(noise));
    }
  }
  return {.token = static_cast<Token>(std::ranges::max_element(logits) - logits.begin())};
}

}  // namespace

class ScriptedBackend::ScriptedProgram final : public Program {
 public:
  ScriptedProgram(ScriptedBackend& backend, const Plan& plan, const Limits& limits)
      : backend_(backend),
        plan_(plan),
        limits_(limits),
        last_drawn_(limits.sequences, kLastDrawn),
        port_(limits.port_rows) {
    for (const int pages : limits.pages) pools_.emplace_back(size_t{kPageTokens} * pages);
  }

  void submit(const Step& step) override {
    check(step);
    const Script script = backend_.record(step);
    collected_ = {};
    Results& results = in_flight_.emplace_back(Results{.role = step.role, .pass = step.pass});
    auto output = step.outputs.begin();
    int row = 0;
    std::map<int, std::vector<Cell>> journal;
    for (const Run& run : step.runs) {
      const Token drawn_before = std::exchange(last_drawn_.at(run.sequence), kLastDrawn);
      int draws = 0;
      if (step.pass == Pass::Kind::Text) begin_state(run);
      for (int index = 0; index < std::ssize(run.tokens); ++index, ++row) {
        const Token token = run.tokens[index] == kLastDrawn ? drawn_before : run.tokens[index];
        require(token >= 0 && token < plan_.vocabulary(), "a step has token {}", token);
        store(step, run, index, token);
        if (index >= std::ssize(run.tokens) - run.drafted) journal[run.sequence].push_back(state_);
        if (output == step.outputs.end() || output->row != row) continue;
        const OutputResult result = answer(*output, script, run, run.position + index, drawn_before, results);
        if (output->port_row >= 0) port_.at(output->port_row) = read(run, 0, run.position + index);
        // After several draws, which of them is the last drawn is not defined.
        if (output++->draw) last_drawn_[run.sequence] = ++draws == 1 ? result.token : kLastDrawn;
      }
    }
    if (!journal.empty()) journal_ = std::move(journal);
    require(output == step.outputs.end(), "a step's outputs are out of order, or beyond its rows");
  }

  std::span<const OutputResult> collect() override {
    require(!in_flight_.empty(), "there is no step to collect");
    collected_ = std::move(in_flight_.front());
    in_flight_.pop_front();
    if (backend_.options_.on_collect) backend_.options_.on_collect(collected_.role);
    return collected_.outputs;
  }

  void copy_page(int pool, PageId from, PageId to) override {
    for (int row = 0; row < kPageTokens; ++row) cell(pool, to, row) = cell(pool, from, row);
  }

  int64_t page_bytes(int /*pool*/) const override { return kPageBytes; }
  std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override {
    if (host_bytes_ + bytes > backend_.options_.host_bytes) return nullptr;
    host_bytes_ += bytes;
    return std::make_unique<Block>(*this, bytes);
  }
  Fence fence() override {
    return [] {};
  }

 private:
  // A page's cells are its first bytes, and the rest is padding.
  class Block final : public HostBlock {
   public:
    Block(ScriptedProgram& program, int64_t bytes)
        : program_(program), bytes_(os::reserve_memory(bytes, false), bytes) {}
    ~Block() override { os::free_memory(bytes_.data(), bytes_.size()); }

    std::span<std::byte> bytes() const override { return bytes_; }
    void save(PageId from, const PagePart& part) override {
      std::ranges::copy(cells(from, part), &bytes_[part.offset]);
    }
    void load(PageId to, const PagePart& part) override {
      std::copy_n(&bytes_[part.offset], cells(to, part).size(), cells(to, part).begin());
    }

   private:
    std::span<std::byte> cells(PageId page, const PagePart& part) const {
      require(part.first == 0 && part.bytes == kPageBytes, "pages of one size are copied whole");
      return std::as_writable_bytes(std::span(&program_.cell(part.pool, page, 0), kPageTokens));
    }

    ScriptedProgram& program_;
    std::span<std::byte> bytes_;
  };

  struct Results {
    Role role = Role::Prompt;
    Pass::Kind pass = Pass::Kind::Text;
    std::vector<OutputResult> outputs;
    std::vector<std::vector<float>> logits;
  };

  void check(const Step& step) const {
    require(std::ssize(in_flight_) < kMaxStepsInFlight, "too many steps are in flight");
    require(!step.runs.empty() && std::ssize(step.outputs) <= limits_.outputs,
            "a step is empty or has too many outputs");
    int64_t rows = 0;
    int drafted = 0;
    for (const Run& run : step.runs) {
      require((drafted += run.drafted) <= limits_.draft_rows, "a step has too many drafts");
      rows += std::ssize(run.tokens);
      require(std::ranges::count(step.runs, run.sequence, &Run::sequence) == 1, "a sequence has two runs in a step");
      require(!run.tokens.empty() && run.position + std::ssize(run.tokens) <= limits_.positions,
              "a run is empty or too long");
    }
    require(rows <= (step.role == Role::Prompt ? limits_.prompt_rows : limits_.generated_rows), "a step has {} rows",
            rows);
  }

  Cell& cell(size_t pool, PageId page, int row) {
    require(page >= 0 && page < limits_.pages[pool], "a step uses page {} of pool {}", page, pool);
    return pools_[pool][size_t{kPageTokens} * page + row];
  }

  bool is_state(size_t pool) const { return plan_.pools[pool].rule == Retention::Rule::State; }

  Cell& cell_at(const Run& run, size_t pool, int position) {
    const std::span<const PageId> table = run.page_tables.at(pool);
    if (is_state(pool)) return state_;
    require(position / kPageTokens < std::ssize(table), "a page table is too short");
    return cell(pool, table[position / kPageTokens], position % kPageTokens);
  }

  const Cell& read(const Run& run, size_t pool, int position) {
    const Cell& found = cell_at(run, pool, position);
    require(found.position == position, "pool {} holds position {} where {} should be", pool, found.position, position);
    return found;
  }

  std::optional<size_t> state_pool() const {
    const auto found = std::ranges::find(plan_.pools, Retention::Rule::State, &Retention::rule);
    return found == plan_.pools.end() ? std::nullopt : std::optional<size_t>(found - plan_.pools.begin());
  }

  void begin_state(const Run& run) {
    if (!state_pool() || run.position == 0) return;
    state_ = cell(*state_pool(), run.page_tables.at(*state_pool())[0], 0);
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      require(!is_state(pool) || cell(pool, run.page_tables.at(pool)[0], 0).hash == state_.hash,
              "pool {} has another state than the first", pool);
    }
    require(state_.position == run.position - run.accepted - 1,
            "a state is at position {} for a run at {} that accepts {}", state_.position, run.position, run.accepted);
    if (run.accepted > 0) state_ = journal_.at(run.sequence).at(run.accepted - 1);
  }

  // A draft pass is a perfect head: given the right row of the port, it computes what the text pass would.
  void store(const Step& step, const Run& run, int index, Token token) {
    const int position = run.position + index;
    if (step.pass == Pass::Kind::Draft) {
      state_ = port_.at(run.port_row);
      require(state_.hash == read(run, 0, position - 1).hash, "a draft starts from the wrong row of the port");
    }
    const bool generated = step.role == Role::Generated;
    const uint64_t own = 2 * token + static_cast<int>(generated && !backend_.options_.roles_agree);
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      if (is_state(pool) && pool != state_pool()) continue;  // they all hold the same
      const Cell before = position > 0 ? read(run, pool, position - 1) : Cell{};
      cell_at(run, pool, position) = {position, token, generated ? before.generated + 1 : 0, mix(before.hash, own)};
    }
    if (step.pass != Pass::Kind::Text || index != std::ssize(run.tokens) - run.drafted - 1) return;
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      if (is_state(pool)) cell(pool, run.page_tables.at(pool)[1], 0) = state_;
    }
  }

  OutputResult answer(const Output& output, const Script& script, const Run& run, int position, Token last_drawn,
                      Results& results) {
    std::vector<Token> tokens(position + 1);
    Past past{.tokens = tokens, .generated = read(run, 0, position).generated};
    for (size_t pool = 0; pool < pools_.size(); ++pool) {
      const int window = is_state(pool) ? 1 : plan_.pools[pool].window;
      for (int seen = window > 0 ? std::max(0, position - window + 1) : 0; seen <= position; ++seen) {
        const Cell& found = read(run, pool, seen);
        tokens[seen] = found.token;
        past.digest = mix(past.digest, found.hash);
      }
    }
    std::vector<float>& logits = results.logits.emplace_back(plan_.vocabulary());
    script(past, logits);
    // Now and then a head is wrong.
    if (results.pass == Pass::Kind::Draft && past.digest % 5 == 0) std::ranges::reverse(logits);

    OutputResult result;
    if (!std::ranges::all_of(logits, [](float logit) { return std::isfinite(logit); })) {
      result.status = OutputResult::Status::NotFinite;
    } else if (output.draw) {
      result = sample(logits, *output.draw, position, last_drawn);
    }
    if (output.keep_logits) result.logits = logits;
    if (!plan_.generates()) result.vector = logits;
    return results.outputs.emplace_back(result);
  }

  ScriptedBackend& backend_;
  const Plan& plan_;
  const Limits limits_;
  std::vector<std::vector<Cell>> pools_;
  std::vector<Token> last_drawn_;
  std::vector<Cell> port_;
  Cell state_;                                // of the run at hand
  std::map<int, std::vector<Cell>> journal_;  // by sequence, the state after each draft
  std::deque<Results> in_flight_;
  Results collected_;
  int64_t host_bytes_ = 0;
};

Script say(std::vector<Token> reply) {
  return [reply = std::move(reply)](const Past& past, std::span<float> logits) {
    for (size_t token = 0; token < logits.size(); ++token) logits[token] = -100.0F * static_cast<float>(token + 1);
    logits[reply[std::min<size_t>(past.generated, reply.size() - 1)]] = 0;
  };
}

Script babble() {
  return [](const Past& past, std::span<float> logits) {
    for (size_t token = 0; token < logits.size(); ++token) {
      logits[token] = static_cast<float>(mix(mix(past.digest, token), 0) >> 40) * 0x1p-22F;  // from 0 to 4
    }
  };
}

Plan scripted_plan(int vocabulary, std::vector<Retention> pools) {
  return {.ops = {Sample{Value{0}}},
          .passes = {{.ops = {0, 1}}},
          .values = {{.width = vocabulary, .rows = ValueInfo::Rows::Outputs}},
          .pools = std::move(pools)};
}

Plan with_head(Plan plan) {
  const Op sample = plan.ops.back();
  plan.ops.insert(plan.ops.end(), {RopeAndStore{}, sample});  // so that it has a cache of its own
  plan.passes.push_back({Pass::Kind::Draft, {1, 3}});
  plan.ports.push_back({.width = 1});
  return plan;
}

ScriptedBackend::ScriptedBackend(Script script, Options options)
    : options_(std::move(options)),
      device_{.name = "scripted",
              .description = "a back end for tests",
              .total_bytes = options_.free_bytes,
              .free_bytes = options_.free_bytes,
              .roles_agree = options_.roles_agree,
              .preferred_prompt_rows = 256},
      script_(std::move(script)) {}

void ScriptedBackend::set_script(Script script) {
  const std::lock_guard lock(mutex_);
  script_ = std::move(script);
}

std::vector<StepRecord> ScriptedBackend::steps() const {
  const std::lock_guard lock(mutex_);
  return steps_;
}

Script ScriptedBackend::record(const Step& step) {
  if (options_.on_step) options_.on_step(step);
  const std::lock_guard lock(mutex_);
  StepRecord& record = steps_.emplace_back(StepRecord{step.role, static_cast<int>(step.runs.size())});
  record.pass = step.pass;
  for (const Run& run : step.runs) {
    record.rows += static_cast<int>(run.tokens.size());
    record.launched_ahead = record.launched_ahead || run.tokens.front() == kLastDrawn;
  }
  return script_;
}

Assessment ScriptedBackend::assess(const Plan& plan, const Limits& limits) const {
  return {
      .kernels = std::vector<KernelChoice>(plan.ops.size(), {"script", "script"}),
      .memory = {.weights = kWeightBytes, .cache = kPageBytes * std::reduce(limits.pages.begin(), limits.pages.end())}};
}

std::unique_ptr<Program> ScriptedBackend::compile(const Plan& plan, const Limits& limits) {
  return std::make_unique<ScriptedProgram>(*this, plan, limits);
}

}  // namespace sluice::scripted
