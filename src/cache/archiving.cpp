// The part of the cache that names whole pages, sends them to the archive, and takes them back.

#include <algorithm>
#include <chrono>
#include <utility>

#include "base/arithmetic.h"
#include "cache/cache.h"

namespace sluice {
namespace {

// The keys of media differ from one process to the next, so their digests stand in for them.
Digest digest_after(const Digest& before, int begin, std::span<const Key> keys, std::span<const Media> all_media) {
  std::array<Token, kPageTokens> tokens{};
  std::ranges::transform(keys, tokens.begin(), [](Key key) { return std::max(key, -1); });
  Fingerprint fingerprint;
  fingerprint.add(before).add(tokens);
  const auto first = std::ranges::lower_bound(all_media, begin, {}, &Media::first);
  for (auto media = first; media != all_media.end() && media->first < begin + kPageTokens; ++media)
    fingerprint.add(media->first).add(media->count).add(media->digest);
  return fingerprint.digest();
}

}  // namespace

Digest Cache::root_digest(std::string_view owner) const {
  return Fingerprint().add(archive_->identity()).add_text(owner).digest();
}

void Cache::name(const OpenSequence& open, PrefixNode& node) const {
  if (archive_ != nullptr) node.digest = digest_after(node.parent->digest, node.begin, node.keys, open.media);
}

void Cache::archive_key_pages(const OpenSequence& open, PrefixNode& node) {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (node.pages[pool].worth == Worth::Key) archive_page(open, node, pool);
  }
}

// A page is stamped just before the one that it follows, so that a conversation leaves the archive from its end. A
// spare page is not written, and if it is there already it goes before any key page.
void Cache::archive_page(const OpenSequence& open, PrefixNode& node, int pool) {
  if (archive_ == nullptr || node.keys.size() != kPageTokens) return;
  const Stamp stamp = open.opened - std::chrono::microseconds(node.begin / kPageTokens);
  NodePage& page = node.pages[pool];
  leave_backlog(node, pool);
  if (page.worth != Worth::Key) {
    archive_->keep({node.digest, pool}, {}, stamp - std::chrono::years(1));
  } else if (!archive_->keep({node.digest, pool}, {.device = page.device}, stamp)) {
    page.in_backlog = stamp;
    backlog_.emplace(stamp, &node, pool);
  }
}

bool Cache::archive_from_backlog() {
  const auto [stamp, node, pool] = *backlog_.begin();
  const NodePage& page = node->pages[pool];
  if (!archive_->keep({node->digest, pool}, {.device = page.device, .host = page.host}, stamp)) return false;
  leave_backlog(*node, pool);
  return true;
}

void Cache::leave_backlog(PrefixNode& node, int pool) {
  if (const std::optional<Stamp> stamp = std::exchange(node.pages[pool].in_backlog, std::nullopt)) {
    backlog_.erase({*stamp, &node, pool});
  }
}

// The digest of each whole page, for as long as the tree or the archive has those that keep all positions.
std::vector<Digest> Cache::reachable_pages(const Prefix& prefix, const Hit& matched) const {
  std::vector<Digest> digests;
  for (const PrefixNode* node : matched.whole_pages()) digests.push_back(node->digest);
  const std::vector<Key> keys = tree_.media().keys_of(prefix);
  for (int begin = round_down(matched.length, kPageTokens); begin + kPageTokens <= std::ssize(keys);
       begin += kPageTokens) {
    const Digest digest = digest_after(digests.empty() ? root_digest(prefix.owner) : digests.back(), begin,
                                       std::span(keys).subspan(begin, kPageTokens), prefix.media);
    for (int pool = 0; pool < std::ssize(pools_); ++pool) {
      if (pools_[pool].keeps_all() && !archive_->has({digest, pool})) return digests;
    }
    digests.push_back(digest);
  }
  return digests;
}

// The index of the first page that must come from the archive to resume after `pages`.
int Cache::Pool::first_restored(int pages, int pages_in_tree) const {
  if (keeps_all()) return std::min(pages, pages_in_tree);
  return is_state() ? pages - 1 : first_page(pages * kPageTokens);
}

// The digests of the pages up to the furthest point where the archive lets a prompt resume. None if that gains nothing.
std::vector<Digest> Cache::restorable_pages(const Prefix& prefix, const Hit& matched) const {
  const int pages_served = resumable(matched, Tier::Disk).length / kPageTokens;
  std::vector<Digest> digests = reachable_pages(prefix, matched);
  const auto resumes_after = [&](int pages) {
    for (int pool = 0; pool < std::ssize(pools_); ++pool) {
      for (int page = pools_[pool].first_restored(pages, pages); page < pages; ++page) {
        if (!archive_->has({digests[page], pool})) return false;
      }
    }
    return true;
  };
  for (; std::ssize(digests) > pages_served; digests.pop_back()) {
    if (resumes_after(static_cast<int>(digests.size()))) return digests;
  }
  return {};
}

bool Cache::archive_has_more(const Prefix& reusable) const {
  return archive_ != nullptr && !restorable_pages(reusable, match(reusable)).empty();
}

// A restore is a sequence of its own, with one step from position 0 whose pages are read rather than computed.
std::vector<Cache::Missing> Cache::begin_restore(const Prefix& reusable, int length) {
  Hit shared = match(reusable);
  const std::vector<Digest> digests = restorable_pages(reusable, shared);
  const int pages = static_cast<int>(digests.size());
  if (pages == 0) return {};
  const int in_tree = std::min(pages, shared.length / kPageTokens);
  shared.cut_to(in_tree);
  for (int index = 0; index < std::ssize(pools_); ++index) {
    const Pool& pool = pools_[index];
    const int needed =
        pool.keeps_all() ? pages_needed(index, shared, length) : pages - pool.first_restored(pages, in_tree);
    if (needed > pool.pages.available()) return {};
  }

  const int end = pages * kPageTokens;
  OpenSequence& open = sequences_.back();
  begin(open, reusable, {}, std::array{end});
  open.step_ends.push_back(end);
  restored_tokens_.assign(reusable.tokens.begin(), reusable.tokens.begin() + end);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].keeps_all()) hold_sources(pool, shared);
  }
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].keeps_all()) take_shared_pages(pool, open, shared);
  }

  std::vector<Missing> missing;
  for (int index = 0; index < std::ssize(pools_); ++index) {
    const Pool& pool = pools_[index];
    const int first = pool.first_restored(pages, in_tree);
    auto& [table, dropped] = open.holdings[index];
    dropped = pool.first_page(end);
    table.resize(pool.is_state() ? 1 : first, kNoPage);
    for (int page = first; page < pages; ++page) {
      table.push_back(allocate(index));
      missing.push_back({{digests[page], index}, table.back()});
    }
  }
  if (missing.empty()) end_restore({});  // a window of one position has no past
  return missing;
}

void Cache::end_restore(std::span<const Missing> failed) {
  OpenSequence& open = sequences_.back();
  size_t end = restored_tokens_.size();
  for (const auto& [name, page] : failed) {
    std::vector<PageId>& table = open.holdings[name.pool].table;
    const auto place = std::ranges::find(table, page);
    if (pools_[name.pool].keeps_all()) end = std::min<size_t>(end, (place - table.begin()) * kPageTokens);
    pools_[name.pool].pages.release(std::exchange(*place, kNoPage));
  }
  const int sequence = static_cast<int>(sequences_.size()) - 1;
  commit(sequence, std::span(restored_tokens_).first(end), true);
  close(sequence);
}

}  // namespace sluice
