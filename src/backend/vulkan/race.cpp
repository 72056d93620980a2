#include "backend/vulkan/race.h"

#include <algorithm>
#include <chrono>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backend/vulkan/device/cache_file.h"
#include "checkpoint/blocks.h"
#include "plan/builder.h"

namespace sluice::vulkan {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRows = 4096;
constexpr int kWidth = 2048;
constexpr int kTokens = 128;
constexpr auto kWarmUp = std::chrono::milliseconds(150);  // for the clocks to rise

// Stops early once it has been faster than `rival`.
Clock::duration best_time(Backend& backend, const Plan& plan, Clock::duration rival) {
  const std::unique_ptr<Program> program = backend.compile(plan, {.positions = kTokens, .prompt_rows = kTokens});
  const std::vector<Token> tokens(kTokens);
  const Step step{.role = Role::Prompt, .runs = {{.tokens = tokens}}, .outputs = {{.row = 0}}};
  Clock::duration best = Clock::duration::max();
  // The first run may compile.
  const auto end = Clock::now() + kWarmUp;
  for (int run = 0; best >= rival && (run < 2 || Clock::now() < end); ++run) {
    const auto start = Clock::now();
    program->submit(step);
    program->collect();
    best = std::min(best, Clock::now() - start);
  }
  return best;
}

bool wins(Backend& gpu, Backend& cpu) {
  blocks::Q4_0 block{.d = 0x2000};
  block.low.fill(0x5a);
  const std::vector weights(kRows * kWidth / blocks::Q4_0::kWeights, block);
  const auto* bytes = reinterpret_cast<const std::byte*>(weights.data());
  PlanBuilder builder;
  const Value x = builder.embed({"table", Format::Q4_0, 1, kWidth, bytes});
  const Value shown = builder.select_rows(builder.linear({x}, {{{"matrix", Format::Q4_0, kRows, kWidth, bytes}}}));
  const Plan plan = std::move(builder).finish(shown);
  const Clock::duration cpus = best_time(cpu, plan, {});
  return best_time(gpu, plan, cpus) < cpus;
}

}  // namespace

bool outruns(Backend& gpu, Backend& cpu) {
  const std::string path = cache_file_path("faster", gpu.device().identity + cpu.device().description);
  std::string winner = read_cache_file(path);
  if (winner.empty()) {
    winner = wins(gpu, cpu) ? "gpu" : "cpu";
    write_cache_file(path, winner);
  }
  return winner == "gpu";
}

}  // namespace sluice::vulkan
