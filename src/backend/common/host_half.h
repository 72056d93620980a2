#pragma once

#include <array>
#include <span>
#include <vector>

#include "backend/backend.h"
#include "backend/common/flat_step.h"
#include "backend/common/step_checker.h"

namespace sluice {

// What a device leaves in the host's memory for one step.
struct Delivery {
  const DrawResult* draws = nullptr;  // one an output
  const float* logits = nullptr;      // [outputs, vocabulary], of which only the kept rows are written
  const float* port = nullptr;        // all of the port to the host, if there is one
};

// The half of a program that is the same on every device. It checks and flattens steps, gives each step in flight its
// place, and makes results of what the device delivers.
class HostHalf : public Program {
 public:
  void submit(const Step& step) final;
  std::span<const OutputResult> collect() final;
  void copy_page(int pool, PageId from, PageId to) final;

 protected:
  // The plan must outlive it.
  HostHalf(const Plan& plan, Limits limits);

  virtual void launch(const FlatStep& step) = 0;
  virtual Delivery wait(int place) = 0;
  virtual void copy_checked_page(int pool, PageId from, PageId to) = 0;
  // MediaLayout::size floats.
  virtual float* media_port() = 0;

  const Plan& plan() const { return plan_; }
  const Limits& limits() const { return limits_; }
  void check_page(int pool, PageId page) const { checker_.check_page(pool, page); }
  void check_part(PageId page, const PagePart& part, const HostBlock& block) const;
  // Makes the next step take the first place, if none is in flight.
  void rewind_if_idle();

 private:
  struct Flight {
    int64_t image_floats = 0;        // that an Image step delivers
    std::vector<bool> keeps_logits;  // one an output
    std::vector<OutputResult> results;
    size_t vector_width = 0;
  };

  const Plan& plan_;
  const Limits limits_;
  StepChecker checker_;
  Flattener flattener_;
  std::array<Flight, kMaxStepsInFlight> flights_;
  int64_t submitted_ = 0;
  int64_t collected_ = 0;
};

// The length of the rows in Delivery::logits.
inline int logits_width(const Plan& plan) { return plan.generates() ? plan.vocabulary() : 0; }

}  // namespace sluice
