#include "backend/cuda/mailbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace sluice::cuda {
namespace {

// A step's arrays, packed so that the device fetches them in one trip over the bus.
class Description {
  std::byte* base_;
  size_t used_ = 0;

  template <class T = int32_t>
  T* take(int count) {
    const size_t offset = std::exchange(used_, used_ + count * sizeof(T));
    return base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + offset);
  }

 public:
  // The arrays behind a Sequences.
  struct Spans {
    int32_t* past;
    int32_t* total;
    int32_t* tables;
    int32_t* rope_shifts;

    void set(int index, const Run& run, int position, int count) const {
      past[index] = position;
      total[index] = position + count;
      tables[index] = run.sequence;
      rope_shifts[index] = run.rope_shift;
    }
  };

  Description(std::byte* base, const BatchShape& shape)
      : base_(base),
        header(take<StepHeader>(1)),
        outputs(take<DeviceOutput>(shape.outputs)),
        journals(take<Journal>(shape.sequences)),
        tokens(take(shape.rows)),
        positions(take(shape.rows)),
        segments(take(shape.rows)),
        port_rows(take(shape.rows)),
        first_rows(take(shape.sequences)),
        run_rows(take(shape.sequences)),
        run_ends(take(shape.sequences)),
        spans{take(shape.sequences), take(shape.sequences), take(shape.sequences), take(shape.sequences)},
        output_rows(take(shape.outputs)),
        output_port_rows(take(shape.outputs)),
        output_spans{take(shape.outputs), take(shape.outputs), take(shape.outputs), take(shape.outputs)} {}

  static int bytes(const BatchShape& shape) {
    return round_up(static_cast<int>(Description(nullptr, shape).used_), 16);
  }

  StepHeader* header;
  DeviceOutput* outputs;
  Journal* journals;
  Token* tokens;
  int32_t* positions;
  int32_t* segments;
  int32_t* port_rows;
  int32_t* first_rows;
  int32_t* run_rows;
  int32_t* run_ends;
  Spans spans;
  int32_t* output_rows;
  int32_t* output_port_rows;
  Spans output_spans;
};

BatchShape shape_of(const FlatStep& step) {
  const auto rows = static_cast<int>(step.rows.size());
  if (step.step->role == Role::Generated) return BatchShape::generated(bucket_for(rows), step.step->gap);
  BatchShape shape{
      .rows = rows, .sequences = static_cast<int>(step.runs.size()), .outputs = static_cast<int>(step.outputs.size())};
  for (const FlatRun& run : step.runs) shape.longest = std::max(shape.longest, run.rows);
  return shape;
}

void describe_rows(const FlatStep& step, const Description& description) {
  for (size_t index = 0; index < step.rows.size(); ++index) {
    const FlatRow& row = step.rows[index];
    description.tokens[index] = row.token == kLastDrawn ? last_drawn_by(row.run->sequence) : row.token;
    description.positions[index] = row.position;
    description.segments[index] = row.segment();
    description.port_rows[index] = row.port_row();
  }
  int sequence = 0;
  for (const FlatRun& run : step.runs) {
    const int each = step.step->role == Role::Prompt ? run.rows : 1;
    if (run.rows == 0) continue;
    description.run_rows[sequence] = run.rows;
    description.run_ends[sequence] = run.run->position + run.rows;
    description.journals[sequence] = run.journal;
    for (int first = 0; first < run.rows; first += each, ++sequence) {
      description.spans.set(sequence, *run.run, run.run->position + first, each);
      description.first_rows[sequence] = run.first_row + first;
    }
  }
}

}  // namespace

Mailbox::Mailbox(const Plan& plan, const Limits& limits, Arena& workspace)
    : limits_(limits),
      positions_(most_positions(plan, limits)),
      vocabulary_(logits_width(plan)),
      tables_(plan, limits),
      description_bytes_(std::max(
          Description::bytes({Role::Prompt, most_prompt_rows(plan, limits), limits.sequences, 0, limits.outputs}),
          Description::bytes(BatchShape::generated(bucket_for(limits.generated_rows))))),
      description_(workspace.take(description_bytes_)),
      steps_begun_(workspace.take<unsigned>(1)),
      pages_(workspace.take<PageId>(tables_.entries())),
      last_drawn_(workspace.take<Token>(limits.sequences)),
      ports_(plan.ports.size()) {
  if (!workspace.counting()) {
    Arena counter;
    lay_out_host_memory(plan, counter);
    pinned_ = allocate_pinned(counter.used());
    Arena host(pinned_.get());
    lay_out_host_memory(plan, host);
  }
  for (size_t index = 0; index < ports_.size(); ++index) {
    const Port& port = plan.ports[index];
    if (!port.to_host && !port.relays) ports_[index] = workspace.take<float>(port_rows(port, limits) * port.width);
  }
}

