#include "backend/split/program.h"

#include <algorithm>
#include <array>
#include <utility>

#include "backend/split/page_staging.h"

namespace sluice::split {
namespace {

// The cards before the last run a step within submit, and the last one has it queued. So while the last card works on
// one chunk of a prompt, the others work on the next, and no thread is needed.
class SplitProgram final : public Program {
 public:
  SplitProgram(std::vector<Part> parts, const Limits& limits)
      : parts_(std::move(parts)), staging_(parts_), last_drawn_(limits.sequences) {}

  void submit(const Step& step) override {
    require(submitted_ - collected_ < kMaxStepsInFlight, "more than {} steps are in flight", kMaxStepsInFlight);
    if (step.pass == Pass::Kind::Text && parts_.size() > 1) run_earlier_parts(step);
    last().naming_failure([&] { last().program->submit(step); });
    note_drawers(step, flight(submitted_++));
  }

  std::span<const OutputResult> collect() override {
    require(collected_ < submitted_, "no step is in flight");
    if (collected_++ < finished_) return flight(collected_ - 1).results;
    return finish_oldest();
  }

  void copy_page(int pool, PageId from, PageId to) override {
    for (const Part& part : parts_) {
      if (part.program->page_bytes(pool) > 0) part.naming_failure([&] { part.program->copy_page(pool, from, to); });
    }
  }

  int64_t page_bytes(int pool) const override { return staging_.page_bytes(pool); }
  std::unique_ptr<HostBlock> make_host_block(int64_t bytes) override { return staging_.make_block(bytes); }
  Fence fence() override { return staging_.fence(); }

 private:
  struct Flight {
    std::vector<int> drawers;  // for each output, the sequence that draws a token there, or -1
    // If it had to finish before it was collected: its results, and the numbers that they point to.
    std::vector<OutputResult> results;
    std::vector<std::vector<float>> numbers;
  };

  const Part& last() const { return parts_.back(); }
  Flight& flight(int64_t step) { return flights_[step % kMaxStepsInFlight]; }

  void run_earlier_parts(const Step& step) {
    describe_for_earlier_parts(step);
    for (size_t index = 0; index + 1 < parts_.size(); ++index) {
      const Part& part = parts_[index];
      part.naming_failure([&] {
        part.program->submit(earlier_step_);
        part.program->collect();
      });
      if (&parts_[index + 1] == &last()) finish_all();  // a step in flight may still read the inlets
      relay(part, parts_[index + 1]);
    }
  }

  // They have no outputs, and cannot know what the last card has drawn.
  void describe_for_earlier_parts(const Step& step) {
    earlier_step_ = step;
    earlier_step_.outputs.clear();
    tokens_.clear();
    for (const Run& run : step.runs) {
      for (const Token token : run.tokens) {
        if (token == kLastDrawn) finish_all();
        tokens_.push_back(token == kLastDrawn ? last_drawn_.at(run.sequence) : token);
      }
    }
    size_t first = 0;
    for (Run& run : earlier_step_.runs) {
      run.tokens = std::span(tokens_).subspan(first, run.tokens.size());
      first += run.tokens.size();
    }
  }

  void relay(const Part& from, const Part& to) const {
    for (size_t index = 0; index < from.cut.outlets.size(); ++index) {
      const int outlet = from.cut.outlets[index];
      std::copy_n(from.program->relayed_rows(outlet), tokens_.size() * from.cut.plan.ports[outlet].width,
                  to.program->relayed_rows(to.cut.inlets[index]));
    }
  }

  static void note_drawers(const Step& step, Flight& flight) {
    flight.drawers.clear();
    auto run = step.runs.begin();
    int64_t first_row = 0;
    for (const Output& output : step.outputs) {
      while (output.row >= first_row + std::ssize(run->tokens)) first_row += std::ssize((run++)->tokens);
      flight.drawers.push_back(output.draw ? run->sequence : -1);
    }
  }

  // The results are the last card's own, and so last until its next step.
  std::span<const OutputResult> finish_oldest() {
    const std::vector<int>& drawers = flight(finished_++).drawers;
    const auto results = last().naming_failure([&] { return last().program->collect(); });
    for (size_t index = 0; index < drawers.size(); ++index) {
      if (drawers[index] >= 0) last_drawn_[drawers[index]] = results[index].token;
    }
    return results;
  }

  void finish_all() {
    while (finished_ < submitted_) {
      Flight& own = flight(finished_);
      const std::span<const OutputResult> results = finish_oldest();
      own.results.assign(results.begin(), results.end());
      own.numbers.clear();
      for (OutputResult& result : own.results) {
        for (std::span<const float>* numbers : {&result.logits, &result.vector}) {
          if (!numbers->empty()) *numbers = own.numbers.emplace_back(numbers->begin(), numbers->end());
        }
      }
    }
  }

  const std::vector<Part> parts_;
  PageStaging staging_;
  std::vector<Token> last_drawn_;  // by sequence
  Step earlier_step_;
  std::vector<Token> tokens_;  // of that step
  std::array<Flight, kMaxStepsInFlight> flights_;
  // Counts of steps, from the largest to the smallest.
  int64_t submitted_ = 0;
  int64_t finished_ = 0;
  int64_t collected_ = 0;
};

}  // namespace

std::unique_ptr<Program> make_program(std::vector<Part> parts, const Limits& limits) {
  return std::make_unique<SplitProgram>(std::move(parts), limits);
}

}  // namespace sluice::split
