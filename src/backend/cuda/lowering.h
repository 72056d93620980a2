#pragma once

// Turns each op into the launches that run it. Choosing the kernels is also the check that the op can run.

#include <any>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "backend/cuda/activations.h"
#include "backend/cuda/expert_traffic.h"
#include "backend/cuda/mailbox.h"
#include "backend/cuda/media_port.h"
#include "backend/cuda/ngram_tables.h"
#include "backend/cuda/ops/attention.h"
#include "backend/cuda/paged_cache.h"
#include "backend/cuda/settings.h"
#include "backend/cuda/weights/store.h"
#include "base/error.h"

namespace sluice::cuda {

struct Stage {
  KernelChoice kernels;
  std::function<void(const Batch&)> launch;
  std::any parts;  // what a fusion needs of it, as fusion.h lists
};

// What the ops of one program draw on.
struct Lowering {
  const Plan& plan;
  const Limits& limits;
  const BackendOptions& options;
  const Gpu& gpu;
  const PagedCache& cache;
  const Mailbox& mailbox;
  const MediaPort& media;
  Arena& workspace;
  const WorkSharing& sharing;
  ExpertTraffic& traffic;
  const NgramTables& ngrams;
  WeightStore weights;
  Activations activations;
  std::map<std::array<int, 4>, DecodeWorkspace> decode_workspaces;  // by the shape of the heads, and the rows
  // The input whose operand is in the scratch memory, so that the next product need not make it again.
  const Input* prepared_input = nullptr;
  DeviceValue prepared_operand;
  int op = 0;  // the index of the one at hand

  std::string_view instruction() const { return gpu.wgmma ? "wgmma" : "mma"; }

  // For an op that encodings.cpp lists as reading only floats.
  float* floats(Value value) { return activations[value].floats(); }
};

// The result of a kernel that writes a 16-bit operand. That is the value itself, unless its readers chose floats.
class OperandResult {
 public:
  OperandResult(Activations& activations, Value value, ElementType element = ElementType::F16);

  // Where the kernel writes. Its lowering sets the scales.
  DeviceValue& operand() { return value_.is_operand ? value_ : scratch_; }
  // Ends the stage with the conversion to floats, if there must be one.
  Stage deliver(Stage stage) const;

 private:
  DeviceValue& value_;
  DeviceValue scratch_;
  ElementType element_;
};

// How many of the first ops are Linears of one input, which can be one product.
size_t linears_in_one_product(std::span<const Op> ops);

// Each throws an Error that says what cannot run.
Stage lower(Lowering& lowering, const Embed& op);
Stage lower(Lowering& lowering, const Linear& op);
Stage lower(Lowering& lowering, std::span<const Linear* const> ops);
Stage lower(Lowering& lowering, const GatedLinear& op);
Stage lower(Lowering& lowering, const Route& op);
Stage lower(Lowering& lowering, const Experts& op);
Stage lower(Lowering& lowering, const RopeAndStore& op);
Stage lower(Lowering& lowering, const Attention& op);
Stage lower(Lowering& lowering, const HeadLinear& op);
Stage lower(Lowering& lowering, const Combine& op);
Stage lower(Lowering& lowering, const RopeAndStoreLatent& op);
Stage lower(Lowering& lowering, const ShortConvolution& op);
Stage lower(Lowering& lowering, const GatedDelta& op);
Stage lower(Lowering& lowering, const SelectiveScan& op);
Stage lower(Lowering& lowering, const NgramEmbed& op);
Stage lower(Lowering& lowering, const MixStreams& op);
Stage lower(Lowering& lowering, const SpreadStreams& op);
Stage lower(Lowering& lowering, const MatchStreams& op);
Stage lower(Lowering& lowering, const StoreBlockKeys& op);
Stage lower(Lowering& lowering, const SelectBlocks& op);
Stage lower(Lowering& lowering, const Hadamard& op);
Stage lower(Lowering& lowering, const BlockConvolution& op);
Stage lower(Lowering& lowering, const Candidates& op);
Stage lower(Lowering& lowering, const Pool& op);
Stage lower(Lowering& lowering, const SelectRows& op);
Stage lower(Lowering& lowering, const Feed& op);
Stage lower(Lowering& lowering, const Emit& op);
Stage lower(Lowering& lowering, const Splice& op);
Stage lower(Lowering& lowering, const Copy& op);
Stage lower(Lowering& lowering, const Deliver& op);
Stage lower(Lowering& lowering, const Sample& op);

}  // namespace sluice::cuda
