#include "cache/host_pages.h"

namespace sluice {

void HostPages::add(PageId page, const Entry& entry) {
  entries_[page] = entry;
  release(page);
}

void HostPages::hold(PageId page) {
  Entry& entry = entries_.at(page);
  if (entry.held) return;
  entry.held = true;
  queue_of(entry).pages.erase(entry.place);
  queue_of(entry).bytes -= entry.bytes;
}

void HostPages::release(PageId page) {
  Entry& entry = entries_.at(page);
  if (entry.node == nullptr) {
    entries_.erase(page);
    mover_.discard(page);
    return;
  }
  Queue& queue = queue_of(entry);
  entry.held = false;
  entry.place = queue.pages.insert(queue.pages.end(), page);
  queue.bytes += entry.bytes;
}

void HostPages::remove(PageId page) {
  Entry& entry = entries_.at(page);
  entry.node = nullptr;
  if (entry.held) return;
  hold(page);
  release(page);
}

void HostPages::set_worth(PageId page, Worth worth) {
  const bool was_held = entries_.at(page).held;
  hold(page);
  entries_.at(page).worth = worth;
  if (!was_held) release(page);
}

const HostPages::Entry* HostPages::victim(Worth worth, int64_t bytes) const {
  const bool is_spare = worth == Worth::Spare;
  const bool spare_have_enough = 3 * (spare_.bytes + (is_spare ? bytes : 0)) > key_.bytes;
  if (spare_have_enough && !spare_.pages.empty()) return &at(spare_.pages.front());
  if ((spare_have_enough && is_spare) || key_.pages.empty()) return nullptr;
  return &at(key_.pages.front());
}

}  // namespace sluice
