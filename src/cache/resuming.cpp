// The part of the cache that finds a prompt's prefix, and opens a sequence there.

#include <algorithm>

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

Cache::Hit Cache::find(const Prefix& prefix) const {
  Hit hit = match(prefix);
  // Within a page a later position needs no more pages than an earlier one, so only its end is worth trying.
  while (hit.length > 0 && !can_resume(hit)) {
    hit.path.pop_back();
    hit.length = static_cast<int>(hit.path.size()) * kPageTokens;
  }
  return hit;
}

// The nodes whose pages in this pool the next token reads.
std::span<PrefixNode* const> Cache::sources(int pool, const Hit& hit) const {
  const std::span path = hit.path;
  return pools_[pool].is_state() ? path.last(path.empty() ? 0 : 1) : path.subspan(pools_[pool].first_page(hit.length));
}

bool Cache::can_resume(const Hit& hit) const {
  if (has_state() && hit.length != hit.path.back()->end()) return false;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].keeps_all()) continue;  // a node does not outlive such a page
    const auto has_page = [&](const PrefixNode* node) { return node->pages[pool].exists(); };
    if (!std::ranges::all_of(sources(pool, hit), has_page)) return false;
  }
  return true;
}

bool Cache::has_room(const Hit& hit, int length) const {
  const int edge = round_down(hit.length, kPageTokens);
  for (int index = 0; index < std::ssize(pools_); ++index) {
    const Pool& pool = pools_[index];
    int needed = pool.keeps_all() ? ceil_div(length - edge, kPageTokens) : 1;
    for (const PrefixNode* node : sources(index, hit)) {
      const PageId page = node->pages[index].device;
      const bool shared = pool.is_state() || node->begin < edge;
      if (shared && (page == kNoPage || pool.pages.holders(page) == 0)) ++needed;
    }
    if (needed > pool.pages.available()) return false;
  }
  return true;
}

std::optional<int> Cache::open(int sequence, const Prefix& reusable, int length, std::span<const int> resume_points) {
  const Hit hit = find(reusable);
  length = std::max(length, hit.length);
  if (!has_room(hit, length)) return std::nullopt;

  const int whole = hit.length / kPageTokens;
  OpenSequence& open = sequences_[sequence];
  open = {.node = whole > 0 ? hit.path[whole - 1] : &tree_.root(reusable.owner),
          .committed = hit.length,
          .step_ends = {hit.length},
          .holdings = std::vector<Holding>(pools_.size()),
          .resume_points = {resume_points.begin(), resume_points.end()},
          .media = {reusable.media.begin(), reusable.media.end()}};
  for (const Media& media : open.media) open.media_keys.push_back(tree_.media().intern(media));
  for (int position = whole * kPageTokens; position < hit.length; ++position) {
    open.tail.push_back(open.key_at(position, reusable.tokens[position]));
  }
  ++open.node->pins;
  for (PrefixNode* node : hit.path) mark_for_saving(*node, resume_points);
  hold_sources(hit);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) take_shared_pages(pool, open, hit);
  if (!open.tail.empty()) copy_last_page(open, *hit.path.back());
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    std::vector<PageId>& table = open.holdings[pool].table;
    while (pools_[pool].keeps_all() && std::ssize(table) * kPageTokens < length) table.push_back(allocate(pool));
  }
  return hit.length;
}

// All before any is loaded, so that making room for one does not evict another.
void Cache::hold_sources(const Hit& hit) {
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    for (const PrefixNode* node : sources(pool, hit)) {
      const NodePage& page = node->pages[pool];
      if (page.device != kNoPage) {
        pools_[pool].pages.hold(page.device);
      } else {
        pools_[pool].host_pages.hold(page.host);
      }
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
      mover_.load(pool, page.host, page.device);
      pools_[pool].host_pages.release(page.host);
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
      mover_.load(pool, original.host, copy);
      pools_[pool].host_pages.release(original.host);
    } else if (copy != original.device) {
      mover_.copy(pool, original.device, copy);
    }
  }
}

}  // namespace sluice
