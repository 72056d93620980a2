#pragma once

#include <map>
#include <utility>
#include <vector>

#include "backend/backend.h"
#include "backend/cuda/arena.h"
#include "backend/cuda/batch.h"
#include "backend/cuda/ops/view.h"

namespace sluice::cuda {

// Where a value lives: as floats, or as a 16-bit operand that holds it times `scale`. encodings.h chooses.
struct DeviceValue {
  std::byte* data = nullptr;
  int width = 0;
  ValueInfo::Rows extent = ValueInfo::Rows::Tokens;
  bool is_operand = false;
  float scale = 1;
  float* token_scales = nullptr;  // if each row has a scale of its own: what undoes it

  float* floats() const { return reinterpret_cast<float*>(data); }
  int rows(const Batch& batch) const {
    return extent == ValueInfo::Rows::Tokens ? batch.shape.rows : batch.shape.outputs;
  }
  // The rows that give logits are few, so they always take the kernels of generated tokens.
  bool is_prefill(const Batch& batch) const {
    return batch.shape.role == Role::Prompt && extent == ValueInfo::Rows::Tokens;
  }
  // In the layout that this step's products read.
  Operand operand(const Batch& batch) const;
  View view(const Batch& batch) const;
  // For a kernel that writes only the true columns.
  Operand operand_with_cleared_padding(const Batch& batch) const;
};

enum class Scratch {
  Operand,
  Result,
  Queries,
  GateAndUp,
  ExpertInputs,
  ExpertHidden,
  ExpertOutputs,
  ExpertTables,
  Fused,
  Int8Operand,
  DeltaChunks
};

// The device memory of a plan's values.
class Activations {
 public:
  Activations(const Plan& plan, const Limits& limits, Arena& arena);

  DeviceValue& operator[](Value value) { return values_.at(value.id); }

  // Memory that is free again when its op ends. An op may take one of each kind.
  std::byte* scratch(Scratch kind, int64_t bytes);
  // Calls place(arena) to count the bytes, and again to take them.
  void lay_out_scratch(Scratch kind, const auto& place) {
    Arena counter;
    place(counter);
    Arena arena(scratch(kind, counter.used()));
    place(arena);
  }
  DeviceValue scratch_operand(Scratch kind, int width, ValueInfo::Rows extent);

  // ValueInfo::patches of the op at hand, which the next two go by.
  void set_patches(int patches) { patches_ = patches; }
  // The most rows that a step can have.
  int capacity(ValueInfo::Rows extent) const;

 private:
  int64_t bytes(const DeviceValue& activation) const;

  const Plan& plan_;
  Limits limits_;
  int patches_ = 0;
  Arena& arena_;
  std::vector<DeviceValue> values_;
  std::map<Scratch, std::pair<std::byte*, int64_t>> scratch_;
};

}  // namespace sluice::cuda
