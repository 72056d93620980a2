// Choosing a device, and what the CPU back end promises beyond the op suite.

#include <gmock/gmock.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <fstream>

#include "backend/devices.h"
#include "backend/harness.h"
#include "base/error.h"
#include "base/log.h"

namespace {
std::atomic<int64_t> allocations = 0;
}

// The sanitizers have an operator new of their own, which their other forms of it and of delete must match.
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }
#endif

namespace sluice::test {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

auto fails_with(const char* text) { return ThrowsMessage<Error>(HasSubstr(text)); }

int64_t resident_bytes() {
  int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

TEST(Devices, EndWithAUsableCpuAfterAnEntryForCuda) {
  const std::vector<DeviceListing> devices = list_devices();
  EXPECT_THAT(devices.front().name, testing::StartsWith("cuda"));
  EXPECT_EQ(devices.back().name, "cpu");
  EXPECT_EQ(devices.back().problem, "");
}

TEST(Devices, ThatCannotBeUsedAreErrors) {
  EXPECT_THAT([] { open_backend("vulkan:99", {}); }, fails_with("vulkan"));
  for (const char* name : {"", "tpu", "cuda:", "cuda:-1", "cuda:0x", "cpu:0", "vulkan:", "vulkan0"}) {
    EXPECT_THAT([&] { open_backend(name, {}); }, fails_with("unknown device")) << name;
  }
  EXPECT_THAT([] { open_backend("cuda:99", {}); }, fails_with("cuda"));
  EXPECT_THAT([] { open_backend("cpu", {.threads = 100000}); }, fails_with("-t takes"));
}

TEST(Devices, AutoSaysWhatItChose) {
  std::string said;
  log::set_sink([&](log::Level /*level*/, std::string_view line) { said = line; });
  const std::unique_ptr<Backend> backend = open_backend("auto", {});
  log::set_sink({});
  EXPECT_THAT(said, HasSubstr(backend->device().name));
}

class Cpu : public testing::Test {
 protected:
  std::unique_ptr<Backend> backend = open_backend("cpu", {.threads = 3});
  reference::RandomWeights random;
};

TEST_F(Cpu, KeepsBitsWithAnyNumberOfThreads) {
  for (const TinyModel model : {TinyModel{}, TinyModel{Format::Q5_K, Format::Q8_0, 300}}) {
    const Plan plan = tiny_model(random, model);
    const Texts texts = {random.tokens(610, TinyModel::kVocabulary)};
    std::vector<Logits> expected;
    for (const int threads : {1, 2, 13}) {
      const std::unique_ptr<Backend> other = open_backend("cpu", {.threads = threads});
      Driver driver(*other, {}, plan, texts);
      std::vector<Logits> rows = driver.prompt(0, 600, Keep::Last);
      for (const int count : {1, 3, 6}) rows.push_back(driver.run(Role::Generated, {{0, count}}).front());
      if (threads == 1) expected = rows;
      EXPECT_TRUE(same_bits(rows, expected)) << threads << " threads";
    }
  }
}

// Where the processor has AMX, that takes 16 tokens at a time, and 16 spans of columns.
TEST_F(Cpu, MultipliesEveryFormatWithTheSameBitsForAnyNumberOfTokens) {
  constexpr int kTokens = 70;
  for (const FormatTraits& format : all_formats()) {
    const int columns = format.block_weights <= 32 ? 19 * 32 : 768;
    PlanBuilder builder;
    const Value rows = builder.embed(random.table(kTokens, columns));
    const Value shown = builder.select_rows(builder.linear({rows}, {{random.matrix(format.format, 90, columns)}}));
    const Plan plan = std::move(builder).finish(shown);
    Driver driver(*backend, {}, plan, distinct_texts({kTokens}));
    const std::vector<Logits> singly = driver.prompt(0, kTokens, Keep::All, 1);
    for (const int chunk : {15, 16, 37, kTokens}) {
      driver.seek(0, 0);
      EXPECT_TRUE(same_bits(driver.prompt(0, kTokens, Keep::All, chunk), singly)) << format.name << ", " << chunk;
    }
  }
}

TEST_F(Cpu, EmbedsExactlyFromRepackedWeights) {
  for (const FormatTraits& format : all_formats()) {
    const Weight table = random.matrix(format.format, 37, 512);
    PlanBuilder builder;
    const Value rows = builder.embed(table);
    builder.linear({rows}, {{table}});
    const Value shown = builder.select_rows(rows);
    const Plan plan = std::move(builder).finish(shown);
    Driver driver(*backend, {}, plan, distinct_texts({37}));
    EXPECT_TRUE(driver.right(driver.prompt(0, 37, Keep::All))) << format.name;
  }
}

TEST_F(Cpu, AllocatesNothingInAStep) {
  if (allocations == 0) GTEST_SKIP() << "allocations are not counted under a sanitizer";
  const Plan plan = tiny_model(random, {.weights = Format::Q4_K});
  const Texts texts = {random.tokens(301, TinyModel::kVocabulary)};
  Driver driver(*backend, {}, plan, texts);
  const Draw draw{{.top_k = 40, .top_p = 0.9F, .repeat_penalty = 1.1F}, texts[0]};
  for (const Role role : {Role::Prompt, Role::Generated}) {
    const Step step{
        role, {driver.next_run(0, std::span(texts[0]).first(role == Role::Prompt ? 300 : 1))}, {{0, true, draw}}};
    const int64_t before = allocations;
    driver.program().submit(step);
    driver.program().collect();
    EXPECT_EQ(allocations, before);
  }
}

TEST_F(Cpu, LeavesUnusedPagesOutOfMemory) {
  const Plan plan = tiny_model(random, {});
  const int64_t before = resident_bytes();
  Driver driver(*backend, {}, plan, distinct_texts({100}), {.first_page = 30000});  // 2 GB
  driver.prompt(0, 100);
  EXPECT_LT(resident_bytes() - before, 64 << 20);
}

TEST_F(Cpu, DoesNotHoldAMappedWeightTwice) {
  Weight weight = random.matrix(Format::Q8_0, 16384, 2048);
  const std::string path = testing::TempDir() + "sluice-weights-" + std::to_string(getpid());
  std::ofstream(path).write(reinterpret_cast<const char*>(weight.data), weight.bytes());
  const MappedFile file(path);
  unlink(path.c_str());
  weight.data = file.bytes().data();

  PlanBuilder builder;
  const Value logits = builder.linear({builder.select_rows(builder.embed(random.table(1, 2048)))}, {{weight}});
  Plan plan = std::move(builder).finish(logits);
  plan.files = {&file};
  Driver driver(*backend, {.int8_activations = true}, plan, distinct_texts({1}));
  int64_t resident_kib = -1;
  std::ifstream mappings("/proc/self/smaps");
  for (std::string word; mappings >> word && word != path;) continue;
  for (std::string word; mappings >> word && word != "Rss:";) continue;
  mappings >> resident_kib;
  EXPECT_EQ(resident_kib, 0);
  // The reference reads the mapping again.
  EXPECT_TRUE(driver.right(driver.run(Role::Generated, {{0, 1}})));
}

TEST_F(Cpu, RefusesStepsOutsideItsLimits) {
  const Plan plan = tiny_model(random, {});
  const auto program = backend->compile(plan, {.positions = 64, .prompt_rows = 2, .pages = {1}});
  const auto submit = [&](int position, const std::vector<Token>& tokens, const std::vector<PageId>& pages) {
    return [=, &program] { program->submit({.runs = {{0, position, tokens, {pages}}}}); };
  };
  EXPECT_THAT(submit(0, {TinyModel::kVocabulary}, {0}), fails_with("outside the vocabulary"));
  EXPECT_THAT(submit(0, {1, 2, 3}, {0}), fails_with("more than 2 tokens"));
  EXPECT_THAT(submit(63, {1, 2}, {0, 0}), fails_with("past the limit"));
  EXPECT_THAT(submit(0, {1}, {1}), fails_with("no page 1"));
  EXPECT_THAT(submit(0, {1}, {}), fails_with("page table ends"));
  EXPECT_THAT([&] { program->collect(); }, fails_with("no step is in flight"));
}

}  // namespace
}  // namespace sluice::test
