#include "backend/cuda/activations.h"

#include <algorithm>
#include <bit>

#include "backend/common/media_port.h"
#include "backend/cuda/encodings.h"
#include "backend/cuda/ops/linear.h"
#include "plan/buffers.h"
#include "plan/properties.h"

namespace sluice::cuda {

Operand DeviceValue::operand(const Batch& batch) const {
  const int block_rows = is_prefill(batch) ? kGemmBlockRows : gemv_block_rows(batch.queue.gpu, rows(batch));
  return {.data = data,
          .block_shift = std::countr_zero(static_cast<unsigned>(block_rows)),
          .pitch = round_up(width, kSlabColumns)};
}

View DeviceValue::view(const Batch& batch) const {
  if (!is_operand) return {.floats = floats(), .width = width};
  return {.width = width, .operand = operand(batch), .scale = 1 / scale, .token_scales = token_scales};
}

Operand DeviceValue::operand_with_cleared_padding(const Batch& batch) const {
  const Operand layout = operand(batch);
  if (layout.pitch != width) {
    const size_t bytes = layout.block(ceil_div(rows(batch), layout.block_rows())) - data;
    check(cudaMemsetAsync(data, 0, bytes, batch.queue.stream), "clearing an operand");
  }
  return layout;
}

Activations::Activations(const Plan& plan, const Limits& limits, Arena& arena)
    : plan_(plan), limits_(limits), arena_(arena), values_(plan.values.size()) {
  const std::vector<Encoding> encodings = choose_encodings(plan);
  std::vector<int64_t> sizes(plan.buffers);
  for (const Op& op : plan.ops) {
    const std::optional<Value> value = properties(op).result.value;
    if (!value) continue;
    const ValueInfo& info = plan[*value];
    (*this)[*value] = {
        .width = info.width, .extent = info.rows, .is_operand = encodings[value->id] != Encoding::Floats};
    set_patches(info.patches);
    sizes[info.buffer] = std::max(sizes[info.buffer], round_up(bytes((*this)[*value]), Arena::kAlignment));
  }
  // The sampler's workspace follows its logits, and so shares memory with the values of a prompt's layers.
  for (const Op& op : plan.ops) {
    const auto* sample = std::get_if<Sample>(&op);
    if (sample == nullptr) continue;
    const ValueInfo& logits = plan[sample->logits];
    sizes[logits.buffer] +=
        round_up(SampleArgs::workspace_bytes(capacity(logits.rows), logits.width), Arena::kAlignment);
  }
  const PackedBuffers packed = pack_buffers(plan, sizes);
  std::byte* const start = arena.take(packed.size);
  if (arena.counting()) return;
  for (size_t id = 0; id < values_.size(); ++id) values_[id].data = start + packed.offsets[plan.values[id].buffer];
}

std::byte* Activations::scratch(Scratch kind, int64_t bytes) {
  auto& [data, size] = scratch_[kind];
  if (bytes > size) {
    data = arena_.take(bytes);
    size = bytes;
  }
  return data;
}

DeviceValue Activations::scratch_operand(Scratch kind, int width, ValueInfo::Rows extent) {
  DeviceValue operand{.width = width, .extent = extent, .is_operand = true};
  operand.data = scratch(kind, bytes(operand));
  return operand;
}

int Activations::capacity(ValueInfo::Rows extent) const {
  const int prompt = extent == ValueInfo::Rows::Tokens ? most_prompt_rows(plan_, limits_, patches_) : limits_.outputs;
  return std::max(prompt, bucket_for(limits_.generated_rows));
}

int64_t Activations::bytes(const DeviceValue& activation) const {
  const int64_t rows = capacity(activation.extent);
  if (!activation.is_operand) return rows * activation.width * 4;
  return round_up(rows, kGemmBlockRows) * round_up(activation.width, kSlabColumns) * 2;
}

}  // namespace sluice::cuda
