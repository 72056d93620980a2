// What the cache keeps in RAM and in its archive.

#include "cache/rig.h"

namespace sluice::testing_cache {
namespace {

struct Kind {
  std::vector<Retention> pools;
  std::vector<int> pages;  // for one prompt of 1000 tokens
};

const std::vector<Kind> kKinds{
    {{kAll}, {16}}, {{kAll, window(100)}, {16, 4}}, {{window(100)}, {3}}, {{kAll, kState}, {16, 2}}, {{kState}, {2}}};

TEST(Tiers, TwoConversationsTakeTurnsThroughRam) {
  for (const auto& [pools, pages] : kKinds) {
    Rig rig(pools, pages, 24);
    rig.resume_points = {999};
    EXPECT_EQ(rig.run(count_from(0, 1000)), 0);
    EXPECT_EQ(rig.run(count_from(5000, 1000)), 0);
    for (const Token first : {0, 5000, 0, 5000}) {
      const int hit = rig.run(count_from(first, 1000));
      EXPECT_EQ(hit, rig.cache.has_state() ? 960 : 999);
      EXPECT_EQ(rig.cache.origins(0).from_ram, hit);
    }
  }
}

TEST(Tiers, TooLittleRamKeepsTheBeginning) {
  Rig rig({kAll}, {16}, 5);
  rig.resume_points = {999};
  rig.run(count_from(0, 1000));
  rig.run(count_from(5000, 1000));
  EXPECT_EQ(rig.run(count_from(0, 1000)), 5 * kPageTokens);
}

TEST(Tiers, PointsForEditsNeverPushOutAConversationsEnd) {
  Rig rig({kAll, kState}, {64, 2}, 12);
  for (int point = 70; point < 1000; point += 64) rig.resume_points.push_back(point);
  rig.run(count_from(0, 1000));
  rig.run(count_from(5000, 1000));
  EXPECT_EQ(rig.run(count_from(0, 1000)), 960);
}

TEST(Tiers, TheEndsOfEarlierTurnsMakeWayBeforeAnotherConversation) {
  Archive archive;
  Rig rig({kAll, kState}, {64, 2}, 8, &archive);
  rig.resume_points = {199};
  rig.run(count_from(5000, 200));
  const Archive other = archive;
  for (int length = 100; length < 2000; length += 100) {
    rig.resume_points = {length - 1};
    rig.run(count_from(0, length));
  }
  const auto outlasts_the_other = [&](const auto& page) {
    return page.first.pool == 1 && page.second.stamp > other.begin()->second.stamp + std::chrono::microseconds(10);
  };
  EXPECT_EQ(std::ranges::count_if(archive, outlasts_the_other), 2);
  EXPECT_EQ(rig.run(count_from(5000, 200)), 192);
  EXPECT_EQ(rig.cache.origins(0).from_ram, 192);
}

TEST(Tiers, TheArchiveServesALaterProcessTheSameOwnerAndMedia) {
  for (const auto& [pools, pages] : kKinds) {
    Archive archive;
    const auto run = [&, &pools = pools, &pages = pages](const std::string& owner, uint8_t image, int other_images) {
      Rig rig(pools, pages, 0, &archive);
      for (int other = 0; other < other_images; ++other) {  // so that the image's key is another
        rig.media = {{.first = 0, .count = 1, .digest = {0, 1}}};
        rig.run(count_from(0, 70));
      }
      rig.owner = owner;
      rig.media = {{.first = 10, .count = 100, .digest = {image}}};
      rig.resume_points = {999};
      const int hit = rig.run(count_from(0, 1000));
      EXPECT_EQ(rig.cache.origins(0).from_disk, hit);
      return hit;
    };
    EXPECT_EQ(run("a", 1, 0), 0);
    EXPECT_EQ(run("a", 1, 1), 960);
    EXPECT_EQ(run("b", 1, 0), 0);
    EXPECT_EQ(run("a", 2, 0), 0);
  }
}

TEST(Tiers, ADamagedPageCostsOnlyWhatFollowsThePointBeforeIt) {
  for (const auto& [pools, expected] : {std::pair<std::vector<Retention>, int>{{kAll}, 640}, {{kAll, kState}, 256}}) {
    Archive archive;
    const auto run = [&, &pools = pools] {
      Rig rig(pools, std::vector(pools.size(), 16), 0, &archive);
      rig.resume_points = {300, 999};
      return rig.run(count_from(0, 1000));
    };
    run();
    std::map<Stamp, ArchivedPage*, std::greater<>> from_the_start;
    for (auto& [name, page] : archive) {
      if (name.pool == 0) from_the_start[page.stamp] = &page;
    }
    std::next(from_the_start.begin(), 10)->second->damaged = true;
    EXPECT_EQ(run(), expected);
    EXPECT_EQ(run(), 960) << "it was written again";
  }
}

TEST(Tiers, ABusyArchiveLaterGetsWhatIsStillOnTheDeviceOrTheHost) {
  for (const auto& [pools, pages] : kKinds) {
    Archive archive;
    Rig rig(pools, pages, 60, &archive);
    rig.resume_points = {999};
    rig.archive_is_busy = true;
    for (Token first = 0; first < 500000; first += 5000) rig.run(count_from(first, 1000));
    EXPECT_FALSE(rig.cache.archive_from_backlog());
    EXPECT_TRUE(archive.empty());

    rig.archive_is_busy = false;
    while (rig.cache.has_backlog()) ASSERT_TRUE(rig.cache.archive_from_backlog());
    Rig later(pools, pages, 0, &archive);
    EXPECT_EQ(later.run(count_from(495000, 1000)), 960);
    EXPECT_EQ(later.run(count_from(490000, 1000)), 960);
    EXPECT_EQ(later.run(count_from(0, 1000)), 0) << "it had left the host too";
  }
}

TEST(Tiers, OnlyWhatTheTreeLacksIsRestored) {
  Archive archive;
  Rig rig({kAll, kState}, {64, 2}, 0, &archive);
  rig.resume_points = {999};
  rig.run(count_from(0, 1000));
  rig.run(count_from(5000, 1000));
  EXPECT_EQ(rig.run(count_from(0, 1000)), 960);
  EXPECT_EQ(rig.restored, 1);
}

TEST(Tiers, ASequenceWithoutResumePointsLeavesNothing) {
  Archive archive;
  Rig rig({kAll, kState}, {16, 2}, 99, &archive);
  rig.run(count_from(0, 1000));
  rig.run(count_from(5000, 1000));
  EXPECT_EQ(rig.saves, 0);
  EXPECT_TRUE(archive.empty());
}

}  // namespace
}  // namespace sluice::testing_cache
