// Spans, their cells, and the ops that carry images.

#include <algorithm>

#include "reference/interpreter.h"

namespace sluice::reference {

const Span* Interpreter::span_at(Place place) const {
  if (!spans_.contains(place.sequence)) return nullptr;
  for (const Span& span : spans_.at(place.sequence)) {
    if (place.position >= span.first && place.position < span.first + span.count) return &span;
  }
  return nullptr;
}

Cell Interpreter::cell_at(Place place) const {
  const Span* span = span_at(place);
  return span == nullptr || span->cells.empty() ? Cell{} : span->cells[place.position - span->first];
}

int Interpreter::rope_position(Place place, Rope::Axis axis) const {
  if (const Span* span = span_at(place); span != nullptr && !span->cells.empty()) {
    const Cell cell = cell_at(place);
    return span->rope_position + (axis == Rope::Axis::Row ? cell.row : axis == Rope::Axis::Column ? cell.column : 0);
  }
  if (!spans_.contains(place.sequence)) return place.position;
  int shift = 0;
  for (const Span& span : spans_.at(place.sequence)) {
    if (span.first < place.position && !span.cells.empty()) shift = span.rope_shift;
  }
  return place.position + shift;
}

int Interpreter::last_seen(Visibility visibility, Place place) const {
  if (visibility == Visibility::Run) return length(place.sequence) - 1;
  const Span* span = visibility == Visibility::Image ? span_at(place) : nullptr;
  return span != nullptr ? span->first + span->count - 1 : place.position;
}

Row Interpreter::evaluate(const Splice& op, Place place) {
  const Span* span = span_at(place);
  if (span == nullptr) return value(op.residual.value(), place);
  const size_t width = span->rows.size() / span->count;
  const auto brought = span->rows.subspan((place.position - span->first) * width + op.first_column);
  Row row(plan_[op.out].width);
  std::ranges::transform(brought.first(row.size()), row.begin(), [](float x) { return Estimate{x}; });
  return op.adds ? plus(row, op.residual, place) : row;
}

Row Interpreter::evaluate(const Copy& op, Place place) {
  Row row = op.rest ? value(*op.rest, place) : Row(plan_[op.out].width);
  size_t column = op.first_column;
  for (int patch = 0; patch < op.group; ++patch) {
    for (Estimate x : value(op.in, {place.sequence, place.position * op.group + patch})) {
      x.value = std::clamp<double>(x.value, op.bounds.lowest, op.bounds.highest);
      row.at(column++) = x;
    }
  }
  return row;
}

Row Interpreter::image_row(int sequence, int row) {
  Row out(plan_.image.row_width);
  for (const Op& op : plan_.ops) {
    if (const auto* deliver = std::get_if<Deliver>(&op))
      std::ranges::copy(value(deliver->in, {sequence, row}), out.begin() + deliver->first_column);
  }
  return out;
}

}  // namespace sluice::reference
