// What requests ask of the pool. model_loading.cpp has the thread that does it.

#include "server/router/model_pool.h"

#include <algorithm>
#include <utility>

#include "server/api_error.h"

namespace sluice::server {

ModelPool::ModelPool(Options options) : options_(std::move(options)), thread_([this] { run(); }) {}

ModelPool::~ModelPool() {
  const std::lock_guard lock(mutex_);
  closing_ = true;
  for (const auto& model : models_) {
    if (model->state == ModelState::Loading && model->worker) model->worker->abandon();
  }
  changed_.notify_all();
}

void ModelPool::set_catalog(std::vector<CatalogEntry> catalog) {
  const std::lock_guard lock(mutex_);
  for (const auto& model : models_) model->is_listed = false;
  for (CatalogEntry& entry : catalog) {
    auto known = std::ranges::find_if(models_, [&](const auto& model) { return model->entry.name == entry.name; });
    if (known == models_.end()) known = models_.insert(known, std::make_shared<Model>());
    Model& model = **known;
    if (!model.entry.loads_like(entry)) {
      model.is_unwanted = model.state != ModelState::Unloaded;
      model.has_loaded = false;
      model.failure.clear();
    }
    model.entry = std::move(entry);
    model.is_listed = true;
  }
  for (const auto& model : models_) model->is_unwanted |= !model->is_listed && model->state != ModelState::Unloaded;
  changed_.notify_all();
}

std::vector<ModelStatus> ModelPool::statuses() const {
  const std::lock_guard lock(mutex_);
  std::vector<ModelStatus> statuses;
  for (const auto& model : models_) {
    if (model->is_listed) statuses.push_back(*model);
  }
  return statuses;
}

std::shared_ptr<ModelPool::Model> ModelPool::find(const std::string& name) const {
  const auto found =
      std::ranges::find_if(models_, [&](const auto& model) { return model->is_listed && model->entry.name == name; });
  if (found == models_.end()) throw ApiError(404, fmt::format("the model '{}' has gone", name), "model_not_found");
  return *found;
}

bool ModelPool::is_ready(const Model& model, Need need) {
  const bool answers =
      model.state == ModelState::Loaded || (model.state == ModelState::Sleeping && need == Need::Process);
  return answers && !model.is_unwanted && !model.is_withheld && !model.worker->exit_status();
}

std::shared_ptr<const Worker> ModelPool::acquire(const std::string& name, Need need, bool may_load,
                                                 Exchange& exchange) {
  Lock lock(mutex_);
  const std::shared_ptr<Model> model = find(name);
  if (is_ready(*model, need)) {
    ++model->users;
  } else if (!may_load && (model->state == ModelState::Unloaded || model->is_unwanted)) {
    throw ApiError(400, fmt::format("the model '{}' is not loaded; POST /models/load loads it", name),
                   "model_not_loaded");
  } else {
    const auto ticket = queue_.emplace_back(std::make_shared<Ticket>(Ticket{model, need, exchange.waker()}));
    changed_.notify_all();
    try {
      while (!ticket->is_granted && !ticket->failure) {
        lock.unlock();
        exchange.wait(Deadline::max());
        lock.lock();
      }
    } catch (const Disconnected&) {
      lock.lock();
      queue_.remove(ticket);
      if (ticket->is_granted) release(*model, need);
      changed_.notify_all();
      throw;
    }
    if (ticket->failure) throw ApiError(500, fmt::format("the model '{}' did not load: {}", name, *ticket->failure));
  }

  // The worker is not replaced while it has users, even if it ends.
  const auto give_back = [this, model, need](const Worker* /*worker*/) {
    const std::lock_guard releasing(mutex_);
    release(*model, need);
  };
  return {model->worker.get(), give_back};
}

void ModelPool::release(Model& model, Need need) {
  if (need == Need::Engine) model.last_use = Clock::now();
  if (--model.users == 0) changed_.notify_all();
}

void ModelPool::load_in_background(const std::string& name) {
  const std::lock_guard lock(mutex_);
  const std::shared_ptr<Model> model = find(name);
  const auto is_same = [&](const auto& ticket) { return ticket->model == model && !ticket->wake; };
  if (std::ranges::none_of(queue_, is_same)) queue_.push_back(std::make_shared<Ticket>(Ticket{model}));
  changed_.notify_all();
}

void ModelPool::unload(const std::string& name) {
  Lock lock(mutex_);
  const std::shared_ptr<Model> model = find(name);
  require(model->state != ModelState::Unloaded, "the model '{}' is not loaded", name);
  model->is_unwanted = true;
  changed_.notify_all();
  changed_.wait(lock, [&] { return !model->is_unwanted || model->users > 0; });
}

}  // namespace sluice::server
