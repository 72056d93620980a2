// Splice, Copy and Deliver.

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/copy.h"

namespace sluice::cuda {

Stage lower(Lowering& lowering, const Splice& op) {
  const int width = lowering.plan[op.out].width;
  const CopyArgs fixed{.from_pitch = brought_width(lowering.plan, op),
                       .to = lowering.floats(op.out),
                       .to_pitch = width,
                       .columns = width,
                       .adds = op.adds};
  return {{"copy", "none"}, [=, media = &lowering.media, first_column = op.first_column](const Batch& batch) {
            for (const auto& [span, first_row, offset] : media->spans()) {
              CopyArgs args = fixed;
              args.from = media->floats() + offset + first_column;
              args.to += first_row * args.to_pitch;
              args.rows = span->count;
              copy_columns(batch.queue, args);
            }
          }};
}

Stage lower(Lowering& lowering, const Copy& op) {
  const int columns = op.group * lowering.plan[op.in].width;
  const float* in = lowering.floats(op.in);
  const DeviceValue out = lowering.activations[op.out];
  return {{"copy", "copy"}, [=](const Batch& batch) {
            copy_columns(batch.queue,
                         {in, columns, out.floats() + op.first_column, out.width, out.rows(batch), columns, op.bounds});
          }};
}

Stage lower(Lowering& lowering, const Deliver& op) {
  const DeviceValue in = lowering.activations[op.in];
  return {{"copy", "none"}, [=, media = &lowering.media, pitch = lowering.plan.image.row_width](const Batch& batch) {
            float* to = media->floats() + media->layout().delivered + op.first_column;
            copy_columns(batch.queue, {in.floats(), in.width, to, pitch, in.rows(batch), in.width});
          }};
}

}  // namespace sluice::cuda
