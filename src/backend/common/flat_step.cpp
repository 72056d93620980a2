#include "backend/common/flat_step.h"

#include <algorithm>

#include "base/error.h"
#include "plan/properties.h"

namespace sluice {

Turn FlatRow::turn() const {
  int shift = run->rope_shift;
  for (const Span& span : run->spans) {
    if (position < span.first) break;
    if (span.cells.empty()) continue;
    if (position < span.first + span.count) return {span.rope_position, span.cells[position - span.first]};
    shift = span.rope_shift;
  }
  return {position + shift};
}

Flattener::Flattener(const Plan& plan, const Limits& limits)
    : plan_(plan),
      draft_rows_(limits.draft_rows),
      outputs_(limits.outputs),
      tally_room_(tally_room(plan, limits)),
      media_(plan, limits),
      drafts_(limits.sequences) {
  for (const Pass& pass : plan.passes) {
    OpRange ops = pass.ops;
    const auto fills_cache = [&](int op) { return properties(plan.ops[op]).reach == OpProperties::Reach::FillsCache; };
    while (ops.end > ops.begin && !plan.relays() && !fills_cache(ops.end - 1)) --ops.end;
    ops_that_fill_cache_.push_back(ops);
  }
  flat_.runs.reserve(limits.sequences);
  flat_.rows.reserve(std::max(most_prompt_rows(plan, limits), limits.generated_rows));
  flat_.outputs.reserve(limits.outputs);
  flat_.tallies.reserve(tally_room_);
}

const FlatStep& Flattener::flatten(const Step& step, int place) {
  const Pass* pass = plan_.find(step.pass);
  flat_.step = &step;
  flat_.place = place;
  const bool only_fills_cache = step.outputs.empty() && step.pass != Pass::Kind::Image;
  flat_.ops = only_fills_cache ? ops_that_fill_cache_[pass - plan_.passes.data()] : pass->ops;
  list_runs(step);
  list_spans();
  list_outputs(step);
  list_tallies();
  note_drafts();
  return flat_;
}

void Flattener::list_runs(const Step& step) {
  flat_.runs.clear();
  flat_.rows.clear();
  for (const Run& run : step.runs) {
    const Drafts& earlier = drafts_[run.sequence];
    require(run.accepted == 0 || (run.accepted <= earlier.count && run.position - run.accepted == earlier.position),
            "a run accepts drafts that the last step with drafts did not have");
    flat_.runs.push_back({.run = &run,
                          .first_row = static_cast<int>(flat_.rows.size()),
                          .rows = static_cast<int>(run.tokens.size()),
                          .journal = {.accepted = run.accepted, .accepted_from = earlier.first_row}});
    int position = run.position;
    for (const Token token : run.tokens) flat_.rows.push_back({&run, position++, token});
  }
}

void Flattener::list_spans() {
  flat_.spans.clear();
  const int64_t part = flat_.step->pass == Pass::Kind::Image ? 0 : flat_.place * media_.text_part;
  for (const FlatRun& run : flat_.runs) {
    for (const Span& span : run.run->spans) {
      const int row = run.first_row + span.first - run.run->position;
      flat_.spans.push_back({&span, row, part + int64_t{row} * plan_.image.row_width});
    }
  }
}

void Flattener::note_drafts() {
  if (!plan_.has_state() || std::ranges::all_of(flat_.step->runs, [](const Run& run) { return run.drafted == 0; }))
    return;
  std::ranges::fill(drafts_, Drafts{});
  int row = journal_half_ * draft_rows_;
  for (FlatRun& flat : flat_.runs) {
    const Run& run = *flat.run;
    flat.journal.drafted = run.drafted;
    flat.journal.drafted_to = row;
    drafts_[run.sequence] = {run.position + flat.rows - run.drafted, run.drafted, row};
    row += run.drafted;
  }
  journal_half_ = 1 - journal_half_;
}

void Flattener::list_outputs(const Step& step) {
  flat_.outputs.clear();
  int run = 0;
  FlatOutput* last_draw = nullptr;
  const bool to_host = plan_.vector_width(*plan_.find(step.pass)) > 0;
  for (const Output& output : step.outputs) {
    while (output.row >= flat_.runs[run].first_row + flat_.runs[run].rows) ++run;
    const int index = static_cast<int>(flat_.outputs.size());
    FlatOutput& flat = flat_.outputs.emplace_back(
        FlatOutput{&output, output.row, run, to_host ? flat_.place * outputs_ + index : output.port_row});
    if (!output.draw) continue;
    if (last_draw != nullptr && last_draw->run == run) last_draw->is_last_draw = false;
    flat.is_last_draw = true;
    last_draw = &flat;
  }
}

void Flattener::list_tallies() {
  flat_.tallies.clear();
  std::span<const Tally> last;
  for (FlatOutput& flat : flat_.outputs) {
    if (!flat.output->draw || flat.output->draw->tallies.empty()) continue;
    const std::span<const Tally> tallies = flat.output->draw->tallies;
    if (tallies.data() != last.data() || tallies.size() != last.size()) {
      require(std::ssize(flat_.tallies) + std::ssize(tallies) <= tally_room_, "a step has more than {} tallies",
              tally_room_);
      flat_.tallies.insert(flat_.tallies.end(), tallies.begin(), tallies.end());
      last = tallies;
    }
    flat.first_tally = static_cast<int>(flat_.tallies.size() - tallies.size());
  }
}

}  // namespace sluice
