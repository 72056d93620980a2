#pragma once

// Turns each op into a stage, which records its dispatches. An op that cannot run throws.

#include "backend/vulkan/cpu_experts.h"
#include "backend/vulkan/expert_traffic.h"
#include "backend/vulkan/mailbox.h"
#include "backend/vulkan/paged_cache.h"
#include "backend/vulkan/tuning.h"

namespace sluice::vulkan {

using Extent = ValueInfo::Rows;

// F32 rows, without padding.
struct DeviceValue {
  Address address = 0;
  int width = 0;
  Extent extent = Extent::Tokens;
};

// Memory that an op uses between its own dispatches. Each kind is as large as the op that needs most.
enum class Scratch { Operand, Scales, Gates, Hidden, Results, Blocks, Weights, Count };
template <class T>
struct PerScratch : std::array<T, static_cast<size_t>(Scratch::Count)> {
  T& operator[](Scratch kind) { return this->at(static_cast<size_t>(kind)); }
  const T& operator[](Scratch kind) const { return this->at(static_cast<size_t>(kind)); }
};

// How an operand holds a line: as F32, as F16, as bytes with a scale for every 32, or as F16 with the middle two of
// each four crossed.
enum class Encoding { Floats, Halves, Bytes, CrossedHalves };

// What a product's input was prepared from.
struct Operand {
  Value source;
  Address norm = 0;
  float epsilon = 0;
  Encoding encoding = Encoding::Floats;

  bool operator==(const Operand&) const = default;
};

// A buffer keeps its contents for this many ops after the last that uses it. So neighbouring ops, such as a router and
// a shared expert, can run side by side, and a stage can do the work of an op before it.
constexpr int kRestingOps = 6;

// A step that is being recorded.
struct Batch : StepAddresses {
  Recorder& recorder;
  const PerScratch<Address>& scratch;
  StepShape shape;
  Role role;
  std::span<const Run> prompt_runs;  // or those of a block of drafts, which is recorded anew for each step too
  std::span<const FlatSpan> spans;
  mutable Operand operand{};  // that is in the scratch memory

  int count(Extent extent) const { return extent == Extent::Tokens ? shape.tokens : shape.outputs; }
  Address rows(Extent extent) const { return extent == Extent::Tokens ? token_rows : output_rows; }
  // Whether the prompt's kernels apply. Selected rows are few and far apart, so they go as generated ones do.
  bool is_prefill(Extent extent) const { return role == Role::Prompt && extent == Extent::Tokens; }
};

struct Stage {
  KernelChoice kernels;
  std::function<void(const Batch&)> record;
};

class NgramTables;

struct Lowering {
  const Plan& plan;
  const Limits& limits;
  const Tuning& tuning;
  const PagedCache& cache;
  const Mailbox& mailbox;
  Arena& workspace;
  WeightStore& weights;
  NgramTables& ngrams;
  Pipelines* pipelines;  // null while assessing
  ExpertTraffic& traffic;
  CpuExperts* cpu_experts = nullptr;  // if the CPU computes those in the host's memory
  std::vector<Address> buffers;
  PerScratch<int64_t> scratch_bytes{};
  int patches = 0;                          // ValueInfo::patches of the op at hand
  std::vector<std::vector<int>> readers{};  // the ops that read each value, in order
  int op = 0;                               // that is being lowered

  DeviceValue operator[](Value value) const {
    return {buffers[plan[value].buffer], plan[value].width, plan[value].rows};
  }
  const Pipeline* pipeline(const Kernel& kernel) const {
    return pipelines != nullptr ? pipelines->request(kernel) : nullptr;
  }
  PageTables tables(int slot) const { return mailbox.tables(plan.slots[slot].pool); }
  uint32_t cache_format(const CacheView& view) const { return PagedCache::format_code(plan.slots[view.slot].format); }
  void reserve(Scratch kind, int64_t bytes) { scratch_bytes[kind] = std::max(scratch_bytes[kind], bytes); }

  // The op at `index`, if it is a T.
  template <class T>
  const T* op_at(int index) const {
    return index >= 0 && index < std::ssize(plan.ops) ? std::get_if<T>(&plan.ops[index]) : nullptr;
  }

  // The most rows of any step, and of one that is not a prefill.
  int64_t most_rows(Extent extent) const {
    return extent == Extent::Tokens ? std::max(most_prompt_rows(plan, limits, patches), limits.generated_rows)
                                    : limits.outputs;
  }
  int64_t most_decode_rows(Extent extent) const {
    return extent == Extent::Tokens ? limits.generated_rows : limits.outputs;
  }
};

// These two are as the shaders take them.
inline uint32_t activation_code(Activation activation) { return static_cast<uint32_t>(activation) + 1; }

struct DeviceGating {
  static constexpr uint32_t kClampedSilu = 8;
  uint32_t kind = 0;
  float slope = 0;
  float limit = 0;

  static DeviceGating of(const Gating& gating) {
    return {gating.clamped ? kClampedSilu : activation_code(gating.activation), gating.slope, gating.limit};
  }
};

// The arguments of two shaders that several ops use.
struct CombineArguments {
  static constexpr int kPlainStretch = 512;  // where no norm sets one
  Address source, norm, gate, target;
  int source_pitch, first_column, columns, stretch, gate_columns, adds;
  float epsilon, scale, softcap;
  DeviceGating gating;
  uint32_t activation = activation_code(Activation::Identity);
  int subtracts_mean = 0, norm_groups = 1, has_bias = 0;
};
struct CopyArguments {
  Address source, target, selection;
  int columns, source_pitch, target_pitch;
};

// Each frequency as a 64-bit fraction of a turn, and then each one's axis.
std::vector<uint64_t> turns_of(const Rope& rope);
// Appends the stages of a DeltaNet layer's three ops, if they come next and one shader can do them.
bool lower_delta_layer(Lowering& lowering, std::vector<Stage>& stages);

Stage lower(Lowering& lowering, const Embed& op);
Stage lower(Lowering& lowering, const Linear& op);
Stage lower(Lowering& lowering, const GatedLinear& op);
Stage lower(Lowering& lowering, const HeadLinear& op);
Stage lower(Lowering& lowering, const Combine& op);
Stage lower(Lowering& lowering, const Route& op);
Stage lower(Lowering& lowering, const Experts& op);
Stage lower(Lowering& lowering, const RopeAndStore& op);
Stage lower(Lowering& lowering, const RopeAndStoreLatent& op);
Stage lower(Lowering& lowering, const Attention& op);
Stage lower_sparse(Lowering& lowering, const Attention& op);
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

}  // namespace sluice::vulkan
