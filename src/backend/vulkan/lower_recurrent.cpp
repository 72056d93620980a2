// ShortConvolution, GatedDelta and SelectiveScan.

#include <array>
#include <bit>

#include "backend/vulkan/lowering.h"
#include "base/error.h"

namespace sluice::vulkan {
namespace {

struct ConvolutionArguments {
  PageTables tables;
  Address source, taps, target, rows, runs, states, journal;
  int columns;
};
struct DeltaArguments {
  PageTables tables;
  Address source, gates, decay_rates, target, runs, states, source_journal, gates_journal;
  int key_heads, value_heads, value_size, tiled;
};
struct DeltaLayerArguments {
  DeltaArguments delta;
  Address convolution_pages, weights, convolution_states, output_gates;
};
struct ScanArguments {
  PageTables tables;
  Address source, steps, decay_rates, skips, target, runs, states, source_journal, steps_journal;
  int heads, size, groups;
};

// A workgroup of a recurrence has some columns of a state, each cut into slices.
constexpr int kSlices = 8;
constexpr int kColumns = 16;
constexpr int kMostStateRows = 512;
constexpr int kChunkColumns = 32;  // of a workgroup that takes a prompt in chunks

Address journal(Lowering& lowering, Value value) {
  return lowering.workspace.take(4 * journal_rows(lowering.limits) * lowering[value].width).address;
}

// The taps, and then the bias.
std::vector<float> numbers_of(const ShortConvolution& op) {
  std::vector<float> numbers;
  for (const std::vector<float>& tap : op.taps) numbers.insert(numbers.end(), tap.begin(), tap.end());
  numbers.insert(numbers.end(), op.bias.begin(), op.bias.end());
  return numbers;
}

Stage convolution_stage(Lowering& lowering, const ShortConvolution& op, Address taps, Address journal) {
  const ConvolutionArguments fixed{.tables = lowering.tables(op.slot),
                                   .source = lowering[op.in].address,
                                   .taps = taps,
                                   .target = lowering[op.out].address,
                                   .states = lowering.cache.address(op.slot),
                                   .journal = journal,
                                   .columns = lowering[op.in].width};
  const int threads = lowering.tuning.row_threads();
  const Pipeline* convolve =
      lowering.pipeline({"convolution",
                         {threads, lowering.cache.segment_bytes(), static_cast<int>(op.taps.size()),
                          static_cast<int>(activation_code(op.activation)), !op.bias.empty()}});
  return {{"convolution", "convolution"}, [=](const Batch& batch) {
            ConvolutionArguments arguments = fixed;
            arguments.rows = batch.token_rows;
            arguments.runs = batch.runs;
            batch.recorder.dispatch(convolve, arguments, {ceil_div(fixed.columns, threads), batch.shape.tokens},
                                    {{fixed.source}, {fixed.target}});
          }};
}

// `journaled` is the value whose drafted rows are kept, beside the gates'.
DeltaArguments delta_arguments(Lowering& lowering, const GatedDelta& op, Value journaled) {
  require(op.heads.key_size <= kMostStateRows, "a recurrent layer has keys of {}, and the limit is {}",
          op.heads.key_size, kMostStateRows);
  return {.tables = lowering.tables(op.slot),
          .source = lowering[op.qkv].address,
          .gates = lowering[op.gates].address,
          .decay_rates = lowering.weights.put(op.decay_rates),
          .target = lowering[op.out].address,
          .states = lowering.cache.address(op.slot),
          .source_journal = journal(lowering, journaled),
          .gates_journal = journal(lowering, op.gates),
          .key_heads = op.heads.keys,
          .value_heads = op.heads.values,
          .value_size = op.heads.value_size,
          .tiled = op.heads.tiled};
}

Stage delta_stage(Lowering& lowering, const DeltaHeads& heads, const DeltaArguments& fixed) {
  const int segment_bytes = lowering.cache.segment_bytes();
  const bool has_chunks = heads.key_size % 16 == 0 && heads.key_size <= 128 && heads.value_size % 4 == 0 &&
                          lowering.tuning.shared_bytes >= 20 << 10;
  const Pipeline* by_token =
      lowering.pipeline({"gated_delta", {kSlices * kColumns, segment_bytes, heads.key_size, kSlices}});
  const Pipeline* by_chunk =
      has_chunks ? lowering.pipeline({"delta_chunks", {4 * kChunkColumns, segment_bytes, heads.key_size}}) : nullptr;
  return {{has_chunks ? "chunked gated delta" : "gated delta", "gated delta"}, [=](const Batch& batch) {
            const bool chunks = has_chunks && batch.role == Role::Prompt;
            DeltaArguments arguments = fixed;
            arguments.runs = batch.runs;
            batch.recorder.dispatch(
                chunks ? by_chunk : by_token, arguments,
                {ceil_div(heads.value_size, chunks ? kChunkColumns : kColumns), heads.values, batch.shape.runs},
                {{fixed.source, fixed.gates}, {fixed.target}},
                int64_t{8} * batch.shape.tokens * heads.values * heads.key_size * heads.value_size);
          }};
}

// Of a workgroup whose registers hold a head's state, in whole slices; or 0.
int layer_threads(const Tuning& tuning, const DeltaHeads& heads) {
  const int elements = heads.key_size * heads.value_size;
  const int threads = tuning.large_workgroups && elements % 2048 == 0 ? 512 : 256;
  const bool fits = heads.value_size % 16 == 0 && threads % heads.value_size == 0 && elements % (4 * threads) == 0 &&
                    elements <= 64 * threads && heads.key_size <= 256;
  return fits ? threads : 0;
}

bool is_one_layer(const Lowering& lowering, const ShortConvolution& convolution, const GatedDelta& delta,
                  const Combine& norm) {
  const auto is_passed_on = [&](Value out, Value in) { return out == in && lowering.readers[out.id].size() == 1; };
  const int width = lowering[delta.out].width;
  return is_passed_on(convolution.out, delta.qkv) && is_passed_on(delta.out, norm.in) &&
         lowering.readers[convolution.in.id].back() == lowering.op && convolution.bias.empty() &&
         convolution.activation == Activation::Silu && convolution.taps.size() <= 4 &&
         layer_threads(lowering.tuning, delta.heads) != 0 && norm.norm && norm.norm->is_plain() &&
         norm.norm->group_size() == delta.heads.value_size && norm.gate && lowering[*norm.gate].width == width &&
         lowering[norm.out].width == width && !norm.gating.clamped && is_sigmoidal(norm.gating.activation) &&
         norm.activation == Activation::Identity && !norm.residual && norm.scale == 1 && norm.softcap == 0;
}

}  // namespace

Stage lower(Lowering& lowering, const ShortConvolution& op) {
  const Address taps = lowering.weights.put(numbers_of(op));
  return convolution_stage(lowering, op, taps, journal(lowering, op.in));
}

Stage lower(Lowering& lowering, const GatedDelta& op) {
  return delta_stage(lowering, op.heads, delta_arguments(lowering, op, op.qkv));
}

bool lower_delta_layer(Lowering& lowering, std::vector<Stage>& stages) {
  const auto* convolution = lowering.op_at<ShortConvolution>(lowering.op);
  const auto* delta = lowering.op_at<GatedDelta>(lowering.op + 1);
  const auto* norm = lowering.op_at<Combine>(lowering.op + 2);
  if (!lowering.tuning.fuses || convolution == nullptr || delta == nullptr || norm == nullptr ||
      !is_one_layer(lowering, *convolution, *delta, *norm)) {
    return false;
  }
  std::vector<float> numbers = numbers_of(*convolution);
  numbers.insert(numbers.end(), norm->norm->weight.begin(), norm->norm->weight.end());
  DeltaLayerArguments fixed{.delta = delta_arguments(lowering, *delta, convolution->in),
                            .convolution_pages = lowering.tables(convolution->slot).pages,
                            .weights = lowering.weights.put(numbers),
                            .convolution_states = lowering.cache.address(convolution->slot),
                            .output_gates = lowering[*norm->gate].address};
  // A prompt has no drafts, and so its stages keep no journal.
  const std::array for_prompts{convolution_stage(lowering, *convolution, fixed.weights, 0),
                               delta_stage(lowering, delta->heads, fixed.delta), lower(lowering, *norm)};
  fixed.delta.source = lowering[convolution->in].address;
  fixed.delta.target = lowering[norm->out].address;
  const Pipeline* layer = lowering.pipeline(
      {"delta_layer",
       {layer_threads(lowering.tuning, delta->heads), lowering.cache.segment_bytes(), delta->heads.key_size,
        delta->heads.value_size, static_cast<int>(convolution->taps.size()),
        static_cast<int>(activation_code(norm->gating.activation)), std::bit_cast<int>(norm->norm->epsilon)}});
  const auto record_layer = [=](const Batch& batch) {
    DeltaLayerArguments arguments = fixed;
    arguments.delta.runs = batch.runs;
    batch.recorder.dispatch(layer, arguments, {1, fixed.delta.value_heads, batch.shape.runs},
                            {{fixed.delta.source, fixed.delta.gates, fixed.output_gates}, {fixed.delta.target}});
  };
  // A step without outputs may end with the recurrence, so that stage is the one that does all.
  for (const Stage& stage : for_prompts) {
    stages.push_back(
        {{stage.kernels.prompt, "delta layer"}, [=, is_delta = &stage == &for_prompts[1]](const Batch& batch) {
           if (batch.role == Role::Prompt) return stage.record(batch);
           if (is_delta) record_layer(batch);
         }});
  }
  return true;
}

Stage lower(Lowering& lowering, const SelectiveScan& op) {
  const ScanHeads heads = op.heads;
  require(heads.state_size <= kMostStateRows, "a Mamba-2 state has {} rows, and the limit is {}", heads.state_size,
          kMostStateRows);
  const ScanArguments fixed{.tables = lowering.tables(op.slot),
                            .source = lowering[op.in].address,
                            .steps = lowering[op.steps].address,
                            .decay_rates = lowering.weights.put(op.decay_rates),
                            .skips = lowering.weights.put(op.skips),
                            .target = lowering[op.out].address,
                            .states = lowering.cache.address(op.slot),
                            .source_journal = journal(lowering, op.in),
                            .steps_journal = journal(lowering, op.steps),
                            .heads = heads.heads,
                            .size = heads.size,
                            .groups = heads.groups};
  const Pipeline* scan = lowering.pipeline(
      {"selective_scan", {kSlices * kColumns, lowering.cache.segment_bytes(), heads.state_size, kSlices}});
  return {{"selective scan", "selective scan"}, [=](const Batch& batch) {
            ScanArguments arguments = fixed;
            arguments.runs = batch.runs;
            batch.recorder.dispatch(scan, arguments, {ceil_div(heads.size, kColumns), heads.heads, batch.shape.runs},
                                    {{fixed.source, fixed.steps}, {fixed.target}},
                                    int64_t{4} * batch.shape.tokens * heads.heads * heads.state_size * heads.size);
          }};
}

}  // namespace sluice::vulkan
