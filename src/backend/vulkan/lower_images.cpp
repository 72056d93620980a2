// Splice, Copy and Deliver.

#include "backend/vulkan/lowering.h"

namespace sluice::vulkan {
namespace {

struct ColumnArguments {
  Address source, target;
  int source_pitch, target_pitch, columns;
  Bounds bounds;
  int adds;
};

class Copier {
 public:
  explicit Copier(const Lowering& lowering)
      : threads_(lowering.tuning.row_threads()), pipeline_(lowering.pipeline({"copy_columns", {threads_}})) {}

  void record(const Batch& batch, const ColumnArguments& arguments, int rows, const Access& access) const {
    batch.recorder.dispatch(pipeline_, arguments, {ceil_div(arguments.columns, threads_), rows}, access);
  }

 private:
  int threads_;
  const Pipeline* pipeline_;
};

Address advanced(Address address, int64_t floats) { return address + 4 * floats; }

}  // namespace

Stage lower(Lowering& lowering, const Splice& op) {
  const DeviceValue out = lowering[op.out];
  const Address port = advanced(lowering.mailbox.media_port().address, op.first_column);
  return {{"copy", "none"},
          [=, copier = Copier(lowering), pitch = brought_width(lowering.plan, op)](const Batch& batch) {
            for (const auto& [span, first_row, offset] : batch.spans) {
              const Address target = advanced(out.address, int64_t{first_row} * out.width);
              copier.record(batch, {advanced(port, offset), target, pitch, out.width, out.width, {}, op.adds},
                            span->count, {{}, {out.address}});
            }
          }};
}

Stage lower(Lowering& lowering, const Copy& op) {
  const DeviceValue in = lowering[op.in];
  const DeviceValue out = lowering[op.out];
  const int columns = op.group * in.width;
  const ColumnArguments arguments{in.address, advanced(out.address, op.first_column), columns, out.width, columns,
                                  op.bounds};
  return {{"copy", "copy"}, [=, copier = Copier(lowering)](const Batch& batch) {
            copier.record(batch, arguments, batch.count(out.extent), {{in.address}, {out.address}});
          }};
}

Stage lower(Lowering& lowering, const Deliver& op) {
  const DeviceValue in = lowering[op.in];
  const int64_t first = MediaLayout(lowering.plan, lowering.limits).delivered + op.first_column;
  const ColumnArguments arguments{in.address, advanced(lowering.mailbox.media_port().address, first), in.width,
                                  lowering.plan.image.row_width, in.width};
  return {{"copy", "none"}, [=, copier = Copier(lowering)](const Batch& batch) {
            copier.record(batch, arguments, batch.count(in.extent), {{in.address}, {}});
          }};
}

}  // namespace sluice::vulkan
