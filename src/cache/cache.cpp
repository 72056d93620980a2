#include "cache/cache.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "base/arithmetic.h"

namespace sluice {

int Cache::Pool::first_page(int position) const {
  return retention.rule == Retention::Rule::Window ? std::max(0, position - retention.window + 1) / kPageTokens : 0;
}

bool Cache::Pool::resumes_from(const PrefixNode& node, int point) const {
  const int edge = round_down(point, kPageTokens);
  return is_state() ? node.end() == edge : node.begin >= first_page(edge) * kPageTokens && node.begin < point;
}

Key Cache::OpenSequence::key_at(int position, Token token) const {
  const auto last = std::ranges::upper_bound(media, position, {}, &Media::first) - media.begin() - 1;
  return last >= 0 && position - media[last].first < media[last].count ? media_keys[last] : token;
}

Cache::Cache(const Shape& shape, PageMover& mover, PageArchive* archive)
    : sequences_(shape.sequences + 1), mover_(mover), archive_(archive), host_pages_(mover) {
  for (size_t pool = 0; pool < shape.pools.size(); ++pool) {
    pools_.push_back(
        {shape.pools[pool], PagePool(shape.pages[pool]), shape.host_bytes.empty() ? 0 : shape.host_bytes[pool]});
  }
}

bool Cache::has_state() const { return std::ranges::any_of(pools_, &Pool::is_state); }

Cache::Occupancy Cache::occupancy() const {
  Occupancy sum{.owners = tree_.owners(), .media = tree_.media().size()};
  for (const Pool& pool : pools_) {
    sum.pages += pool.pages.size();
    sum.used += pool.pages.used();
    sum.idle += pool.pages.idle();
  }
  return sum;
}

int Cache::displaced_by(int pool, int pages) const {
  return std::clamp(pages - pools_[pool].pages.free(), 0, pools_[pool].pages.size() - pools_[pool].pages.free());
}

bool Cache::extend(int sequence, int end, int drafted, Undo undo) {
  OpenSequence& open = sequences_[sequence];
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].is_state() && pools_[pool].pages.available() == 0 && !writes_in_place(open, pool, undo))
      return false;
  }
  if (!extend_rows(sequence, end)) return false;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].is_state()) take_state_to_write(open, pool, writes_in_place(open, pool, undo));
  }
  open.step_ends.push_back(end - drafted);
  return true;
}

bool Cache::extend_rows(int sequence, int end) {
  OpenSequence& open = sequences_[sequence];
  const auto missing = [&](int pool) {
    return pools_[pool].is_state() ? 0 : pages_for(end) - static_cast<int>(open.holdings[pool].table.size());
  };
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (missing(pool) > pools_[pool].pages.available()) return false;
  }
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    for (int count = missing(pool); count > 0; --count) open.holdings[pool].table.push_back(allocate(pool));
  }
  open.extended = end;
  return true;
}

int Cache::spare_states() const {
  int least = std::numeric_limits<int>::max();
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    if (pools_[pool].retention.writing == Retention::Writing::InPlace) least = std::min(least, spare_states(pool));
  }
  return least;
}

// Whether its latest state is in a page that no other sequence holds, and that no step which is yet to commit reads.
bool Cache::owns_state(const OpenSequence& open, int pool) const {
  const std::vector<PageId>& table = open.holdings[pool].table;
  return table.size() == 1 && table.front() != kNoPage && pools_[pool].pages.holders(table.front()) == 1;
}

int Cache::spare_states(int pool) const {
  const auto needs_one = [&](const OpenSequence& open) {
    return open.node != nullptr && open.holdings[pool].table.size() == 1 && !owns_state(open, pool);
  };
  return pools_[pool].pages.available() - static_cast<int>(std::ranges::count_if(sequences_, needs_one));
}

// A state that later prompts could resume from is left as it is, while there is a page to spare.
bool Cache::writes_in_place(const OpenSequence& open, int pool, Undo undo) const {
  if (undo == Undo::Possible || pools_[pool].retention.writing == Retention::Writing::Apart) return false;
  if (!owns_state(open, pool)) return false;
  return pools_[pool].pages.node(open.holdings[pool].table.front()) == nullptr || spare_states(pool) <= 0;
}

void Cache::take_state_to_write(OpenSequence& open, int pool, bool in_place) {
  std::vector<PageId>& table = open.holdings[pool].table;
  if (!in_place) return table.push_back(allocate(pool));
  const PageId page = table.front();
  while (pools_[pool].pages.node(page) != nullptr) evict(pool, page);
  pools_[pool].pages.hold(page);
  table.push_back(page);
}

std::span<const PageId> Cache::page_table(int sequence, int pool) const {
  const OpenSequence& open = sequences_[sequence];
  const std::span<const PageId> table = open.holdings[pool].table;
  return pools_[pool].is_state() ? table.last(std::min<size_t>(2, table.size()))
                                 : table.first(pages_for(open.extended));
}

