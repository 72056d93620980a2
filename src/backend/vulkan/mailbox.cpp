#include "backend/vulkan/mailbox.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace sluice::vulkan {
namespace {

// These are the structures of shaders/step.glsl and shaders/sample.glsl.
struct alignas(16) Header {
  uint32_t pieces;  // of 16 bytes, in the whole description
  uint32_t edits;
};
struct DeviceRow {
  int32_t source, position, sequence, run, rope_position, segment, port_row;
  uint32_t cell;

  static DeviceRow of(const FlatRow& row, int source, int run, int port_row) {
    const Turn turn = row.turn();
    const uint32_t cell = static_cast<uint32_t>(turn.cell.row) << 16 | turn.cell.column;
    return {source, row.position, row.run->sequence, run, turn.position, row.segment(), port_row, cell};
  }
};
struct DeviceRun {
  int32_t first_row, count, position, sequence;
  Journal journal;
};
struct alignas(16) DeviceOutput {
  static constexpr uint32_t kDraws = 1, kKeepsLogits = 2, kDrawsLast = 4, kXtcStrikes = 8;
  uint64_t mixed_seed;
  int32_t position, sequence;
  uint32_t flags, top_k;
  float temperature, top_p, min_p, repeat_penalty, frequency_penalty, presence_penalty;
  uint32_t recent, recent_count, biases, bias_count, mask, tallies, tally_count;
  float top_n_sigma, typical_p, xtc_threshold;
};

// The offsets of a description's arrays. The draws' lists follow them.
struct Offsets {
  int64_t token_rows, output_rows, runs, outputs, lists;

  explicit Offsets(const StepShape& shape)
      : token_rows(sizeof(Header)),
        output_rows(token_rows + shape.tokens * int64_t{sizeof(DeviceRow)}),
        runs(output_rows + shape.outputs * int64_t{sizeof(DeviceRow)}),
        outputs(runs + shape.runs * int64_t{sizeof(DeviceRun)}),
        lists(outputs + shape.outputs * int64_t{sizeof(DeviceOutput)}) {}
};

// Appends lists to a description.
struct Lists {
  uint32_t* words;
  uint32_t end;

  template <class T>
  uint32_t add(std::span<const T> values) {
    if (values.empty()) return 0;
    std::memcpy(words + end, values.data(), values.size_bytes());
    return std::exchange(end, end + values.size_bytes() / 4);
  }
};

void describe(const Draw& draw, int vocabulary, Lists& lists, DeviceOutput& output) {
  const SamplerSettings& settings = draw.settings;
  const std::span<const Token> recent = settings.penalises() ? draw.recent : std::span<const Token>();
  output.mixed_seed = mixed_bits(settings.seed);  // uniform_noise's first round, the same for every token
  output.flags |= DeviceOutput::kDraws;
  output.top_k = std::max(settings.top_k, 0);
  output.temperature = settings.temperature;
  output.top_p = settings.top_p;
  output.min_p = settings.min_p;
  output.repeat_penalty = settings.repeat_penalty;
  output.frequency_penalty = settings.frequency_penalty;
  output.presence_penalty = settings.presence_penalty;
  output.top_n_sigma = settings.top_n_sigma;
  output.typical_p = settings.typical_p;
  output.xtc_threshold = settings.xtc_threshold;
  if (xtc_strikes(settings, output.position)) output.flags |= DeviceOutput::kXtcStrikes;
  output.tally_count = draw.tallies.size();
  output.recent = lists.add(recent);
  output.recent_count = recent.size();
  output.biases = lists.add(draw.biases);
  output.bias_count = draw.biases.size();
  output.mask = lists.add(draw.mask.first(draw.mask.empty() ? 0 : ceil_div(vocabulary, 32)));
}

}  // namespace

StepShape StepShape::of(const FlatStep& step) {
  return {static_cast<int>(step.rows.size()),
          static_cast<int>(step.runs.size()),
          static_cast<int>(step.outputs.size()),
          step.step->pass,
          step.step->gap,
          std::ranges::all_of(step.rows, [](const FlatRow& row) { return row.position < kShallowPositions; })};
}

