// The thread of ModelPool, which alone starts and stops workers.

#include <algorithm>
#include <tuple>
#include <utility>

#include "base/log.h"
#include "server/router/model_pool.h"

namespace sluice::server {
namespace {

// A model that takes less of a device than one part in this many stays, unless another cannot run at all beside it.
constexpr int kSmallShare = 8;

// Lets go of a lock for its own lifetime.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<std::mutex>& lock) : lock_(lock) { lock_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<std::mutex>& lock_;
};

}  // namespace

void ModelPool::run() {
  Lock lock(mutex_);
  while (!closing_) {
    if (tidy(lock) || closing_) continue;
    // A model that is to be unloaded loads again once its requests have ended. Until then the others go first.
    const auto next = std::ranges::find_if(queue_, [](const auto& ticket) {
      const Model& model = *ticket->model;
      return !model.is_unwanted && !(model.worker && model.worker->exit_status());
    });
    if (next != queue_.end()) {
      serve(std::shared_ptr((*next)->model), lock);
    } else {
      changed_.wait_until(lock, std::min(next_bedtime(), Clock::now() + std::chrono::hours(1)));
    }
  }
  for (const auto& model : std::vector(models_)) stop(*model, lock);
}

// Does one thing that no request waits for, and returns whether there was any.
bool ModelPool::tidy(Lock& lock) {
  const Clock::time_point now = Clock::now();
  for (const std::shared_ptr<Model>& model : std::vector(models_)) {
    if (!model->worker || model->users > 0) continue;
    const std::optional<int> status = model->worker->exit_status();
    if (status && !model->is_unwanted) {
      model->failure = fmt::format("its process ended with status {}", *status);
      model->exit_status = *status;
      log::warn("{} is unloaded, because {}; the next request for it loads it again", model->entry.name,
                model->failure);
    }
    if (status || model->is_unwanted) {
      stop(*model, lock);
      return true;
    }

    const std::chrono::seconds idle(model->footprint.idle_seconds);
    if (model->state != ModelState::Loaded || idle.count() < 0 || now < model->last_use + idle) continue;
    model->is_withheld = true;
    try {
      ask(*model, "sleep", lock);
    } catch (const Error& error) {
      log::warn("{} did not fall asleep: {}", model->entry.name, error.what());
      model->is_unwanted = true;
    }
    model->is_withheld = false;
    model->state = ModelState::Sleeping;
    return true;
  }
  return false;
}

Clock::time_point ModelPool::next_bedtime() const {
  Clock::time_point next = Clock::time_point::max();
  for (const auto& model : models_) {
    if (model->state != ModelState::Loaded || model->users > 0 || model->footprint.idle_seconds < 0) continue;
    next = std::min(next, model->last_use + std::chrono::seconds(model->footprint.idle_seconds));
  }
  return next;
}

void ModelPool::serve(const std::shared_ptr<Model>& model, Lock& lock) {
  const bool needs_engine = std::ranges::any_of(
      queue_, [&](const auto& ticket) { return ticket->model == model && ticket->need == Need::Engine; });
  try {
    if (model->state == ModelState::Unloaded && !load(*model, lock)) return stop(*model, lock);
    if (model->state == ModelState::Sleeping && needs_engine && !wake(*model, lock)) return;
    settle_tickets(*model, std::nullopt);
  } catch (const std::exception& error) {
    if (!closing_) log::warn("{} did not load: {}", model->entry.name, error.what());
    model->failure = error.what();
    model->exit_status = std::max(1, model->worker ? model->worker->exit_status().value_or(1) : 1);
    model->is_unwanted = true;
    if (model->users == 0) stop(*model, lock);
    settle_tickets(*model, model->failure);
  }
}

// Returns false if nobody waits for it any more.
bool ModelPool::load(Model& model, Lock& lock) {
  model.state = ModelState::Loading;
  model.failure.clear();
  const Filter is_other = [&](const Model& other) { return &other != &model && other.worker; };
  const auto is_full = [&] { return options_.most_loaded > 0 && count(is_other) >= options_.most_loaded; };
  std::vector<std::string> words = options_.words;
  words.push_back("--worker=" + model.entry.name);

  // A model that has never loaded must pass its checks before another gives way to it.
  if (model.has_loaded && is_full() && !evict(model, is_other, lock)) return false;
  while (true) {
    if (closing_) return false;
    model.worker = std::make_shared<Worker>(words, [this] {
      const std::lock_guard notifying(mutex_);
      changed_.notify_all();
    });
    const auto plan = ask(model, order_for(model), lock).get<Footprint>();
    model.footprint = plan;
    const bool any_is_awake = order_for(model).taken[plan.device] > 0;
    const Filter crowds_it = [&](const Model& other) {
      if (!is_other(other) || other.footprint.device != plan.device) return false;
      if (other.state == ModelState::Sleeping) return !plan.fits && !any_is_awake;  // it holds only its driver's memory
      return !plan.fits || (plan.is_cramped && other.footprint.bytes > plan.capacity / kSmallShare);
    };
    const bool is_crowded = count(crowds_it) > 0;
    if (!is_crowded && !is_full()) break;

    // Its plan is out of date once another has gone, and a device that failed to open may not open in that process.
    std::shared_ptr<Worker> outdated = std::move(model.worker);
    {
      const Unlocked unlocked(lock);
      outdated.reset();
    }
    if (!evict(model, is_crowded ? crowds_it : is_other, lock)) return false;
  }

  if (model.footprint.is_auto_device) auto_device_ = model.footprint.device;
  model.description = ask(model, "load", lock);
  model.state = ModelState::Loaded;
  model.has_loaded = true;
  model.last_use = Clock::now();
  return true;
}