std::vector<std::span<const PageId>> Cache::page_tables(int sequence) const {
  std::vector<std::span<const PageId>> tables;
  for (int pool = 0; pool < std::ssize(pools_); ++pool) tables.push_back(page_table(sequence, pool));
  return tables;
}

void Cache::commit(int sequence, std::span<const Token> tokens, bool shareable) {
  if (tokens.empty()) return;
  OpenSequence& open = sequences_[sequence];
  if (open.sharing && !shareable) {
    publish_tail(open);  // now, while its window is still held
    open.sharing = false;
  }
  for (const Token token : tokens) {
    const int position = open.committed++;
    if (!open.sharing) continue;
    open.tail.push_back(open.key_at(position, token));
    if (open.tail.size() == kPageTokens) publish_tail(open);
  }
  drop_past(open);
}

// The sequence may go on writing the page after a short tail: others copy it, and read no further than the tail.
void Cache::publish_tail(OpenSequence& open) {
  const int length = static_cast<int>(open.tail.size());
  const bool whole = length == kPageTokens;
  auto [node, shared] = PrefixTree::closest_child(*open.node, open.tail);
  const bool adds_nothing = length == 0 || (shared == length && std::ssize(node->keys) > length);
  if (adds_nothing || (!whole && has_state())) return open.tail.clear();
  if (shared < length) {
    if (node != nullptr && shared == std::ssize(node->keys)) forget(*node);  // the tail begins with all of it
    node = &tree_.add(*open.node, open.tail, pools_.size());
    name(open, *node);
  }
  mark_for_saving(*node, open.resume_points);

  const auto step = std::ranges::find(open.step_ends, open.committed);
  for (size_t index = 0; index < pools_.size(); ++index) {
    Pool& pool = pools_[index];
    if (pool.is_state() && step == open.step_ends.end()) continue;
    PageId& own = open.holdings[index]
                      .table[pool.is_state() ? step - open.step_ends.begin() : (open.committed - 1) / kPageTokens];
    if (own == kNoPage) continue;  // a restore has only the pages that its end needs
    NodePage& page = node->pages[index];
    if (page.device == kNoPage) {
      page.restored = &open == &sequences_.back() && page.host == kNoPage;
      page.device = own;
      pool.pages.index(own, node);
      if (pool.keeps_all() && page.host != kNoPage) host_pages_.remove(std::exchange(page.host, kNoPage));
    } else if (whole) {  // the same bits twice: keep one copy
      pool.pages.hold(page.device);
      pool.pages.release(own);
      own = page.device;
    }
  }
  archive_key_pages(open, *node);

  open.tail.clear();
  if (!whole) return;
  --open.node->pins;
  open.node = node;
  ++open.node->pins;
}

void Cache::drop_past(OpenSequence& open) {
  const auto finished_steps = std::ranges::upper_bound(open.step_ends, open.committed) - open.step_ends.begin() - 1;
  open.step_ends.erase(open.step_ends.begin(), open.step_ends.begin() + finished_steps);
  open.step_ends.front() = open.committed;
  for (size_t index = 0; index < pools_.size(); ++index) {
    Pool& pool = pools_[index];
    auto& [table, dropped] = open.holdings[index];
    for (; dropped < pool.first_page(open.committed); ++dropped) {
      pool.pages.release(std::exchange(table[dropped], kNoPage));
    }
    for (int step = 0; pool.is_state() && step < finished_steps; ++step) {
      if (table.front() != kNoPage) pool.pages.release(table.front());
      table.erase(table.begin());
    }
  }
}

void Cache::roll_back(int sequence) {
  OpenSequence& open = sequences_[sequence];
  open.step_ends.resize(1);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) {
    truncate(pool, open.holdings[pool].table, pools_[pool].is_state() ? 1 : pages_for(open.committed));
  }
}

void Cache::close(int sequence) {
  OpenSequence& open = sequences_[sequence];
  if (open.sharing && !open.resume_points.empty()) {
    open.resume_points.push_back(open.committed);
    const auto is_needed = [&](const PrefixNode& node) {
      return std::ranges::any_of(
          pools_, [&](const Pool& pool) { return !pool.keeps_all() && pool.resumes_from(node, open.committed); });
    };
    for (PrefixNode* node = open.node; node->parent != nullptr && is_needed(*node); node = node->parent) {
      mark_for_saving(*node, std::span(open.resume_points).last(1));
      archive_key_pages(open, *node);
    }
  }
  publish_tail(open);
  for (int pool = 0; pool < std::ssize(pools_); ++pool) truncate(pool, open.holdings[pool].table, 0);
  tree_.media().release(open.media_keys);
  --open.node->pins;
  prune(std::exchange(open.node, nullptr));
}

// From the end, so that a page is idle longer than those it follows, and eviction meets only leaves.
void Cache::truncate(int pool, std::vector<PageId>& table, size_t size) {
  for (; table.size() > size; table.pop_back()) {
    if (table.back() != kNoPage) pools_[pool].pages.release(table.back());
  }
}

}  // namespace sluice
