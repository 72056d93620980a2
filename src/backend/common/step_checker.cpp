#include "backend/common/step_checker.h"

#include <algorithm>
#include <limits>

#include "backend/common/media_port.h"
#include "base/arithmetic.h"
#include "base/error.h"

namespace sluice {
namespace {

int64_t fewest_rows(const Plan& plan, Embed::Index index, bool for_patches = false) {
  int64_t rows = std::numeric_limits<int64_t>::max();
  for (const Op& op : plan.ops) {
    const auto* embed = std::get_if<Embed>(&op);
    if (embed != nullptr && embed->index == index && (plan[embed->out].patches > 0) == for_patches)
      rows = std::min(rows, embed->table.rows);
  }
  return rows;
}

}  // namespace

StepChecker::StepChecker(const Plan& plan, Limits limits)
    : plan_(plan),
      limits_(std::move(limits)),
      kept_pools_(plan.kept_pools().size()),
      patch_tokens_(fewest_rows(plan, Embed::Index::Token, true)),
      patch_rows_(fewest_rows(plan, Embed::Index::Row, true)),
      patch_columns_(fewest_rows(plan, Embed::Index::Column, true)),
      known_tokens_(fewest_rows(plan, Embed::Index::Token)),
      known_positions_(fewest_rows(plan, Embed::Index::Position)),
      known_segments_(fewest_rows(plan, Embed::Index::Segment)) {}

void StepChecker::check(const Step& step) const {
  const int limit = step.role == Role::Prompt ? limits_.prompt_rows : limits_.generated_rows;
  require(plan_.find(step.pass) != nullptr, "the plan has no such pass");
  if (step.pass == Pass::Kind::Image) return check_image(step);
  require(step.role == Role::Generated ? plan_.generates() || plan_.relays() : step.pass == Pass::Kind::Text,
          "a step's pass does not take its role");
  require(step.gap == VocabularyGap{} ||
              (step.pass == Pass::Kind::Draft && std::ranges::count(plan_.shortlists.gaps, step.gap) > 0),
          "a step's gap is not one of its pass");
  int64_t rows = 0;
  int64_t drafted = 0;
  for (const Run& run : step.runs) {
    check_run(step, run);
    check_pages(step, run);
    check_spans(step, run);
    drafted += run.drafted;
    rows += std::ssize(run.tokens);
  }
  require(rows <= limit, "a step has more than {} tokens", limit);
  require(drafted <= limits_.draft_rows || !plan_.has_state(), "a step has more than {} drafts", limits_.draft_rows);
  require(std::ssize(step.runs) <= limits_.sequences, "a step has more than {} sequences", limits_.sequences);
  require(std::ssize(step.outputs) <= limits_.outputs, "a step has more than {} outputs", limits_.outputs);
  for (const Output& output : step.outputs) {
    require(output.row >= 0 && output.row < rows, "a step of {} rows has no row {}", rows, output.row);
    check_output(output);
  }
  require(std::ranges::is_sorted(step.outputs, {}, &Output::row), "a step's outputs are out of order");
}

void StepChecker::check_image(const Step& step) const {
  require(step.role == Role::Prompt && step.outputs.empty() && step.runs.size() == 1,
          "an Image step is one run of a prompt, without outputs");
  const Run& run = step.runs.front();
  const int64_t patches = std::ssize(run.tokens);
  require(patches > 0 && patches <= most_patches(plan_, limits_) && patches % plan_.image.group == 0,
          "an image has {} patches, which must be groups of {}, and at most {}", patches, plan_.image.group,
          most_patches(plan_, limits_));
  require(run.sequence == 0 && run.position == 0 && run.drafted == 0 && run.accepted == 0 && run.spans.size() == 1 &&
              std::ssize(run.spans.front().cells) == patches && run.spans.front().rope_position == 0,
          "an image's patches must be one span with cells, from position 0 of sequence 0");
  check_spans(step, run);
  for (int patch = 0; patch < patches; ++patch) {
    const Token token = run.tokens[patch];
    const Cell cell = run.spans.front().cells[patch];
    require(token >= 0 && token < patch_tokens_ && cell.row < patch_rows_ && cell.column < patch_columns_,
            "the image encoder has no embedding for patch {}", patch);
  }
  const int64_t pages = ceil_div(patches, kPageTokens);
  require(run.page_tables.size() == plan_.pools.size(), "a run lacks a page table");
  for (size_t pool = kept_pools_; pool < plan_.pools.size(); ++pool) {
    require(std::ssize(run.page_tables[pool]) >= pages, "a run's page table ends before position {}", patches);
    for (const PageId page : run.page_tables[pool].first(pages)) check_page(pool, page);
  }
}

void StepChecker::check_spans(const Step& step, const Run& run) const {
  constexpr int kMostCells = 1 << 16;  // along one side
  const int64_t width = step.pass == Pass::Kind::Image ? plan_.image.patch_width : plan_.image.row_width;
  require(step.role == Role::Prompt || (run.spans.empty() && !run.bidirectional), "only a prompt has images");
  int64_t end = run.position;
  for (const Span& span : run.spans) {
    require(span.first >= end && span.count > 0 && span.first - run.position <= std::ssize(run.tokens) - span.count,
            "a span must follow the one before, and lie within its run");
    require(width > 0 && std::ssize(span.rows) == span.count * width, "a span lacks {} floats for each row", width);
    require(span.cells.empty() || std::ssize(span.cells) == span.count, "a span lacks a cell for each row");
    for (const auto [row, column] : span.cells)
      require(std::min(row, column) >= 0 && std::max(row, column) < kMostCells, "no image has cell {}, {}", row,
              column);
    end = span.first + span.count;
  }
}

void StepChecker::check_output(const Output& output) const {
  require(output.port_row < limits_.port_rows, "a port has no row {}", output.port_row);
  if (!output.draw) return;
  require(output.draw->recent.size() <= kMaxPenaltyWindow, "penalties count at most {} tokens", kMaxPenaltyWindow);
  require(output.draw->biases.size() <= kMaxLogitBiases, "a draw takes at most {} biases", kMaxLogitBiases);
  require(output.draw->mask.empty() || std::ssize(output.draw->mask) >= ceil_div(plan_.vocabulary(), 32),
          "a mask does not cover the vocabulary of {}", plan_.vocabulary());
}

void StepChecker::check_page(size_t pool, PageId page) const {
  require(pool < plan_.pools.size() && page >= 0 && page < limits_.pages[pool], "pool {} has no page {}", pool, page);
}

void StepChecker::check_run(const Step& step, const Run& run) const {
  const int64_t end = run.position + std::ssize(run.tokens);
  require(run.sequence >= 0 && run.sequence < limits_.sequences, "there is no sequence {}", run.sequence);
  require(run.position >= 0 && end <= limits_.positions, "a run ends at position {}, past the limit of {}", end,
          limits_.positions);
  require(end <= known_positions_, "a run ends at position {}, and the model has embeddings for {}", end,
          known_positions_);
  require(end <= run.second_segment || known_segments_ > 1, "the model has no embedding for the second text of a pair");
  for (const Token token : run.tokens) {
    require(token == kLastDrawn || (token >= 0 && token < known_tokens_), "token {} is outside the vocabulary of {}",
            token, known_tokens_);
  }
  require(run.position + run.rope_shift >= 0, "a run turns by a position below 0");
  const bool may_draft = step.role == Role::Generated && step.pass == Pass::Kind::Text;
  require(run.drafted == 0 || (may_draft && run.drafted > 0 && run.drafted < std::ssize(run.tokens)),
          "a run of {} tokens cannot have {} drafts", run.tokens.size(), run.drafted);
  require(run.accepted == 0 || (may_draft && run.accepted > 0), "a run cannot accept {} drafts", run.accepted);
  require(step.pass == Pass::Kind::Text || plan_.blocks ||
              (run.port_row >= 0 && run.port_row + std::ssize(run.tokens) <= limits_.port_rows),
          "a port has no row {}", run.port_row);
}

void StepChecker::check_pages(const Step& step, const Run& run) const {
  const int64_t end = run.position + std::ssize(run.tokens);
  require(run.page_tables.size() >= kept_pools_, "a run lacks a page table");
  for (size_t pool = 0; pool < kept_pools_; ++pool) {
    if (plan_.pools[pool].rule == Retention::Rule::State) {
      if (step.pass == Pass::Kind::Draft) continue;
      require(run.page_tables[pool].size() == 2, "a run lacks its two states");
      if (run.position > 0) check_page(pool, run.page_tables[pool][0]);
      check_page(pool, run.page_tables[pool][1]);
      continue;
    }
    const int64_t pages = ceil_div(end, kPageTokens);
    require(std::ssize(run.page_tables[pool]) >= pages, "a run's page table ends before position {}", end);
    const int window = plan_.pools[pool].window;
    const int begin = window > 0 ? std::max(0, run.position - window + 1) : 0;
    for (int page = begin / kPageTokens; page < pages; ++page) check_page(pool, run.page_tables[pool][page]);
  }
}

}  // namespace sluice
