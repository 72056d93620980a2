// Feed and Emit.

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/embed.h"
#include "backend/cuda/ops/emit.h"

namespace sluice::cuda {
namespace {

Stage relay(const float* from, float* to, int width) {
  return {{"copy", "copy"}, [=](const Batch& batch) {
            const size_t bytes = sizeof(float) * batch.shape.rows * width;
            check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, batch.queue.stream), "relaying rows");
          }};
}

}  // namespace

Stage lower(Lowering& lowering, const Feed& op) {
  const int width = lowering.plan[op.out].width;
  if (lowering.plan.ports[op.port].relays) return relay(lowering.mailbox.port(op.port), lowering.floats(op.out), width);
  const View port{.floats = lowering.mailbox.port(op.port), .width = width};
  float* out = lowering.floats(op.out);
  return {{"gather", "gather"}, [=](const Batch& batch) {
            gather_rows(batch.queue, port, {batch.port_rows, batch.shape.rows, width, out});
          }};
}

Stage lower(Lowering& lowering, const Emit& op) {
  const float* in = lowering.floats(op.in);
  const int width = lowering.plan[op.in].width;
  float* port = lowering.mailbox.port(op.port);
  if (lowering.plan.ports[op.port].relays) return relay(in, port, width);
  return {{"scatter", "scatter"}, [=](const Batch& batch) {
            emit_rows(batch.queue, {in, batch.shape.outputs, width, batch.output_port_rows, port});
          }};
}

}  // namespace sluice::cuda
