#include <random>

#include "cache/rig.h"

namespace sluice::testing_cache {
namespace {

TEST(Cache, HitsEndAtAnyToken) {
  for (const int shared : {0, 1, 63, 64, 65, 128, 150, 199}) {
    Rig rig({kAll}, {16});
    EXPECT_EQ(rig.run(count_from(0, 200)), 0);
    Tokens other = count_from(0, 220);
    other[shared] = 999;
    EXPECT_EQ(rig.run(other), shared);
    EXPECT_EQ(rig.copies, shared % kPageTokens == 0 ? 0 : 1);
    EXPECT_EQ(rig.run(count_from(0, 201)), 200) << "the first branch is still there";
  }
}

TEST(Cache, OwnersShareNothing) {
  Rig rig({kAll}, {16});
  for (const int expected : {0, 99}) {
    for (const char* owner : {"", "a", "ab"}) {
      rig.owner = owner;
      EXPECT_EQ(rig.run(count_from(0, 100)), expected);
    }
  }
}

TEST(Cache, MediaAreSharedOnlyIfTheyAreTheSame) {
  Rig rig({kAll}, {32});
  const Tokens tokens = count_from(0, 200);
  Media image{.first = 70, .count = 100};
  const auto run_with = [&](const Media& media) {
    rig.media = {media};
    return rig.run(tokens);
  };
  EXPECT_EQ(rig.run(tokens), 0);
  EXPECT_EQ(run_with(image), 70) << "its placeholders are not text";
  EXPECT_EQ(run_with(image), 199);
  EXPECT_EQ(run_with({.first = 70, .count = 99}), 70);
  image.digest.back() = 1;
  EXPECT_EQ(run_with(image), 70);
  EXPECT_EQ(run_with({.first = 70, .count = 100}), 199);
}

TEST(Cache, OwnersAndMediaGoWithTheirLastPage) {
  Rig rig({kAll}, {4});
  for (uint8_t turn = 0; turn < 50; ++turn) {
    rig.owner = std::to_string(turn / 2);
    rig.media = {{.first = 0, .count = 100, .digest = {turn}}};
    EXPECT_EQ(rig.run(count_from(0, 128)), 0);
  }
  ASSERT_EQ(rig.cache.open(0, {.owner = "leaves at once"}, 0), 0);
  rig.cache.close(0);
  EXPECT_EQ(rig.cache.occupancy().owners, 1);
  EXPECT_EQ(rig.cache.occupancy().media, 2);
}

TEST(Cache, AFullPoolStillServesItsOnlyPrompt) {
  Rig rig({kAll}, {2});
  rig.run(count_from(0, 128));
  EXPECT_EQ(rig.run(count_from(0, 128)), 127);
}

TEST(Cache, AGrowingConversationKeepsOneCopy) {
  Rig rig({kAll}, {64});
  for (int length = 10; length <= 300; length += 10) EXPECT_EQ(rig.run(count_from(0, length)), length - 10);
  EXPECT_EQ(rig.cache.occupancy().idle, 5);
}

TEST(Cache, ServesNothingFromTheFirstUnshareableToken) {
  Rig rig({kAll}, {16});
  rig.run(count_from(0, 200), 16, 70);
  EXPECT_EQ(rig.run(count_from(0, 210)), 70);
}

TEST(Cache, EvictsTheLongestIdleFromItsEnd) {
  Rig rig({kAll}, {7});
  rig.run(count_from(1000, 192));
  rig.run(count_from(2000, 192));
  EXPECT_EQ(rig.run(count_from(1000, 193)), 192);
  rig.run(count_from(3000, 64));
  EXPECT_EQ(rig.run(count_from(2000, 192)), 128) << "its last page made way";
  EXPECT_EQ(rig.run(count_from(1000, 193)), 192);
}

TEST(Cache, RefusesWhatDoesNotFitAndChangesNothing) {
  Rig rig({kAll}, {4});
  const Tokens tokens = count_from(0, 192);
  ASSERT_EQ(rig.cache.open(0, {}, 192), 0);
  EXPECT_EQ(rig.cache.open(1, {}, 65), std::nullopt);
  ASSERT_TRUE(rig.step(0, tokens, 0, 192));
  rig.cache.commit(0, tokens, true);
  EXPECT_EQ(rig.cache.open(1, {tokens}, 193), 192) << "shared pages take no room";
  EXPECT_FALSE(rig.cache.extend(0, 193));
  rig.cache.check();
}

TEST(Cache, TwinsComputedAtOnceEndUpSharing) {
  Rig rig({kAll}, {4});
  const Tokens tokens = count_from(0, 128);
  for (const int sequence : {0, 1}) ASSERT_EQ(rig.cache.open(sequence, {tokens}, 128), 0);
  for (const int sequence : {0, 1}) {
    ASSERT_TRUE(rig.step(sequence, tokens, 0, 128));
    rig.cache.commit(sequence, tokens, true);
  }
  EXPECT_EQ(rig.cache.occupancy().used, 2);
}

TEST(Cache, AWindowHoldsOnlyItself) {
  Rig rig({window(100)}, {4});
  rig.run(count_from(0, 2000), 32);
  EXPECT_LE(rig.most_used, 3);
  EXPECT_EQ(rig.run(count_from(0, 2010)), 2000);
}

TEST(Cache, AHitNeedsEveryPool) {
  Rig rig({kAll, window(100)}, {64, 4});
  rig.run(count_from(0, 1000));
  Tokens early_branch = count_from(0, 600);
  early_branch[500] = 9999;
  EXPECT_EQ(rig.run(early_branch), 0) << "the window at 500 is gone";

  Rig roomy({kAll, window(100)}, {64, 64});
  roomy.run(count_from(0, 1000));
  EXPECT_EQ(roomy.run(early_branch), 500);
}

TEST(Cache, AStateResumesWhereAStepEndedAtAPagesEdge) {
  Rig rig({kAll, kState}, {16, 8});
  rig.run(count_from(0, 300), 96);
  EXPECT_EQ(rig.run(count_from(0, 310)), 192);
}

TEST(Cache, AStateKeepsItsValueUntilAStepIsCommitted) {
  Rig rig({kState}, {3});
  Tokens tokens = count_from(0, 12);
  ASSERT_EQ(rig.cache.open(0, {}, 10), 0);
  ASSERT_TRUE(rig.step(0, tokens, 0, 10));
  rig.cache.commit(0, std::span(tokens).first(10), true);
  ASSERT_TRUE(rig.step(0, tokens, 10, 11));
  ASSERT_TRUE(rig.step(0, tokens, 11, 12));
  rig.cache.roll_back(0);
  EXPECT_EQ(rig.cache.occupancy().used, 1);
  tokens[10] = 99;
  EXPECT_TRUE(rig.step(0, tokens, 10, 12));
}

TEST(Cache, AWindowResumesFromTheHostAtItsResumePoints) {
  Rig rig({kAll, window(100)}, {64, 4}, 16);
  rig.resume_points = {300, 700};
  rig.run(count_from(0, 1200));
  EXPECT_EQ(rig.saves, 6) << "three pages a point, and no others";
  rig.resume_points = {};
  EXPECT_EQ(rig.run(branching_at(702)), 702);
  EXPECT_EQ(rig.run(branching_at(600)), 320) << "the end of the last page that was saved";
  EXPECT_EQ(rig.run(branching_at(260)), 260);
  EXPECT_EQ(rig.saves, 9) << "those where it was closed; a page that was loaded is not saved again";
}

TEST(Cache, AStateResumesFromTheHostAtTheEdgeBeforeAResumePoint) {
  Rig rig({kAll, kState}, {64, 2}, 3);
  rig.resume_points = {100, 300, 700};
  rig.run(count_from(0, 1000));
  rig.resume_points = {};
  EXPECT_EQ(rig.run(branching_at(690)), 640);
  EXPECT_EQ(rig.run(branching_at(600)), 256);
  EXPECT_EQ(rig.run(count_from(0, 1010)), 960) << "where it was closed is a resume point too";
  EXPECT_EQ(rig.run(branching_at(100)), 0) << "the oldest of four made way";
}

// Random sequences, which often branch from earlier ones, compete for too few pages.
void exercise(const std::vector<Retention>& retentions, uint32_t seed, int& loads, int& restored) {
  struct Live {
    Tokens tokens;
    std::vector<int> step_ends;  // empty while closed
    int shareable = 0;
  };
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  std::vector<int> pages;
  for (const Retention& retention : retentions) {
    pages.push_back(retention == kAll ? 8 + below(30) : 4 + below(12));
  }
  Archive archive;
  const bool archives = below(2) == 0;
  Rig rig(retentions, pages, below(3) * below(16), archives ? &archive : nullptr);
  std::vector<Live> lives(4);
  for (int action = 0; action < 400 && !testing::Test::HasFailure(); ++action) {
    const int sequence = below(lives.size());
    auto& [tokens, ends, shareable] = lives[sequence];
    const int choice = below(16);
    if (choice % 4 == 0 && rig.is_restoring()) rig.end_restore();
    if (choice == 15 && !archive.empty()) std::next(archive.begin(), below(archive.size()))->second.damaged = true;
    if (ends.empty()) {
      tokens = lives[below(lives.size())].tokens;
      tokens.resize(below(tokens.size() + 1));
      const int length = static_cast<int>(tokens.size());
      while (tokens.size() < 400) tokens.push_back(below(2));
      shareable = below(600);
      const std::vector<int> points{below(400), below(400), below(400)};
      const Prefix prefix{std::span(tokens).first(length), {}, below(4) == 0 ? "other" : ""};
      if (archives && !rig.is_restoring() && rig.begin_restore(prefix, length)) continue;
      if (const auto hit = rig.cache.open(sequence, prefix, length, points)) ends = {*hit};
    } else if (choice < 7 && ends.back() < 400) {
      const int end = std::min(400, choice < 3 ? (ends.back() / 64 + 1) * 64 : ends.back() + 1 + below(90));
      if (rig.step(sequence, tokens, ends.back(), end)) ends.push_back(end);
    } else if (choice < 13 && ends.size() > 1) {
      rig.cache.commit(sequence, std::span(tokens).subspan(ends[0], ends[1] - ends[0]), ends[1] <= shareable);
      ends.erase(ends.begin());
    } else if (choice == 13) {
      rig.cache.roll_back(sequence);
      ends.resize(1);
      for (int at = ends[0]; at < 400; ++at) tokens[at] = below(2);
    } else if (choice == 14) {
      rig.cache.close(sequence);
      ends.clear();
    }
    rig.cache.check();
  }
  if (rig.is_restoring()) rig.end_restore();
  for (int sequence = 0; sequence < std::ssize(lives); ++sequence) {
    if (!lives[sequence].step_ends.empty()) rig.cache.close(sequence);
  }
  rig.cache.check();
  EXPECT_EQ(rig.cache.occupancy().used, 0);
  loads += rig.loads;
  restored += rig.restored;
}

TEST(Cache, EveryStepFindsItsPastUnderRandomUse) {
  const std::vector<std::vector<Retention>> plans{{kAll},
                                                  {window(1)},
                                                  {window(64)},
                                                  {window(100), kAll},
                                                  {kState},
                                                  {kAll, window(65), kState},
                                                  {window(70), window(130)}};
  int loads = 0;
  int restored = 0;
  for (uint32_t seed = 0; seed < 210 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    exercise(plans[seed % plans.size()], seed, loads, restored);
  }
  EXPECT_GT(loads, 100);
  EXPECT_GT(restored, 100);
}

}  // namespace
}  // namespace sluice::testing_cache
