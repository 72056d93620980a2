// The ops on several residual streams.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct StreamArguments {
  Address source, gates, target;
  int streams, width, mixes, adds;
  float gain;
};

struct MatchArguments {
  Address first, second, target;
  int width;
};

Stage column_stage(const Lowering& lowering, const char* name, Extent extent, const StreamArguments& arguments) {
  const int threads = lowering.tuning.row_threads();
  const Pipeline* pipeline = lowering.pipeline({"streams", {threads}});
  return {{name, name}, [=](const Batch& batch) {
            batch.recorder.dispatch(pipeline, arguments, {ceil_div(arguments.width, threads), batch.count(extent)},
                                    {{arguments.source, arguments.gates}, {arguments.target}});
          }};
}

}  // namespace

Stage lower(Lowering& lowering, const MixStreams& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  return column_stage(lowering, "mix", out.extent,
                      {.source = in.address,
                       .gates = lowering[op.gates].address,
                       .target = out.address,
                       .streams = in.width / out.width,
                       .width = out.width,
                       .mixes = 1});
}

Stage lower(Lowering& lowering, const SpreadStreams& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  return column_stage(lowering, "spread", out.extent,
                      {.source = in.address,
                       .gates = op.gates ? lowering[*op.gates].address : 0,
                       .target = out.address,
                       .streams = out.width / in.width,
                       .width = in.width,
                       .adds = op.residual.has_value(),
                       .gain = op.gain});
}

Stage lower(Lowering& lowering, const MatchStreams& op) {
  const DeviceValue first = lowering[op.first];
  const DeviceValue out = lowering[op.out];
  const MatchArguments arguments{first.address, lowering[op.second].address, out.address, first.width / out.width};
  const Pipeline* pipeline = lowering.pipeline({"match_streams", {lowering.tuning.row_threads()}});
  return {{"match", "match"}, [=](const Batch& batch) {
            batch.recorder.dispatch(pipeline, arguments, {out.width, batch.count(out.extent)},
                                    {{arguments.first, arguments.second}, {arguments.target}});
          }};
}

}  // namespace sluice::vulkan
