#pragma once

// A step with everything worked out that a device would otherwise have to search for.

#include <algorithm>
#include <cstdint>
#include <vector>

#include "backend/backend.h"
#include "backend/common/media_port.h"
#include "backend/common/records.h"

namespace sluice {

inline int64_t journal_rows(const Limits& limits) { return int64_t{2} * limits.draft_rows; }

// A port to the host has rows for each step in flight.
inline int64_t port_rows(const Port& port, const Limits& limits) {
  if (port.relays) return std::max(limits.prompt_rows, limits.generated_rows);
  return port.to_host ? int64_t{Program::kMaxStepsInFlight} * limits.outputs : limits.port_rows;
}

// In a step. Draws that follow one another with the same tallies take room once.
inline int64_t tally_room(const Plan& plan, const Limits& limits) {
  return plan.generates() ? int64_t{limits.sequences} * std::min(plan.vocabulary(), limits.positions) : 0;
}

struct FlatRun {
  const Run* run = nullptr;
  int first_row = 0;
  int rows = 0;
  Journal journal;
};

struct FlatSpan {
  const Span* span = nullptr;
  int first_row = 0;
  int64_t offset = 0;  // of its rows in the media port
};

// What RoPE turns a token by.
struct Turn {
  int position = 0;
  Cell cell;

  int along(Rope::Axis axis) const {
    return position + (axis == Rope::Axis::Row ? cell.row : 0) + (axis == Rope::Axis::Column ? cell.column : 0);
  }
};

struct FlatRow {
  const Run* run = nullptr;
  int position = 0;
  Token token = 0;  // may be kLastDrawn

  Turn turn() const;
  int rope_position() const { return turn().position; }
  int segment() const { return position >= run->second_segment ? 1 : 0; }
  int port_row() const { return run->port_row + position - run->position; }
};

struct FlatOutput {
  const Output* output = nullptr;
  int row = 0;
  int run = 0;
  int port_row = -1;
  bool is_last_draw = false;  // of its run, so that its token becomes the sequence's kLastDrawn
  int first_tally = 0;        // in FlatStep::tallies
};

// It points into its Step.
struct FlatStep {
  const Step* step = nullptr;
  int place = 0;  // which of the steps in flight it is, below Program::kMaxStepsInFlight
  OpRange ops;    // that must run: without outputs, only up to the last that fills the cache
  std::vector<FlatRun> runs;
  std::vector<FlatRow> rows;
  std::vector<FlatOutput> outputs;
  std::vector<FlatSpan> spans;
  std::vector<Tally> tallies;  // of all its draws
};

// Flattens a program's steps, in the order in which they run.
class Flattener {
 public:
  Flattener(const Plan& plan, const Limits& limits);

  // Valid until the next call. Fails, and changes nothing, if a run accepts drafts that the journal does not have.
  const FlatStep& flatten(const Step& step, int place);

 private:
  struct Drafts {
    int position = 0;  // of the first
    int count = 0;
    int first_row = 0;  // in the journal
  };

  void list_runs(const Step& step);
  void list_spans();
  void note_drafts();
  void list_outputs(const Step& step);
  void list_tallies();

  const Plan& plan_;
  int draft_rows_;
  int outputs_;
  int64_t tally_room_;
  MediaLayout media_;
  std::vector<OpRange> ops_that_fill_cache_;  // by pass
  std::vector<Drafts> drafts_;                // by sequence
  int journal_half_ = 0;                      // that the next drafts go to
  FlatStep flat_;
};

}  // namespace sluice