Mailbox::Mailbox(const Plan& plan, const Limits& limits, Arena& workspace, Arena& host, Uploader* uploader)
    : vocabulary_(logits_width(plan)), tables_(plan, limits) {
  const int64_t outputs = limits.outputs;
  const int64_t description_bytes =
      Offsets({std::max(most_prompt_rows(plan, limits), limits.generated_rows), limits.sequences, limits.outputs})
          .lists +
      outputs * 4 * (kMaxPenaltyWindow + 2 * kMaxLogitBiases + ceil_div(vocabulary_, 32)) +
      tally_room(plan, limits) * int64_t{sizeof(Tally)};
  const Place last_drawn = workspace.take(int64_t{4} * limits.sequences);
  last_drawn_ = last_drawn.address;
  description_ = workspace.take(description_bytes).address;
  pages_ = workspace.take(4 * tables_.entries()).address;
  for (Flight& flight : flights_) {
    flight = {host.take(description_bytes), host.take(8 * tables_.entries()), host.take(4 * outputs * vocabulary_),
              host.take(outputs * int64_t{sizeof(DrawResult)})};
  }
  for (const Port& port : plan.ports) {
    const int64_t bytes = 4 * port_rows(port, limits) * port.width;
    ports_.push_back((port.to_host || port.relays ? host : workspace).take(bytes));
    if (port.to_host) host_port_ = ports_.back().host<float>();
  }
  if (plan.image.row_width > 0) media_port_ = host.take(4 * MediaLayout(plan, limits).size);
  if (uploader != nullptr) uploader->clear(last_drawn, int64_t{4} * limits.sequences);
}

PageTables Mailbox::tables(int pool) const {
  return {pages_ + 4 * tables_.pool_entries() * pool, static_cast<uint32_t>(tables_.table_size())};
}

void Mailbox::post(const FlatStep& step) {
  const Flight& flight = flights_[step.place];
  const Offsets offsets(StepShape::of(step));
  auto* token_rows = (flight.description + offsets.token_rows).host<DeviceRow>();
  auto* output_rows = (flight.description + offsets.output_rows).host<DeviceRow>();
  auto* runs = (flight.description + offsets.runs).host<DeviceRun>();
  auto* outputs = (flight.description + offsets.outputs).host<DeviceOutput>();
  Lists lists{flight.description.host<uint32_t>(), static_cast<uint32_t>(offsets.lists / 4)};
  const uint32_t tallies = lists.add(std::span(step.tallies));

  for (int index = 0; index < std::ssize(step.runs); ++index) {
    const FlatRun& run = step.runs[index];
    runs[index] = {run.first_row, run.rows, run.run->position, run.run->sequence, run.journal};
    for (const FlatRow& row : std::span(step.rows).subspan(run.first_row, run.rows))
      *token_rows++ = DeviceRow::of(row, row.token, index, row.port_row());
  }
  for (const FlatOutput& flat : step.outputs) {
    const FlatRow& row = step.rows[flat.row];
    *output_rows++ = DeviceRow::of(row, flat.row, flat.run, flat.port_row);
    DeviceOutput output{.position = row.position + flat.output->noise_shift,
                        .sequence = row.run->sequence,
                        .tallies = tallies + flat.first_tally * uint32_t{sizeof(Tally) / 4}};
    if (flat.output->keep_logits) output.flags |= DeviceOutput::kKeepsLogits;
    if (flat.is_last_draw) output.flags |= DeviceOutput::kDrawsLast;
    if (flat.output->draw) describe(*flat.output->draw, vocabulary_, lists, output);
    *outputs++ = output;
  }
  const int edits = tables_.update(*step.step, flight.edits.host<PageEdit>());
  *flight.description.host<Header>() = {ceil_div(lists.end, 4), static_cast<uint32_t>(edits)};
}

StepAddresses Mailbox::begin(Recorder& recorder, const Pipeline* pipeline, const StepShape& shape, int place) const {
  const Flight& own = flights_[place];
  const std::array arguments{own.description.address, own.edits.address, description_, pages_};
  recorder.dispatch(pipeline, arguments, {.x = 4 + shape.outputs}, {});
  recorder.wait_for_all();
  const Offsets offsets(shape);
  return {.description = description_,
          .token_rows = description_ + offsets.token_rows,
          .output_rows = description_ + offsets.output_rows,
          .runs = description_ + offsets.runs,
          .outputs = description_ + offsets.outputs,
          .last_drawn = last_drawn_,
          .kept_logits = own.logits.address,
          .results = own.draws.address};
}

Delivery Mailbox::delivery(int place) const {
  return {flights_[place].draws.host<DrawResult>(), flights_[place].logits.host<float>(), host_port_};
}

}  // namespace sluice::vulkan
