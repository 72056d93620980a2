#pragma once

// A back end without weights, for tests of the engine and its clients. Link sluice_scripted.
//
//   ScriptedBackend backend(say({5, 6, 2}));
//   const Plan plan = scripted_plan(vocabulary);
//   Engine engine(backend, {&plan, limits_for(plan, {.context = 1024, .parallel = 2, .prompt_rows = 64})});
//
// It runs any plan, so a Model can take it too. It holds the engine to the contract of backend.h, and reads each
// sequence's past back from its pages: a wrong page table changes the reply, or fails the step.

#include <functional>
#include <mutex>
#include <vector>

#include "backend/backend.h"

namespace sluice::scripted {

// What the logits of one row may depend on.
struct Past {
  std::span<const Token> tokens;  // up to the row's own; under a window alone, those outside it are 0
  int generated = 0;              // how many of the last were computed as Generated
  uint64_t digest = 0;            // of all that the row sees in every pool, with roles unless they agree
};

// Fills in the logits, which start at 0. May throw, as a lost device does.
using Script = std::function<void(const Past& past, std::span<float> logits)>;

// Every reply is exactly these tokens at any temperature, and then the last of them for ever. A guide or a ban that
// forbids the token gets the allowed one with the lowest id. It counts by role, so leave Options::roles_agree off.
Script say(std::vector<Token> reply);

// Logits that are a hash of the past, as a model with random weights gives.
Script babble();

// A plan with only a vocabulary and pools.
Plan scripted_plan(int vocabulary, std::vector<Retention> pools = {{}});

// The same with a drafting head, which is right about four times in five.
Plan with_head(Plan plan);

struct StepRecord {
  Role role = Role::Prompt;
  int runs = 0;
  int rows = 0;
  bool launched_ahead = false;  // it has a kLastDrawn
  Pass::Kind pass = Pass::Kind::Text;
};

struct Options {
  bool roles_agree = false;
  int64_t free_bytes = int64_t{1} << 30;
  int64_t host_bytes = int64_t{1} << 40;     // that it gives for pages
  std::function<void(const Step&)> on_step;  // at submit, on the engine's thread
  std::function<void(Role)> on_collect;      // where a device would take its time
};

// The memory that it assesses.
constexpr int64_t kWeightBytes = 1 << 20;
constexpr int64_t kPageBytes = 1 << 16;

class ScriptedBackend final : public Backend {
 public:
  explicit ScriptedBackend(Script script, Options options = {});

  // Takes effect from the next step. Any thread may call these two.
  void set_script(Script script);
  std::vector<StepRecord> steps() const;

  const DeviceInfo& device() const override { return device_; }
  Assessment assess(const Plan& plan, const Limits& limits) const override;
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override;
  double measure_bandwidth() override { return 1e9; }

 private:
  class ScriptedProgram;

  // Returns the script for the step.
  Script record(const Step& step);

  const Options options_;
  const DeviceInfo device_;
  mutable std::mutex mutex_;
  Script script_;
  std::vector<StepRecord> steps_;
};

}  // namespace sluice::scripted
