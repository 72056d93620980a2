#include "engine/generation.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace sluice {

bool Channel::put(Update& news) {
  bool was_read = false;
  {
    const std::lock_guard lock(mutex_);
    was_read = unread_.tokens.empty();
    std::ranges::move(news.tokens, std::back_inserter(unread_.tokens));
    unread_.vector = std::move(news.vector);
    unread_.usage = news.usage;
    unread_.finish = news.finish;
    unread_.error = news.error;
  }
  news.tokens.clear();
  if (was_read) arrived_.notify_all();
  return was_read;
}

Update Channel::take(Clock::duration patience) {
  std::unique_lock lock(mutex_);
  if (patience > Clock::duration::zero()) {
    arrived_.wait_for(lock, patience, [&] { return !unread_.tokens.empty() || unread_.finish; });
  }
  return {std::exchange(unread_.tokens, {}), unread_.usage, unread_.finish, unread_.error, unread_.vector};
}

Generation& Generation::operator=(Generation&& other) noexcept {
  if (this == &other) return *this;
  cancel();
  channel_ = std::move(other.channel_);
  return *this;
}

Update Generation::take_all() {
  std::vector<GeneratedToken> tokens;
  Update update;
  while (!update.finish) {
    update = take(std::chrono::hours(1));
    std::ranges::move(update.tokens, std::back_inserter(tokens));
  }
  update.tokens = std::move(tokens);
  return update;
}

void Generation::cancel() {
  if (channel_) channel_->cancel();
}

}  // namespace sluice