void Mailbox::lay_out_host_memory(const Plan& plan, Arena& host) {
  const int64_t outputs = limits_.outputs;
  for (Place& place : places_) {
    place.description = host.take(description_bytes_);
    place.edits = host.take<PageEdit>(tables_.entries());
    place.recent = host.take<Token>(outputs * kMaxPenaltyWindow);
    place.biases = host.take<LogitBias>(outputs * kMaxLogitBiases);
    place.tallies = host.take<Tally>(tally_room(plan, limits_));
    place.masks = host.take<uint32_t>(outputs * ceil_div(vocabulary_, 32));
    place.logits = host.take<float>(outputs * vocabulary_);
    place.draws = host.take<DrawResult>(outputs);
  }
  const int64_t padded_rows = std::max(limits_.prompt_rows, bucket_for(limits_.generated_rows));
  for (size_t index = 0; index < ports_.size(); ++index) {
    const Port& port = plan.ports[index];
    if (port.to_host) ports_[index] = host_port_ = host.take<float>(port_rows(port, limits_) * port.width);
    if (port.relays) ports_[index] = host.take<float>(padded_rows * port.width);
  }
}

DeviceOutput Mailbox::describe(const FlatStep& step, int index) const {
  const auto lend = [index]<class T>(std::span<const T> values, T* area, int64_t each) -> const T* {
    if (values.empty()) return nullptr;
    std::copy_n(values.begin(), std::min(std::ssize(values), each), area + index * each);
    return area + index * each;
  };
  const Place& place = places_[step.place];
  const Output& output = *step.outputs[index].output;
  const FlatRow& row = step.rows[output.row];
  DeviceOutput described{.result = place.draws + index,
                         .sequence = row.run->sequence,
                         .position = row.position + output.noise_shift,
                         .draws = output.draw.has_value(),
                         .is_last_draw = step.outputs[index].is_last_draw};
  if (output.keep_logits) described.kept_logits = place.logits + int64_t{index} * vocabulary_;
  if (!output.draw) return described;

  const Draw& draw = *output.draw;
  const std::span<const Token> recent = draw.settings.penalises() ? draw.recent : std::span<const Token>();
  described.settings = draw.settings;
  described.recent = lend(recent, place.recent, kMaxPenaltyWindow);
  described.recent_count = static_cast<int>(recent.size());
  described.biases = lend(draw.biases, place.biases, kMaxLogitBiases);
  described.bias_count = static_cast<int>(draw.biases.size());
  described.tallies = place.tallies + step.outputs[index].first_tally;
  described.tally_count = static_cast<int>(draw.tallies.size());
  described.mask = lend(draw.mask, place.masks, ceil_div(vocabulary_, 32));
  return described;
}

BatchShape Mailbox::post(const FlatStep& step) {
  const Place& place = places_[step.place];
  const BatchShape shape = shape_of(step);
  // Zeros describe padding: empty sequences, and outputs with nowhere to go.
  std::memset(place.description, 0, Description::bytes(shape));
  const Description description(place.description, shape);
  std::fill_n(description.output_port_rows, shape.outputs, -1);
  *description.header = {place.edits, tables_.update(*step.step, place.edits)};
  describe_rows(step, description);
  std::ranges::copy(step.tallies, place.tallies);
  for (int index = 0; index < std::ssize(step.outputs); ++index) {
    const FlatOutput& output = step.outputs[index];
    const FlatRow& row = step.rows[output.row];
    description.outputs[index] = describe(step, index);
    description.output_rows[index] = output.row;
    description.output_port_rows[index] = output.port_row;
    description.output_spans.set(index, *row.run, row.position, 1);
  }
  return shape;
}

Batch Mailbox::begin(const Queue& queue, const BatchShape& shape) const {
  const Description description(description_, shape);
  BeginStepArgs args{.bytes = Description::bytes(shape),
                     .copy = description_,
                     .tokens = description.tokens,
                     .token_count = shape.rows,
                     .steps_begun = steps_begun_,
                     .pages = pages_,
                     .last_drawn = last_drawn_};
  std::ranges::transform(places_, args.descriptions.begin(), &Place::description);
  begin_step(queue, args);
  const auto sequences = [&](const Description::Spans& spans, int count, int tokens, const int32_t* first_rows) {
    return Sequences{.count = count,
                     .tokens = tokens,
                     .capacity = positions_,
                     .past = spans.past,
                     .total = spans.total,
                     .first_rows = first_rows,
                     .rope_shifts = spans.rope_shifts,
                     .tables = spans.tables,
                     .pages = pages_,
                     .table_size = tables_.table_size()};
  };
  return {.queue = queue,
          .shape = shape,
          .tokens = description.tokens,
          .positions = description.positions,
          .segments = description.segments,
          .port_rows = description.port_rows,
          .sequences = sequences(description.spans, shape.sequences, shape.longest, description.first_rows),
          .output_sequences = sequences(description.output_spans, shape.outputs, 1, nullptr),
          .pool_stride = tables_.pool_entries(),
          .run_rows = description.run_rows,
          .run_ends = description.run_ends,
          .journals = description.journals,
          .output_rows = description.output_rows,
          .output_port_rows = description.output_port_rows,
          .outputs = description.outputs,
          .last_drawn = last_drawn_};
}

}  // namespace sluice::cuda
