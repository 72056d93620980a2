#include "backend/vulkan/ngram_tables.h"

#include <algorithm>

namespace sluice::vulkan {
namespace {

constexpr int kAskingThreads = 32;

}  // namespace

Stage NgramTables::add(Lowering& lowering, const NgramEmbed& op) {
  const Plan& plan = lowering.plan;
  const auto found =
      std::ranges::find_if(plan.ops, [&](const Op& each) { return std::get_if<NgramEmbed>(&each) == &op; });
  const DeviceValue out = lowering[op.out];
  const Place ngrams = host_.take(lowering.most_rows(out.extent) * int64_t{sizeof(Ngram)});
  const Place rows = host_.take(4 * lowering.most_rows(out.extent) * out.width);
  tables_.push_back({static_cast<int>(found - plan.ops.begin()),
                     NgramTable(plan, op),
                     lowering.pipeline({"ngrams", {kAskingThreads, lowering.cache.segment_bytes()}}),
                     {.tables = lowering.tables(op.slot),
                      .history = lowering.cache.address(op.slot),
                      .ngrams = ngrams.address,
                      .order = op.hash.order()},
                     ngrams,
                     rows});
  if (!pool_ && !host_.counting()) pool_ = std::make_unique<ThreadPool>(lowering.tuning.host_threads);

  const int threads = lowering.tuning.row_threads();
  const Pipeline* copy = lowering.pipeline({"copy_rows", {threads}});
  return {{"rows from the file", "rows from the file"}, [=](const Batch& batch) {
            batch.recorder.dispatch(copy, CopyArguments{rows.address, out.address, 0, out.width, out.width, out.width},
                                    {ceil_div(out.width, threads), batch.shape.tokens}, {{}, {out.address}});
          }};
}

bool NgramTables::has_any(OpRange ops) const {
  return std::ranges::any_of(tables_, [&](const Table& table) { return ops.contains(table.op); });
}

void NgramTables::ask(Recorder& recorder, const StepAddresses& step, OpRange ops, int rows) const {
  for (const Table& table : tables_) {
    if (!ops.contains(table.op)) continue;
    Arguments arguments = table.arguments;
    arguments.rows = step.token_rows;
    arguments.last_drawn = step.last_drawn;
    arguments.row_count = rows;
    recorder.dispatch(table.pipeline, arguments, {ceil_div(rows, kAskingThreads)}, {});
  }
}

void NgramTables::answer(OpRange ops, int rows) const {
  for (const Table& table : tables_) {
    if (ops.contains(table.op)) table.table.read(*pool_, table.ngrams.host<Ngram>(), rows, table.rows.host<float>());
  }
}

Stage lower(Lowering& lowering, const NgramEmbed& op) { return lowering.ngrams.add(lowering, op); }

}  // namespace sluice::vulkan
