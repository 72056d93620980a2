#include "cache/cache.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

namespace sluice {
namespace {

using Tokens = std::vector<Token>;

constexpr Retention kAll{};
constexpr Retention kState{Retention::Rule::State};
constexpr Retention window(int size) { return {Retention::Rule::Window, size}; }

Tokens count_from(Token first, int length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

// A cache with memory behind it. A row, or a state, holds a hash of all the tokens that led to it.
class Rig final : public PageMover {
 public:
  Rig(std::vector<Retention> retentions, const std::vector<int>& pages, const std::vector<int>& host_pages = {})
      : cache({retentions, pages, host_pages, 4}, *this), retentions_(std::move(retentions)) {}

  void copy(int pool, PageId from, PageId to) override {
    ++copies;
    move(pool, from, to);
  }
  bool save(int pool, PageId from, PageId host_page) override {
    if (host_page >= host_memory) return false;
    ++saves;
    move(pool, from, kMaxPages + host_page);
    return true;
  }
  void load(int pool, PageId host_page, PageId to) override {
    ++loads;
    move(pool, kMaxPages + host_page, to);
  }

  // Computes tokens[begin, end), and expects to find all that they read.
  bool step(int sequence, const Tokens& tokens, int begin, int end) {
    if (!cache.extend(sequence, end)) return false;
    std::vector<uint64_t> hashes{1};
    for (const Token token : tokens) hashes.push_back(hashes.back() * 1000003 + token + 1);
    for (int pool = 0; pool < std::ssize(retentions_); ++pool) {
      const auto table = cache.page_table(sequence, pool);
      if (retentions_[pool] == kState) {
        EXPECT_EQ(begin == 0 ? 1 : cell(pool, table[0], 0), hashes[begin]);
        cell(pool, table[1], 0) = hashes[end];
        continue;
      }
      const auto row = [&](int at) -> uint64_t& { return cell(pool, table[at / kPageTokens], at % kPageTokens); };
      for (int at = begin; at < end; ++at) row(at) = hashes[at + 1];
      const int size = retentions_[pool].window;
      int wrong = 0;
      for (int at = size > 0 ? std::max(0, begin - size + 1) : 0; at < end; ++at) wrong += row(at) != hashes[at + 1];
      EXPECT_EQ(wrong, 0) << "in pool " << pool;
    }
    return true;
  }

  // From opening to closing, in steps of `chunk`. Returns the hit.
  int run(const Tokens& tokens, int chunk = 64, int shareable = 1 << 30) {
    const int length = static_cast<int>(tokens.size());
    const int hit = cache.open(0, {std::span(tokens).first(length - 1), media, owner}, length, resume_points).value();
    for (int begin = hit, end = 0; begin < length; begin = end) {
      end = std::min({length, begin + chunk, begin < shareable ? shareable : length});
      EXPECT_TRUE(step(0, tokens, begin, end));
      cache.commit(0, std::span(tokens).subspan(begin, end - begin), end <= shareable);
      most_used = std::max(most_used, cache.occupancy().used);
      cache.check();
    }
    cache.close(0);
    cache.check();
    return hit;
  }

  Cache cache;
  std::vector<int> resume_points;  // of each run
  std::vector<Media> media;        // likewise
  std::string owner;               // likewise
  int host_memory = kMaxPages;     // in pages of each pool
  int copies = 0;
  int saves = 0;
  int loads = 0;
  int most_used = 0;

 private:
  uint64_t& cell(int pool, PageId page, int row) {
    return memory_.at((2 * pool * kMaxPages + page) * kPageTokens + row);
  }
  void move(int pool, PageId from, PageId to) {
    for (int row = 0; row < kPageTokens; ++row) cell(pool, to, row) = cell(pool, from, row);
  }

  static constexpr int kMaxPages = 64;  // on the device, and as many on the host
  std::vector<Retention> retentions_;
  std::vector<uint64_t> memory_ = std::vector<uint64_t>(2 * retentions_.size() * kMaxPages * kPageTokens);
};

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

Tokens branching_at(int position) {
  Tokens tokens = count_from(0, position + 100);
  tokens[position] = 9999;
  return tokens;
}

TEST(Cache, AWindowResumesFromTheHostAtItsResumePoints) {
  Rig rig({kAll, window(100)}, {64, 4}, {0, 16});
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
  Rig rig({kAll, kState}, {64, 2}, {0, 3});
  rig.resume_points = {100, 300, 700};
  rig.run(count_from(0, 1000));
  rig.resume_points = {};
  EXPECT_EQ(rig.run(branching_at(690)), 640);
  EXPECT_EQ(rig.run(branching_at(600)), 256);
  EXPECT_EQ(rig.run(count_from(0, 1010)), 960) << "where it was closed is a resume point too";
  EXPECT_EQ(rig.run(branching_at(100)), 0) << "the oldest of four made way";
}

TEST(Cache, MakesDoWithTheHostMemoryThatItGets) {
  Rig rig({kAll, kState}, {64, 2}, {0, 8});
  rig.host_memory = 1;
  rig.resume_points = {100, 300, 700};
  rig.run(count_from(0, 1000));
  EXPECT_EQ(rig.run(branching_at(690)), 640);
}

// Random sequences, which often branch from earlier ones, compete for too few pages.
int exercise(const std::vector<Retention>& retentions, uint32_t seed) {
  struct Live {
    Tokens tokens;
    std::vector<int> step_ends;  // empty while closed
    int shareable = 0;
  };
  std::mt19937 random(seed);
  const auto below = [&](size_t bound) { return static_cast<int>(random() % bound); };
  std::vector<int> pages;
  std::vector<int> host_pages;
  for (const Retention& retention : retentions) {
    pages.push_back(retention == kAll ? 8 + below(30) : 4 + below(12));
    host_pages.push_back(retention == kAll ? 0 : below(12));
  }
  Rig rig(retentions, pages, host_pages);
  rig.host_memory = 4 + below(12);
  std::vector<Live> lives(4);
  for (int action = 0; action < 400 && !testing::Test::HasFailure(); ++action) {
    const int sequence = below(lives.size());
    auto& [tokens, ends, shareable] = lives[sequence];
    const int choice = below(16);
    if (ends.empty()) {
      tokens = lives[below(lives.size())].tokens;
      tokens.resize(below(tokens.size() + 1));
      const int length = static_cast<int>(tokens.size());
      while (tokens.size() < 400) tokens.push_back(below(2));
      shareable = below(600);
      const std::vector<int> points{below(400), below(400), below(400)};
      if (const auto hit = rig.cache.open(sequence, {std::span(tokens).first(length), {}, below(4) == 0 ? "other" : ""},
                                          length, points))
        ends = {*hit};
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
  for (int sequence = 0; sequence < std::ssize(lives); ++sequence) {
    if (!lives[sequence].step_ends.empty()) rig.cache.close(sequence);
  }
  rig.cache.check();
  EXPECT_EQ(rig.cache.occupancy().used, 0);
  return rig.loads;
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
  for (uint32_t seed = 0; seed < 210 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    loads += exercise(plans[seed % plans.size()], seed);
  }
  EXPECT_GT(loads, 100);
}

}  // namespace
}  // namespace sluice
