#pragma once

// A layer of experts for generated tokens, and for the few rows of a prompt that give outputs. It has the arithmetic
// that the CPU shares, wherever the experts lie. Routing stays on the device, so a step is still one graph.

#include <string>
#include <vector>

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/int8_gemv.h"

namespace sluice::cuda {

class Int8Experts {
 public:
  // `gated` has the gate and up matrices, in one part if they are `interleaved`.
  Int8Experts(Lowering& lowering, const Experts& op, const Matrix& gated, bool interleaved, const Matrix& down);

  const std::string& name() const { return name_; }
  void launch(const Batch& batch) const;

 private:
  void gate_groups(const Queue& queue, const Assignments& routes) const;

  std::string name_;
  NormSource in_;
  DeviceValue routes_;
  DeviceValue out_;
  bool accumulate_ = false;
  Gating gating_;
  bool has_gate_ = false;
  bool interleaved_ = false;
  int experts_ = 0;
  int hidden_width_ = 0;
  Matrix gated_;
  std::vector<Int8Matrix> first_;  // its parts
  Int8Matrix down_;

  const WorkSharing* sharing_ = nullptr;  // if any experts are offloaded

  VisitGroups groups_;
  Strip* inputs_ = nullptr;  // a row a token
  // A row a visit.
  float* gate_and_up_ = nullptr;
  Strip* hidden_ = nullptr;
  float* outputs_ = nullptr;
};

}  // namespace sluice::cuda
