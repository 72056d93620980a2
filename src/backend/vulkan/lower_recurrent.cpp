// ShortConvolution, GatedDelta and SelectiveScan.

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
struct ScanArguments {
  PageTables tables;
  Address source, steps, decay_rates, skips, target, runs, states, source_journal, steps_journal;
  int heads, size, groups;
};

// A workgroup of a recurrence has some columns of a state, each cut into slices.
constexpr int kSlices = 8;
constexpr int kColumns = 16;
constexpr int kMostStateRows = 512;

Address journal(Lowering& lowering, Value value) {
  return lowering.workspace.take(4 * journal_rows(lowering.limits) * lowering[value].width).address;
}

}  // namespace

Stage lower(Lowering& lowering, const ShortConvolution& op) {
  std::vector<float> taps;
  for (const std::vector<float>& tap : op.taps) taps.insert(taps.end(), tap.begin(), tap.end());
  taps.insert(taps.end(), op.bias.begin(), op.bias.end());
  const ConvolutionArguments fixed{.tables = lowering.tables(op.slot),
                                   .source = lowering[op.in].address,
                                   .taps = lowering.weights.put(taps),
                                   .target = lowering[op.out].address,
                                   .states = lowering.cache.address(op.slot),
                                   .journal = journal(lowering, op.in),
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

Stage lower(Lowering& lowering, const GatedDelta& op) {
  const DeltaHeads heads = op.heads;
  require(heads.key_size <= kMostStateRows, "a recurrent layer has keys of {}, and the limit is {}", heads.key_size,
          kMostStateRows);
  const DeltaArguments fixed{.tables = lowering.tables(op.slot),
                             .source = lowering[op.qkv].address,
                             .gates = lowering[op.gates].address,
                             .decay_rates = lowering.weights.put(op.decay_rates),
                             .target = lowering[op.out].address,
                             .states = lowering.cache.address(op.slot),
                             .source_journal = journal(lowering, op.qkv),
                             .gates_journal = journal(lowering, op.gates),
                             .key_heads = heads.keys,
                             .value_heads = heads.values,
                             .value_size = heads.value_size,
                             .tiled = heads.tiled};
  const Pipeline* delta =
      lowering.pipeline({"gated_delta", {kSlices * kColumns, lowering.cache.segment_bytes(), heads.key_size, kSlices}});
  return {{"gated delta", "gated delta"}, [=](const Batch& batch) {
            DeltaArguments arguments = fixed;
            arguments.runs = batch.runs;
            batch.recorder.dispatch(delta, arguments,
                                    {ceil_div(heads.value_size, kColumns), heads.values, batch.shape.runs},
                                    {{fixed.source, fixed.gates}, {fixed.target}},
                                    int64_t{8} * batch.shape.tokens * heads.values * heads.key_size * heads.value_size);
          }};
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
