// What `sluice check` makes of a device with a fault.

#include "backend/checkup/checkup.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <cmath>

#include "backend/devices.h"

namespace sluice::checkup {
namespace {

using testing::HasSubstr;

// The CPU, with a fault that changes the last result of each step.
class FaultyDevice final : public Backend {
 public:
  using Fault = std::function<void(const Step& step, std::vector<float>& logits, Token& token)>;

  explicit FaultyDevice(Fault fault) : fault_(std::move(fault)) {}

  const DeviceInfo& device() const override { return cpu->device(); }
  Assessment assess(const Plan& plan, const Limits& limits) const override { return cpu->assess(plan, limits); }
  std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) override {
    auto program = std::make_unique<Faulty>();
    program->own = cpu->compile(plan, limits);
    program->fault = fault_;
    return program;
  }
  double measure_bandwidth() override { return 1; }

  std::unique_ptr<Backend> cpu = open_backend("cpu", {.threads = 1});

 private:
  struct Faulty final : Program {
    void submit(const Step& step) override {
      own->submit(step);
      const std::span<const OutputResult> right = own->collect();
      results.assign(right.begin(), right.end());
      logits.assign(right.back().logits.begin(), right.back().logits.end());
      fault(step, logits, results.back().token);
      results.back().logits = logits;
    }
    std::span<const OutputResult> collect() override { return results; }
    void copy_page(int /*pool*/, PageId /*from*/, PageId /*to*/) override {}
    int64_t page_bytes(int /*pool*/) const override { return 0; }
    std::unique_ptr<HostBlock> make_host_block(int64_t /*bytes*/) override { return nullptr; }
    Fence fence() override { return {}; }

    std::unique_ptr<Program> own;
    Fault fault;
    std::vector<OutputResult> results;
    std::vector<float> logits;
  };

  Fault fault_;
};

std::string complaint_about(FaultyDevice::Fault fault) {
  FaultyDevice device(std::move(fault));
  const std::vector<Trial> trials = all_trials();
  const Verdict verdict = run_trial(*std::ranges::find(trials, true, &Trial::draws), device, *device.cpu);
  EXPECT_EQ(verdict.kind, verdict.detail.empty() ? Verdict::Kind::Right : Verdict::Kind::Wrong);
  return verdict.detail;
}

TEST(Checkup, FindsEachKindOfFault) {
  using Logits = std::vector<float>;
  EXPECT_EQ(complaint_about([](const Step&, Logits&, Token&) {}), "");
  EXPECT_THAT(complaint_about([](const Step&, Logits& logits, Token&) { std::ranges::reverse(logits); }),
              HasSubstr("prompt token 112 is off by"));
  EXPECT_THAT(complaint_about([](const Step& step, Logits& logits, Token&) {
                if (step.role == Role::Generated) logits.back() = NAN;
              }),
              HasSubstr("generated token 200 is off by inf"));
  EXPECT_THAT(complaint_about([](const Step& step, Logits& logits, Token&) {
                if (step.outputs.size() == 20) logits.front() = std::nextafter(logits.front(), 100.0F);
              }),
              HasSubstr("generated token 225 has other bits"));
  EXPECT_THAT(complaint_about([](const Step&, Logits&, Token& token) { ++token; }), HasSubstr("draws another token"));
}

}  // namespace
}  // namespace sluice::checkup
