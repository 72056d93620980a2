#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "cache/cache.h"

namespace sluice::testing_cache {

using Tokens = std::vector<Token>;

constexpr Retention kAll{};
constexpr Retention kState{Retention::Rule::State};
constexpr Retention window(int size) { return {Retention::Rule::Window, size}; }

inline Tokens count_from(Token first, int length) {
  Tokens tokens(length);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

inline Tokens branching_at(int position) {
  Tokens tokens = count_from(0, position + 100);
  tokens[position] = 9999;
  return tokens;
}

using Rows = std::array<uint64_t, kPageTokens>;

struct ArchivedPage {
  Rows rows{};
  Stamp stamp;
  bool damaged = false;
};
using Archive = std::map<PageName, ArchivedPage>;

// A cache with memory behind it. A row, or a state, holds a hash of all the tokens that led to it.
class Rig final : public PageMover, public PageArchive {
 public:
  // The archive may outlive it, for another rig.
  Rig(std::vector<Retention> retentions, const std::vector<int>& pages, size_t host_pages = 0,
      Archive* archive = nullptr)
      : cache(
            {.pools = retentions, .pages = pages, .host_bytes = std::vector<int64_t>(pages.size(), 1), .sequences = 4},
            *this, archive != nullptr ? this : nullptr),
        retentions_(std::move(retentions)),
        host_pages_(host_pages),
        archive_(archive) {}

  void copy(int pool, PageId from, PageId to) override {
    ++copies;
    rows(pool, to) = rows(pool, from);
  }
  std::optional<PageId> save(int pool, PageId from) override {
    if (host_.size() == host_pages_) return std::nullopt;
    host_[saves] = {pool, rows(pool, from)};
    return saves++;
  }
  void load(PageId host_page, PageId to) override {
    ++loads;
    rows(host_.at(host_page).first, to) = host_.at(host_page).second;
  }
  void discard(PageId host_page) override { EXPECT_EQ(host_.erase(host_page), 1); }

  Digest identity() const override { return {}; }
  bool has(const PageName& name) const override { return archive_->contains(name); }
  bool keep(const PageName& name, PageSource from, Stamp stamp) override {
    if (!has(name) && (from.device != kNoPage || from.host != kNoPage)) {
      if (archive_is_busy) return false;
      (*archive_)[name].rows = from.device != kNoPage ? rows(name.pool, from.device) : host_.at(from.host).second;
    }
    if (has(name)) archive_->at(name).stamp = stamp;
    return true;
  }

  // Returns whether any page was missing.
  bool begin_restore(const Prefix& prefix, int length) {
    missing_ = cache.begin_restore(prefix, length);
    return is_restoring();
  }
  bool is_restoring() const { return !missing_.empty(); }
  void end_restore() {
    std::vector<Cache::Missing> failed;
    for (const Cache::Missing& missing : std::exchange(missing_, {})) {
      const auto found = archive_->find(missing.name);
      const bool is_right = found != archive_->end() && !found->second.damaged;
      rows(missing.name.pool, missing.page) = is_right ? found->second.rows : Rows{};
      ++restored;
      if (is_right) continue;
      archive_->erase(missing.name);
      failed.push_back(missing);
    }
    cache.end_restore(failed);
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
    const Prefix prefix{std::span(tokens).first(length - 1), media, owner};
    while (archive_ != nullptr && begin_restore(prefix, length)) end_restore();
    const int hit = cache.open(0, prefix, length, resume_points).value();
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
  bool archive_is_busy = false;
  std::vector<int> resume_points;  // of each run
  std::vector<Media> media;        // likewise
  std::string owner;               // likewise
  int copies = 0;
  int saves = 0;
  int loads = 0;
  int restored = 0;
  int most_used = 0;

 private:
  Rows& rows(int pool, PageId page) { return device_.at(pool * kMaxPages + page); }
  uint64_t& cell(int pool, PageId page, int row) { return rows(pool, page).at(row); }

  static constexpr int kMaxPages = 64;
  std::vector<Retention> retentions_;
  std::vector<Rows> device_ = std::vector<Rows>(retentions_.size() * kMaxPages);
  size_t host_pages_;
  std::map<PageId, std::pair<int, Rows>> host_;  // each with its pool
  Archive* archive_;
  std::vector<Cache::Missing> missing_;
};

}  // namespace sluice::testing_cache