// It wakes with the plan that it had.
bool ModelPool::wake(Model& model, Lock& lock) {
  const Footprint& own = model.footprint;
  const Filter shares_device = [&](const Model& other) {
    return other.state == ModelState::Loaded && other.footprint.device == own.device;
  };
  while (count(shares_device) > 0 && order_for(model).taken[own.device] + own.bytes > own.capacity) {
    if (!evict(model, shares_device, lock)) return false;
  }
  ask(model, "wake", lock);
  model.state = ModelState::Loaded;
  model.last_use = Clock::now();
  return true;
}

// Unloads the idle model that was used longest ago. While all are busy, one takes no new requests, so the wait ends.
// Returns false if, by then, nobody waits for the newcomer.
bool ModelPool::evict(const Model& newcomer, const Filter& qualifies, Lock& lock) {
  const auto is_awaited = [&] {
    return !closing_ &&
           std::ranges::any_of(queue_, [&](const auto& ticket) { return ticket->model.get() == &newcomer; });
  };
  std::shared_ptr<Model> withheld;
  std::shared_ptr<Model> victim;
  while (is_awaited()) {
    const auto rank = [](const Model& model) {
      return std::tuple(model.users > 0, !model.is_unwanted, model.last_use);
    };
    victim.reset();
    for (const auto& model : models_) {
      if (qualifies(*model) && (!victim || rank(*model) < rank(*victim))) victim = model;
    }
    if (!victim || victim->users == 0) break;
    if (!withheld) (withheld = victim)->is_withheld = true;
    changed_.wait(lock);
  }
  if (withheld) withheld->is_withheld = false;
  if (!is_awaited()) return false;
  if (victim) {
    log::info("unloading {}, to make room for {}", victim->entry.name, newcomer.entry.name);
    stop(*victim, lock);
  }
  return true;
}

// Nothing is left of its process by the time that the model counts as unloaded.
void ModelPool::stop(Model& model, Lock& lock) {
  model.is_unwanted = true;
  if (std::shared_ptr<Worker> worker = std::move(model.worker)) {
    const std::chrono::seconds patience = model.entry.stop_timeout;
    const Unlocked unlocked(lock);  // its thread takes the lock to tell of the end
    worker->stop(patience);
    worker.reset();
  }
  model.state = ModelState::Unloaded;
  model.description = nullptr;
  model.is_unwanted = false;
  changed_.notify_all();
}

nlohmann::json ModelPool::ask(const Model& model, const nlohmann::json& question, Lock& lock) {
  const Unlocked unlocked(lock);
  return model.worker->ask(question);
}

// All who wait for the model get it at once, so that it cannot be unloaded before they have used it.
void ModelPool::settle_tickets(const Model& model, const std::optional<std::string>& failure) {
  std::erase_if(queue_, [&](const std::shared_ptr<Ticket>& ticket) {
    if (ticket->model.get() != &model) return false;
    if (!ticket->wake) return true;
    ticket->failure = failure;
    ticket->is_granted = !failure;
    if (!failure) ++ticket->model->users;
    ticket->wake();
    return true;
  });
  changed_.notify_all();
}

WorkOrder ModelPool::order_for(const Model& model) const {
  WorkOrder order{.path = model.entry.path.string(),
                  .is_cached = model.entry.is_cached,
                  .settings = model.entry.settings,
                  .auto_device = auto_device_,
                  .leaves_room = options_.most_loaded != 1 && models_.size() > 1};
  for (const auto& other : models_) {
    if (other.get() == &model || !other->worker) continue;
    order.taken[other->footprint.device] += other->state == ModelState::Loaded ? other->footprint.bytes : 0;
  }
  return order;
}

int ModelPool::count(const Filter& qualifies) const {
  return static_cast<int>(std::ranges::count_if(models_, [&](const auto& model) { return qualifies(*model); }));
}

}  // namespace sluice::server
