// Whole plans: what may not change a token's bits, and the order in which calls take effect.

#include <fmt/core.h>

#include <algorithm>
#include <thread>

#include "backend/harness.h"
#include "reference/draw.h"

namespace sluice::test {
namespace {

using enum Format;

const std::vector<TinyModel> kModels = {{.weights = F16}, {.weights = Q4_K, .window = 70}};

Texts random_texts(reference::RandomWeights& random, const std::vector<int>& lengths) {
  Texts texts(lengths.size());
  std::ranges::transform(lengths, texts.begin(),
                         [&](int length) { return random.tokens(length, TinyModel::kVocabulary); });
  return texts;
}

TEST_P(Ops, RunsAWholeModel) {
  const Plan plan = tiny_model(random, {.window = 20});
  Driver driver = drive(plan, random_texts(random, {70, 10}));
  EXPECT_TRUE(driver.right(driver.run(Role::Prompt, {{0, 66}, {1, 6}})));
  for (int step = 0; step < 4; ++step) EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{1, 1}, {0, 1}})));
}

TEST_P(Ops, KeepsBitsAtEveryChunkSize) {
  for (const TinyModel& model : kModels) {
    SCOPED_TRACE(traits(model.weights).name);
    const Plan plan = tiny_model(random, model);
    Driver driver = drive(plan, random_texts(random, {300, 50}));
    const std::vector<Logits> whole = driver.prompt(0, 300, Keep::All);
    for (const int chunk : {1, 7, 64, 129}) {
      driver.seek(0, 0);
      EXPECT_TRUE(same_bits(driver.prompt(0, chunk == 1 ? 70 : 300, Keep::All, chunk), whole)) << "chunks of " << chunk;
    }
    driver.seek(0, 0);
    driver.prompt(0, 100);
    const std::vector<Logits> shared = driver.run(Role::Prompt, {{1, 50}, {0, 200}}, Keep::Last);
    EXPECT_TRUE(same_bits({shared.back()}, whole)) << "beside another prompt, with one output";
  }
}

TEST_P(Ops, KeepsBitsAmongOtherSequences) {
  for (const TinyModel& model : kModels) {
    SCOPED_TRACE(traits(model.weights).name);
    std::vector<int> lengths(64, 64);
    lengths[0] = 301;
    lengths[1] = 400;
    const Plan plan = tiny_model(random, model);
    Driver driver = drive(plan, random_texts(random, lengths));
    driver.prompt(0, 300);
    driver.prompt(1, 330);
    const std::vector<Logits> alone = driver.run(Role::Generated, {{0, 1}});
    for (const int others : {1, 2, 3, 4, 7, 8, 15, 16, 31, 32, 47, 48, 63}) {
      std::vector<Feed> feeds(others);
      std::ranges::generate(feeds, [sequence = 0]() mutable { return Feed{++sequence, 1}; });
      const int place = others * 2 / 3;
      feeds.insert(feeds.begin() + place, {0, 1});
      driver.seek(0, 300);
      EXPECT_TRUE(same_bits({driver.run(Role::Generated, feeds)[place]}, alone)) << "among " << others << " others";
    }
  }
}

TEST_P(Ops, KeepsBitsInLongerGeneratedRuns) {
  for (const TinyModel& model : kModels) {
    SCOPED_TRACE(traits(model.weights).name);
    const Plan plan = tiny_model(random, model);
    Driver driver = drive(plan, random_texts(random, {320}));
    driver.prompt(0, 250);
    std::vector<Logits> single(70);
    std::ranges::generate(single, [&] { return driver.run(Role::Generated, {{0, 1}}).front(); });
    for (const int count : {2, 8, 9, 70}) {
      driver.seek(0, 250);
      EXPECT_TRUE(same_bits(driver.run(Role::Generated, {{0, count}}), single)) << "a run of " << count;
    }
    if (!backend().device().roles_agree) continue;
    driver.seek(0, 250);
    EXPECT_TRUE(same_bits(driver.prompt(0, 320, Keep::All), single)) << "as a prompt";
  }
}

