#pragma once

// Tries a device's kernels against another's, with no model, so that a user can test a card that we do not have.

#include <string>

#include "backend/backend.h"
#include "backend/checkup/trials.h"

namespace sluice::checkup {

// Of a typical row's length. Two devices round a product's inputs in their own ways, and a wrong kernel is far beyond
// this.
constexpr double kTolerance = 0.1;

struct Verdict {
  enum class Kind { Right, Wrong, Unsupported };
  Kind kind = Kind::Right;
  double error = 0;    // of the worst row
  std::string detail;  // what is wrong, and the kernels that ran; or the refusal
};

// Runs a prompt and generated tokens on both, and on the device once more in other steps, which must change no bit.
// Throws if the device fails.
Verdict run_trial(const Trial& trial, Backend& device, Backend& reference);

// Of products by Q4_K matrices.
struct Speeds {
  int prompt_rows = 0;
  double prompt_flops = 0;     // a second
  double generated_bytes = 0;  // of weights, a second
};
// A device that `is_slow` gets less to do.
Speeds time_products(Backend& device, bool is_slow);

}  // namespace sluice::checkup
