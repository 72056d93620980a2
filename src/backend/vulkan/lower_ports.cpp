// Feed and Emit.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct PortArguments {
  Address port, value, rows;
  int columns, emits, relays;
};

Stage copy_stage(Lowering& lowering, int port, Value value, bool emits) {
  const DeviceValue own = lowering[value];
  const Address rows = lowering.mailbox.port(port);
  const bool relays = lowering.plan.ports[port].relays;
  const int threads = lowering.tuning.row_threads();
  const Pipeline* copy = lowering.pipeline({"port", {threads}});
  return {{"copy rows", "copy rows"}, [=](const Batch& batch) {
            batch.recorder.dispatch(copy,
                                    PortArguments{rows, own.address, batch.rows(own.extent), own.width, emits, relays},
                                    {ceil_div(own.width, threads), batch.count(own.extent)},
                                    {{emits ? own.address : rows}, {emits ? rows : own.address}});
          }};
}

}  // namespace

Stage lower(Lowering& lowering, const Feed& op) { return copy_stage(lowering, op.port, op.out, false); }

Stage lower(Lowering& lowering, const Emit& op) { return copy_stage(lowering, op.port, op.in, true); }

}  // namespace sluice::vulkan
