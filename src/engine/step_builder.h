#pragma once

#include <vector>

#include "cache/cache.h"
#include "engine/drafting/drafting.h"
#include "engine/options.h"
#include "engine/roster.h"

namespace sluice {

// What the scheduler remembers of a step until its results come.
struct Flight {
  struct Part {
    SequencePtr sequence;
    int end = 0;              // the position after the run's last token
    int outputs = 0;          // for its last rows
    int draws = 0;            // by its last outputs
    int first_port_row = -1;  // of those draws
  };

  Role role = Role::Prompt;
  Clock::time_point begun;
  std::vector<Part> parts;  // one a run
  int rows = 0;
  int drafted = 0;
};

// Decides what goes into each step, and takes the pages for it.
class StepBuilder {
 public:
  // The references must outlive it.
  StepBuilder(const Workload& workload, bool roles_agree, Cache& cache, Roster& roster, Drafting& drafting);

  // Returns false if there is nothing of that role to do yet. `device_is_busy` if a step is in flight.
  bool build(Role role, bool device_is_busy);

  // Both are those of the last build.
  const Step& step() const { return step_; }
  Flight take_flight() { return std::move(flight_); }

 private:
  void fill_prompt_step();
  void fill_generated_step(bool device_is_busy);
  bool must_wait(const Sequence& sequence, bool device_is_busy);
  int legal_end(const Sequence& sequence, int furthest) const;
  void add_next_tokens(const SequencePtr& sequence);
  bool add_run(const SequencePtr& sequence, int end, int drafted = 0);
  void add_outputs(const Sequence& sequence, Flight::Part& part);

  const Limits limits_;
  const bool generates_;
  const bool needs_whole_runs_;
  const bool tiles_are_runs_;
  const bool roles_agree_;
  Cache& cache_;
  Roster& roster_;
  Drafting& drafting_;

  std::vector<SequencePtr> batch_;
  int spare_outputs_ = 0;  // beyond one for each run
  Step step_;
  Flight flight_;
};

}  // namespace sluice
