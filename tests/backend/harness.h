#pragma once

// One op suite for every back end. Each Ops test runs on every usable device, and again with each of its features
// disabled. Pick one with, for example, --gtest_filter='*/cuda0' or '*/cuda0_no_hopper'. A software device is slow,
// and takes part only if SLUICE_TEST_SOFTWARE is set.

#include <gtest/gtest.h>

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "plan/builder.h"
#include "reference/interpreter.h"
#include "reference/random_weights.h"

namespace sluice::test {

using Texts = std::vector<std::vector<Token>>;

struct Variant {
  std::string label;
  std::string device;
  BackendOptions options;
  reference::Rounding rounding;
};

inline void PrintTo(const Variant& variant, std::ostream* out) { *out << variant.label; }

struct Logits {
  int sequence = 0;
  int position = 0;
  std::vector<float> values;
  bool after_prompt = false;  // it or an earlier row of the sequence was computed as part of a prompt
  bool of_image = false;      // the Image pass delivered it
};

// The next tokens of a sequence's text.
struct Feed {
  int sequence = 0;
  int count = 1;
};

// Which rows of each run give their logits.
enum class Keep { All, Last, None };

struct Room {
  int prompt_rows = 320;
  int generated_rows = 72;
  int first_page = 0;  // pages below it exist, but are not used
  Offload offload;
};

// Feeds fixed texts through a program, in pages that lie in no order.
class Driver {
 public:
  Driver(Backend& backend, reference::Rounding rounding, const Plan& plan, const Texts& texts, Room room = {});

  std::vector<Logits> run(Role role, const std::vector<Feed>& feeds, Keep keep = Keep::All);
  // Feeds a sequence as a prompt, in chunks, until it has `length` tokens.
  std::vector<Logits> prompt(int sequence, int length, Keep keep = Keep::None, int chunk = 0);
  void seek(int sequence, int position) { positions_[sequence] = position; }
  // Makes the text a pair. Before it is fed.
  void set_second_segment(int sequence, int position);
  // Puts tiles in the text, or makes it an image's patches. Before it is fed.
  void set_spans(int sequence, std::span<const Span> spans);
  // Runs the Image pass on a sequence of patches. A row's position is its place in the result.
  std::vector<Logits> encode(int sequence);
  // Overwrites every page with the keys and values of `token`.
  void fill_pages(Token token);

  // The run of `tokens` at the sequence's position, which moves past them.
  Run next_run(int sequence, std::span<const Token> tokens);
  std::vector<PageId>& pages(int sequence, int pool) { return pages_[sequence][pool]; }
  Program& program() { return *program_; }

  // Compares with the reference.
  testing::AssertionResult right(const std::vector<Logits>& rows);

 private:
  using PageTables = std::vector<std::vector<PageId>>;  // by pool

  void bring_spans(Run& run);

  const Plan& plan_;
  Texts texts_;
  Room room_;
  reference::Interpreter reference_;
  std::optional<reference::Interpreter> prompt_reference_;  // if prompts are rounded more
  std::map<int, bool> had_prompt_;                          // by sequence
  std::vector<int> positions_;
  std::map<int, int> second_segments_;            // by sequence
  std::map<int, std::span<const Span>> spans_;    // by sequence
  std::map<int, std::vector<Span>> shown_spans_;  // their parts within the latest run
  std::vector<PageTables> pages_;
  std::vector<PageTables> shown_pages_;  // without those that have left the window
  std::unique_ptr<Program> program_;
};

// Each row of `got` against the row of `expected` with the same sequence and position.
testing::AssertionResult same_bits(const std::vector<Logits>& got, const std::vector<Logits>& expected);

// Texts of these lengths in which no token occurs twice: they count up from 0.
Texts distinct_texts(const std::vector<int>& lengths);

Rope make_rope(int turned, Rope::Pairing pairing = Rope::Pairing::HalfSplit);

// A two-layer model with the whole of a real one's plan.
struct TinyModel {
  static constexpr int kVocabulary = 500;
  Format weights = Format::F16;
  Format cache = Format::F16;
  int window = 0;  // of the first layer
};
Plan tiny_model(reference::RandomWeights& random, TinyModel model);

class Ops : public testing::TestWithParam<Variant> {
 protected:
  static Backend& backend();
  static Driver drive(const Plan& plan, const Texts& texts, Room room = {}) {
    return {backend(), GetParam().rounding, plan, texts, room};
  }

  reference::RandomWeights random;
};

}  // namespace sluice::test