TEST_P(Ops, GoesOnFromACopiedPage) {
  const Plan plan = tiny_model(random, {.window = 100});
  Texts texts = random_texts(random, {120, 120});
  std::copy_n(texts[0].begin(), 90, texts[1].begin());
  Driver driver = drive(plan, texts);
  driver.prompt(0, 100);
  for (int pool = 0; pool < std::ssize(plan.pools); ++pool) {
    driver.pages(1, pool)[0] = driver.pages(0, pool)[0];
    driver.program().copy_page(pool, driver.pages(0, pool)[1], driver.pages(1, pool)[1]);
  }
  driver.seek(1, 90);
  const std::vector<Logits> forked = driver.run(Role::Prompt, {{1, 30}, {0, 20}});

  Driver fresh = drive(plan, texts);
  EXPECT_TRUE(same_bits(forked, fresh.run(Role::Prompt, {{0, 120}, {1, 120}})));
}

TEST_P(Ops, GoesOnFromPagesSavedOnTheHost) {
  const Plan plan = tiny_model(random, {.window = 100});
  Texts texts = random_texts(random, {120, 120});
  std::copy_n(texts[0].begin(), 90, texts[1].begin());
  Driver driver = drive(plan, texts);
  const int pools = static_cast<int>(plan.pools.size());

  // Saved while the step that writes them is in flight, and loaded from a copy in parts that end elsewhere.
  Program& program = driver.program();
  program.submit({.runs = {driver.next_run(0, std::span(texts[0]).first(90))}});
  const auto parts_of = [&](int pool, int64_t count) {
    std::vector<PagePart> parts;
    const int64_t bytes = program.page_bytes(pool);
    const int64_t each = bytes / count + 256;
    for (int64_t first = 0; first < bytes; first += each)
      parts.push_back({pool, first, std::min(each, bytes - first), first + 256});
    return parts;
  };
  std::vector<std::unique_ptr<HostBlock>> copies;
  for (int index = 0; index < 2 * pools; ++index) {
    const int64_t bytes = program.page_bytes(index / 2);
    EXPECT_GE(bytes, stored_bytes(F16, int64_t{kPageTokens} * 2 * 128));
    const std::unique_ptr<HostBlock> saved = program.make_host_block(bytes + 256);
    for (const PagePart& part : parts_of(index / 2, 1 + index % 2 * 4))
      saved->save(driver.pages(0, index / 2)[index % 2], part);
    std::thread([&, fence = program.fence()] {
      copies.push_back(program.make_host_block(bytes + 256));
      fence();
      std::ranges::copy(saved->bytes(), copies.back()->bytes().begin());
    }).join();
  }
  program.collect();
  driver.fill_pages(1);
  for (int index = 0; index < 2 * pools; ++index) {
    for (const PagePart& part : parts_of(index / 2, 3 - index % 2 * 2))
      copies[index]->load(driver.pages(1, index / 2)[index % 2], part);
  }
  driver.seek(1, 90);
  const std::vector<Logits> resumed = driver.run(Role::Prompt, {{1, 30}});

  EXPECT_TRUE(same_bits(resumed, drive(plan, texts).prompt(1, 120, Keep::All)));
}

TEST_P(Ops, SavesAPageBeforeALaterStepOverwritesIt) {
  constexpr int kRepeats = 500;  // so that the saves are far behind, if they run beside the steps
  const Plan plan = tiny_model(random, {.window = 100});
  Texts texts = random_texts(random, {60, 60, 60});
  std::copy_n(texts[0].begin(), 40, texts[1].begin());
  Driver driver = drive(plan, texts);
  Program& program = driver.program();
  driver.fill_pages(1);
  driver.run(Role::Prompt, {{0, 40}});

  std::vector<std::unique_ptr<HostBlock>> saved;
  const auto whole = [&](int pool) { return PagePart{.pool = pool, .bytes = program.page_bytes(pool)}; };
  for (int pool = 0; pool < std::ssize(plan.pools); ++pool) {
    saved.push_back(program.make_host_block(program.page_bytes(pool)));
  }
  for (int save = 0; save < kRepeats * std::ssize(saved); ++save) {
    const int pool = save / kRepeats;
    saved[pool]->save(driver.pages(0, pool)[0], whole(pool));
  }
  driver.seek(0, 0);
  program.submit({.runs = {driver.next_run(0, texts[2])}});
  for (int pool = 0; pool < std::ssize(saved); ++pool) saved[pool]->load(driver.pages(1, pool)[0], whole(pool));
  program.collect();
  driver.seek(1, 40);
  const std::vector<Logits> resumed = driver.run(Role::Prompt, {{1, 20}});

  EXPECT_TRUE(same_bits(resumed, drive(plan, texts).prompt(1, 60, Keep::All)));
}

