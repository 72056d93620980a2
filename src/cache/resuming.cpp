// The part of the cache that finds a prompt's prefix, and opens a sequence there.

#include <algorithm>
#include <utility>

#include "base/arithmetic.h"
#include "cache/cache.h"

namespace sluice {

Cache::Hit Cache::match(const Prefix& prefix) const {
  const std::vector<Key> keys = tree_.media().keys_of(prefix);
  Hit hit;
  for (const PrefixNode* node = tree_.find_root(prefix.owner); node != nullptr && hit.length % kPageTokens == 0;
       node = hit.path.back()) {
    const auto rest = std::span(keys).subspan(hit.length);
    const auto child = PrefixTree::closest_child(*node, rest.first(std::min<size_t>(rest.size(), kPageTokens)));
    if (child.length == 0) break;
    hit.path.push_back(child.node);
    hit.length += child.length;
  }
  return hit;
}

// The longest part of a match at which every pool can resume, with pages from no further than `tier`.
Cache::Hit Cache::resumable(Hit hit, Tier tier) const {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (!pools_[pool].keeps_all()) continue;
    const auto gap =
        std::ranges::find_if(hit.path, [&](const PrefixNode* node) { return !node->pages[pool].is_within(tier); });
    if (gap != hit.path.end()) hit.cut_to(gap - hit.path.begin());
  }
  // Within a page a later position needs no more pages than an earlier one, so only its end is worth trying.
  while (hit.length > 0 && !can_resume(hit, tier)) hit.cut_to(hit.path.size() - 1);
  return hit;
}

// The nodes whose pages in this pool the next token reads.
std::span<PrefixNode* const> Cache::sources(int pool, const Hit& hit) const {
  const std::span path = hit.path;
  return pools_[pool].is_state() ? path.last(path.empty() ? 0 : 1) : path.subspan(pools_[pool].first_page(hit.length));
}

bool Cache::can_resume(const Hit& hit, Tier tier) const {
  if (has_state() && hit.length != hit.path.back()->end()) return false;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].keeps_all()) continue;
    const auto has_page = [&](const PrefixNode* node) { return node->pages[pool].is_within(tier); };
    if (!std::ranges::all_of(sources(pool, hit), has_page)) return false;
  }
  return true;
}

int Cache::pages_needed(int index, const Hit& hit, int length) const {
  const Pool& pool = pools_[index];
  if (pool.retention.writing == Retention::Writing::InPlace) return 1;  // the one it resumes from, or else one to write
  const int edge = round_down(hit.length, kPageTokens);
  int needed = pool.keeps_all() ? ceil_div(length - edge, kPageTokens) : 1;
  for (const PrefixNode* node : sources(index, hit)) {
    const PageId page = node->pages[index].device;
    const bool shared = pool.is_state() || node->begin < edge;
    if (shared && (page == kNoPage || pool.pages.holders(page) == 0)) ++needed;
  }
  return needed;
}

std::optional<int> Cache::open(int sequence, const Prefix& reusable, int length, std::span<const int> resume_points) {
  const Hit matched = match(reusable);
  const Hit hit = resumable(matched, Tier::Disk);
  length = std::max(length, hit.length);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pages_needed(pool, hit, length) > pools_[pool].pages.available()) return std::nullopt;
  }

  OpenSequence& open = sequences_[sequence];
  begin(open, reusable, hit, resume_points);
  const int without_disk = resumable(hit, Tier::Ram).length;
  open.origins = {.matched = matched.length,
                  .from_ram = without_disk - resumable(hit, Tier::Device).length,
                  .from_disk = hit.length - without_disk};
  for (PrefixNode* node : hit.path) {
    for (NodePage& page : node->pages) page.restored = false;
    if (!resume_points.empty()) demote_passed_points(open, *node);
    mark_for_saving(*node, resume_points);
  }

  // All are held before any is loaded, so that making room for one does not evict another.
  for (int pool = 0; pool < std::ssize(pools_); ++pool) hold_sources(pool, hit);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) take_shared_pages(pool, open, hit);
  if (!open.tail.empty()) copy_last_page(open, *hit.path.back());
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    std::vector<PageId>& table = open.holdings[pool].table;
    while (pools_[pool].keeps_all() && std::ssize(table) * kPageTokens < length) table.push_back(allocate(pool));
  }
  for (PrefixNode* node : hit.whole_pages()) archive_key_pages(open, *node);
  return hit.length;
}

// Starts the sequence at the end of the hit, but without pages.
void Cache::begin(OpenSequence& open, const Prefix& prefix, const Hit& hit, std::span<const int> resume_points) {
  PrefixNode& root = tree_.root(prefix.owner);
  if (archive_ != nullptr) root.digest = root_digest(prefix.owner);
  open = {.node = hit.whole_pages().empty() ? &root : hit.whole_pages().back(),
          .committed = hit.length,
          .step_ends = {hit.length},
          .holdings = std::vector<Holding>(pools_.size()),
          .resume_points = {resume_points.begin(), resume_points.end()},
          .media = {prefix.media.begin(), prefix.media.end()},
          .opened = Stamp::clock::now()};
  ++open.node->pins;
  for (const Media& media : open.media) open.media_keys.push_back(tree_.media().intern(media));
  for (int position = open.node->end(); position < hit.length; ++position) {
    open.tail.push_back(open.key_at(position, prefix.tokens[position]));
  }
}

void Cache::hold_sources(int pool, const Hit& hit) {
  for (const PrefixNode* node : sources(pool, hit)) {
    const NodePage& page = node->pages[pool];
    if (page.device != kNoPage) {
      pools_[pool].pages.hold(page.device);
    } else {
      host_pages_.hold(page.host);
    }
  }
}

void Cache::take_shared_pages(int pool, OpenSequence& open, const Hit& hit) {
  const bool is_state = pools_[pool].is_state();
  auto& [table, dropped] = open.holdings[pool];
  dropped = pools_[pool].first_page(hit.length);
  table.assign(is_state && hit.path.empty() ? 1 : dropped, kNoPage);
  for (PrefixNode* node : sources(pool, hit)) {
    if (!is_state && node->begin + kPageTokens > hit.length) break;  // the sequence will write that one
    NodePage& page = node->pages[pool];
    if (page.device == kNoPage) {
      page.device = allocate(pool);
      pools_[pool].pages.index(page.device, node);
      mover_.load(page.host, page.device);
      host_pages_.release(page.host);
      // It stays on the device for long, so its room on the host is better given to the next that is displaced.
      if (pools_[pool].keeps_all()) host_pages_.remove(std::exchange(page.host, kNoPage));
    }
    table.push_back(page.device);
  }
}

// In a full pool the source itself may be evicted to make room. Its pages keep their contents until a later step.
void Cache::copy_last_page(OpenSequence& open, const PrefixNode& source) {
  const std::vector<NodePage> originals = source.pages;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    const PageId original = originals[pool].device;
    if (!pools_[pool].is_state() && original != kNoPage) pools_[pool].pages.release(original);
  }
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].is_state()) continue;
    const NodePage& original = originals[pool];
    const PageId copy = open.holdings[pool].table.emplace_back(allocate(pool));
    if (original.device == kNoPage) {
      mover_.load(original.host, copy);
      host_pages_.release(original.host);
    } else if (copy != original.device) {
      mover_.copy(pool, original.device, copy);
    }
  }
}

}  // namespace sluice
