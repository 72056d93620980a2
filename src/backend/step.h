#pragma once

#include <limits>
#include <optional>
#include <span>
#include <vector>

#include "backend/sampling.h"
#include "base/token.h"
#include "plan/plan.h"

namespace sluice {

// Stands for the token that this sequence drew last, so that a step can be submitted before that token is known.
constexpr Token kLastDrawn = -1;

// A token's role picks its arithmetic. Nothing else about a step may change a token's bits.
enum class Role { Prompt, Generated };

// Consecutive positions whose rows the host brings: an image's in the text pass, and its patches in the Image pass.
struct Span {
  int first = 0;
  int count = 0;
  std::span<const float> rows;  // [count, ImageShape::row_width or patch_width]
  // Empty, or one a row. RoPE then turns all of the span by `rope_position` and its cell, and the tokens after it by
  // their positions plus `rope_shift`.
  std::span<const Cell> cells;
  int rope_position = 0;
  int rope_shift = 0;
};

// Consecutive tokens of one sequence. A sequence has at most one run a step.
struct Run {
  int sequence = 0;  // below Limits::sequences
  int position = 0;  // of the first token in the cache
  std::span<const Token> tokens;
  // For each of the plan's pools, the page of every kPageTokens positions up to the run's end. Pages that have left
  // the window of the run's first token may be kNoPage. A State pool has two pages: the state to read (kNoPage at
  // position 0), and the one to write, which is another unless the pool is written in place.
  std::vector<std::span<const PageId>> page_tables;

  int rope_shift = 0;                                    // RoPE turns a token by its position plus this
  int second_segment = std::numeric_limits<int>::max();  // the position where the second text of a pair begins
  int port_row = 0;                                      // that a Feed op gives the first token

  // A state cannot go back, so it never takes in a draft. The state that a Generated run writes is that before its last
  // `drafted` tokens, and the program keeps what it needs of those until the next step that has drafts. The state that
  // the next run reads then lacks the `accepted` ones, which come just before its position, and takes them in first.
  int drafted = 0;
  int accepted = 0;

  std::span<const Span> spans;  // within a Prompt run, in order
  bool bidirectional = false;   // for attention with Visibility::Image
};

// A row whose result is wanted: its logits, for the host or for a draw, or its vector.
struct Output {
  int row = 0;  // counts through the step's runs
  bool keep_logits = false;
  std::optional<Draw> draw;
  int port_row = -1;    // where Emit ops leave it; -1: nowhere
  int noise_shift = 0;  // a draw has the noise of the row's position plus this
};

// One ragged batch. Its spans need to live only until Program::submit returns.
struct Step {
  Role role = Role::Prompt;
  std::vector<Run> runs;
  std::vector<Output> outputs;  // by ascending row; may be empty
  // A Draft step is Generated. It leaves states alone, and needs no pages for them.
  // An Image step is a Prompt that is alone in flight. It has one run of patches from position 0, all in one span, with
  // pages only in the last pool. It has no outputs, and one result, whose vector is the image's rows.
  Pass::Kind pass = Pass::Kind::Text;
  VocabularyGap gap;  // empty, or in a Draft step one of Plan::shortlists
};

struct OutputResult {
  enum class Status { Ok, NotFinite, NothingAllowed };
  Status status = Status::Ok;
  Token token = 0;                // of a draw; 0 if it failed
  std::span<const float> logits;  // if kept: the model's own, before biases and penalties
  std::span<const float> vector;  // if the pass does not end in logits
};

// The part of that which a sampler writes.
struct DrawResult {
  OutputResult::Status status = OutputResult::Status::Ok;
  Token token = 0;
};

}  // namespace sluice
