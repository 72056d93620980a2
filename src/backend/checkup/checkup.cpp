#include "backend/checkup/checkup.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

#include "base/arithmetic.h"

namespace sluice::checkup {
namespace {

constexpr int kPromptTokens = 200;
constexpr int kGeneratedTokens = 66;
constexpr int kShownEvery = 16;  // of a prompt's rows
constexpr SamplerSettings kSampler{.temperature = 0.9F, .top_k = 200, .top_p = 0.9F, .min_p = 0.01F, .seed = 7};

// The sizes of a text's steps. Generated ones reach each of the kernels for a few rows.
struct Schedule {
  std::vector<int> prompt;
  std::vector<int> generated;
};

struct Rows {
  std::vector<std::vector<float>> logits;
  std::vector<Token> tokens;
};

// One sequence, whose tokens are fixed.
class Reader {
 public:
  Reader(Backend& backend, const Plan& plan, int prompt_rows) : plan_(plan), limits_(limits_for(plan, prompt_rows)) {
    program_ = backend.compile(plan, limits_);
    for (int position = 0; position < limits_.positions; ++position) tokens_.push_back(position * 7 % kVocabulary);
    pages_.resize(ceil_div(limits_.positions, kPageTokens));
    std::iota(pages_.rbegin(), pages_.rend(), 0);
  }

  static Limits limits_for(const Plan& plan, int prompt_rows) {
    const int positions = prompt_rows + kGeneratedTokens;
    return {.positions = positions,
            .prompt_rows = prompt_rows,
            .generated_rows = kGeneratedTokens,
            .outputs = kGeneratedTokens,
            .pages = std::vector<int>(plan.pools.size(), ceil_div(positions, kPageTokens))};
  }

  void rewind() { position_ = 0; }

  // Runs the next `count` tokens, with these outputs.
  std::span<const OutputResult> step(Role role, int count, std::vector<Output> outputs) {
    Run run{.position = position_, .tokens = std::span(tokens_).subspan(position_, count)};
    const std::array<PageId, 2> apart{position_ == 0 ? kNoPage : steps_ % 2, (steps_ + 1) % 2};
    const std::array<PageId, 2> in_place{position_ == 0 ? kNoPage : 0, 0};
    for (const Retention& pool : plan_.pools) {
      const std::span<const PageId> states = pool.writing == Retention::Writing::InPlace ? in_place : apart;
      run.page_tables.push_back(pool.rule == Retention::Rule::State ? states : std::span<const PageId>(pages_));
    }
    program_->submit({.role = role, .runs = {std::move(run)}, .outputs = std::move(outputs)});
    position_ += count;
    ++steps_;
    return program_->collect();
  }

  Rows read(const Schedule& schedule) {
    Rows rows;
    rewind();
    for (const int count : schedule.prompt) keep(Role::Prompt, count, rows);
    for (const int count : schedule.generated) keep(Role::Generated, count, rows);
    return rows;
  }

 private:
  void keep(Role role, int count, Rows& rows) {
    std::vector<Output> outputs;
    for (int row = 0; row < count; ++row) {
      if (role == Role::Generated || (position_ + row) % kShownEvery == 0)
        outputs.push_back({.row = row, .keep_logits = true, .draw = Draw{.settings = kSampler}});
    }
    for (const OutputResult& result : step(role, count, std::move(outputs))) {
      rows.logits.emplace_back(result.logits.begin(), result.logits.end());
      rows.tokens.push_back(result.token);
    }
  }