TEST_P(Ops, FeedsDrawnTokensWithTwoStepsInFlight) {
  constexpr int kPrompt = 60;
  constexpr int kSteps = 12;
  const Plan plan = tiny_model(random, {});
  Texts texts = random_texts(random, {kPrompt + kSteps, kPrompt + kSteps, kPrompt + kSteps});
  Driver driver = drive(plan, texts);
  const std::vector<Token> last = {kLastDrawn};
  const auto draw = [](int sequence, std::span<const Token> recent) {
    return Draw{.settings = {.temperature = 2, .presence_penalty = 100, .seed = static_cast<uint64_t>(sequence)},
                .recent = recent};
  };
  // Step 0 is the prompts. The sequences take different rows from one step to the next.
  const auto sequence_at = [](int step, int row) { return (step + row) % 3; };
  const auto submit = [&](int index) {
    Step step{.role = index == 0 ? Role::Prompt : Role::Generated};
    for (int row = 0; row < 3; ++row) {
      const int sequence = sequence_at(index, row);
      step.runs.push_back(
          driver.next_run(sequence, index == 0 ? std::span<const Token>(texts[sequence]).first(kPrompt) : last));
      step.outputs.push_back({index == 0 ? (row + 1) * kPrompt - 1 : row, true,
                              draw(sequence, std::span(last).first(index == 0 ? 0 : 1))});
    }
    driver.program().submit(step);
  };

  std::vector<Logits> ahead;
  submit(0);
  for (int index = 0; index < kSteps; ++index) {
    submit(index + 1);
    const std::span<const OutputResult> results = driver.program().collect();
    ASSERT_EQ(results.size(), 3);
    for (int row = 0; row < 3; ++row) {
      const int sequence = sequence_at(index, row);
      const int position = kPrompt - 1 + index;
      const auto recent = std::span(texts[sequence]).subspan(position, index == 0 ? 0 : 1);
      const std::vector<Token> acceptable =
          reference::acceptable_draws(results[row].logits, draw(sequence, recent), position);
      EXPECT_EQ(std::ranges::count(acceptable, results[row].token), 1) << "step " << index << ", row " << row;
      texts[sequence][position + 1] = results[row].token;
      if (index > 0) ahead.push_back({sequence, position, {results[row].logits.begin(), results[row].logits.end()}});
    }
  }
  driver.program().collect();

  Driver known = drive(plan, texts);
  known.run(Role::Prompt, {{0, kPrompt}, {1, kPrompt}, {2, kPrompt}}, Keep::None);
  EXPECT_TRUE(same_bits(ahead, known.run(Role::Generated, {{0, kSteps}, {1, kSteps}, {2, kSteps}})));
}

TEST_P(Ops, AssessesEveryOpAndAllMemory) {
  const Plan plan = tiny_model(random, {.weights = Q4_K});
  const Assessment assessment = backend().assess(plan, {.positions = 640, .prompt_rows = 64, .pages = {100}});
  EXPECT_TRUE(assessment.refusals.empty());
  ASSERT_EQ(assessment.kernels.size(), plan.ops.size());
  for (const KernelChoice& kernel : assessment.kernels) EXPECT_FALSE(kernel.prompt.empty() || kernel.generated.empty());
  const int64_t weights = stored_bytes(Q4_K, int64_t{256} * (TinyModel::kVocabulary + 2 * (512 + 256 + 3 * 512)));
  EXPECT_GE(assessment.memory.weights, weights);
  EXPECT_GE(assessment.memory.cache, stored_bytes(F16, int64_t{100} * kPageTokens * 4 * 128));
  EXPECT_GT(assessment.memory.workspace, 0);
}

TEST_P(Ops, RefusesACacheFormatItLacks) {
  const Plan plan = tiny_model(random, {.cache = Q4_1});
  const Limits limits{.positions = 64, .prompt_rows = 64, .pages = {1}};
  EXPECT_FALSE(backend().assess(plan, limits).refusals.empty());
  EXPECT_ANY_THROW(backend().compile(plan, limits));
}

}  // namespace
}  // namespace sluice::test