  const Plan& plan_;
  Limits limits_;
  std::unique_ptr<Program> program_;
  std::vector<Token> tokens_;
  std::vector<PageId> pages_;
  int position_ = 0;
  int steps_ = 0;
};

double typical_length(const Rows& rows) {
  double squares = 0;
  for (const std::vector<float>& row : rows.logits)
    squares += std::inner_product(row.begin(), row.end(), row.begin(), 0.0);
  return std::sqrt(squares / static_cast<double>(rows.logits.size()));
}

// Infinite for a row that is not finite.
double distance(const std::vector<float>& row, const std::vector<float>& expected) {
  double squares = 0;
  for (size_t index = 0; index < expected.size(); ++index) squares += std::pow(row[index] - expected[index], 2);
  return std::isfinite(squares) ? std::sqrt(squares) : std::numeric_limits<double>::infinity();
}

std::string kernels_of(const Assessment& assessment, Role role) {
  std::string names;
  for (const KernelChoice& kernels : assessment.kernels)
    names += (names.empty() ? "" : "; ") + (role == Role::Prompt ? kernels.prompt : kernels.generated);
  return names;
}

// The least of a few, after one that may have had to load its kernels.
double seconds_of(int times, const auto& work) {
  work();
  std::chrono::duration<double> least = std::chrono::hours(1);
  for (int time = 0; time < times; ++time) {
    const auto start = std::chrono::steady_clock::now();
    work();
    least = std::min<decltype(least)>(least, std::chrono::steady_clock::now() - start);
  }
  return least.count();
}

}  // namespace

Verdict run_trial(const Trial& trial, Backend& device, Backend& reference) {
  const Plan plan = trial.plan();
  const Assessment assessment = device.assess(plan, Reader::limits_for(plan, kPromptTokens));
  if (!assessment.refusals.empty()) return {.kind = Verdict::Kind::Unsupported, .detail = assessment.refusals.front()};

  const Schedule schedule{{2 * kPageTokens, kPromptTokens - 2 * kPageTokens}, {1, 1, 4, 20, 40}};
  const Rows expected = Reader(reference, plan, kPromptTokens).read(schedule);
  Reader reader(device, plan, kPromptTokens);
  const Rows rows = reader.read(schedule);
  const Rows again = reader.read({{kPromptTokens}, {52, 12, 2}});

  Verdict verdict;
  const double length = typical_length(expected);
  for (size_t row = 0; row < rows.logits.size(); ++row) {
    const std::vector<float>& logits = rows.logits[row];
    const double error = distance(logits, expected.logits[row]) / length;
    verdict.error = std::max(verdict.error, error);
    std::string fault;
    if (error > kTolerance) {
      fault = fmt::format("is off by {:.0f}%", 100 * error);
    } else if (std::memcmp(logits.data(), again.logits[row].data(), logits.size() * sizeof(float)) != 0) {
      fault = "has other bits in a step of another size";
    } else if (trial.draws && rows.tokens[row] != expected.tokens[row]) {
      fault = "draws another token";
    }
    if (fault.empty()) continue;
    const bool in_prompt = row + kGeneratedTokens < rows.logits.size();
    const size_t position = in_prompt ? row * kShownEvery : kPromptTokens + kGeneratedTokens + row - rows.logits.size();
    return {Verdict::Kind::Wrong, error,
            fmt::format("{} token {} {} ({})", in_prompt ? "prompt" : "generated", position, fault,
                        kernels_of(assessment, in_prompt ? Role::Prompt : Role::Generated))};
  }
  return verdict;
}

Speeds time_products(Backend& device, bool is_slow) {
  // The weights of a fast one are several times its L2 cache.
  const int width = is_slow ? 1024 : 4096;
  const int hidden = is_slow ? 2048 : 14336;
  const int layers = is_slow ? 2 : 4;
  const int rows = is_slow ? 64 : 1024;
  const Plan plan = timed_plan(width, hidden, layers);
  Reader reader(device, plan, rows);
  const auto seconds = [&](Role role, int count, int times) {
    return seconds_of(times, [&] {
      reader.rewind();
      reader.step(role, count, {{.row = count - 1}});
    });
  };
  const int64_t weights = int64_t{3} * width * hidden * layers;
  return {
      .prompt_rows = rows,
      .prompt_flops = 2.0 * static_cast<double>(weights) * rows / seconds(Role::Prompt, rows, 3),
      .generated_bytes = static_cast<double>(stored_bytes(Format::Q4_K, weights)) / seconds(Role::Generated, 1, 20)};
}

}  // namespace sluice::checkup
