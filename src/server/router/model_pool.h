#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "engine/request.h"
#include "server/http.h"
#include "server/router/catalog.h"
#include "server/router/worker.h"

namespace sluice::server {

enum class ModelState { Unloaded, Loading, Loaded, Sleeping };

struct ModelStatus {
  CatalogEntry entry;
  ModelState state = ModelState::Unloaded;
  nlohmann::json description;  // as its worker gave it, while it has one
  std::string failure;         // why it last failed to load, or ended unasked
  int exit_status = 0;         // of that failure
};

// Decides which models are loaded. Requests wait in one queue, which a thread of the pool's serves in order. It loads
// one model at a time, so that each plans with the memory that is really free. A model in use is never unloaded.
class ModelPool {
 public:
  struct Options {
    std::vector<std::string> words;  // the command line of a worker, less its model's name
    int most_loaded = 0;             // 0: no limit
  };

  enum class Need {
    Engine,   // a use, which wakes the model and renews its age
    Process,  // a question about it
  };

  explicit ModelPool(Options options);
  ~ModelPool();

  // A model that has changed or gone is unloaded, once its requests have ended.
  void set_catalog(std::vector<CatalogEntry> catalog);
  std::vector<ModelStatus> statuses() const;

  // These take a model's own name, and throw the 404 if there is none.
  // Waits until the model is loaded, or the client leaves. It stays so while the result is held.
  std::shared_ptr<const Worker> acquire(const std::string& name, Need need, bool may_load, Exchange& exchange);
  void load_in_background(const std::string& name);
  // Waits for that, unless requests are using it. Fails if it is not loaded.
  void unload(const std::string& name);

 private:
  struct Model : ModelStatus {
    std::shared_ptr<Worker> worker;
    Footprint footprint;
    int users = 0;
    Clock::time_point last_use;
    bool has_loaded = false;   // ever, with this entry
    bool is_unwanted = false;  // to be unloaded
    bool is_withheld = false;  // from new requests, so that it can give way or fall asleep
    bool is_listed = true;
  };

  // A place in the queue.
  struct Ticket {
    std::shared_ptr<Model> model;
    Need need = Need::Engine;
    std::function<void()> wake;  // empty if nobody waits
    bool is_granted = false;
    std::optional<std::string> failure;
  };

  using Lock = std::unique_lock<std::mutex>;
  using Filter = std::function<bool(const Model&)>;

  std::shared_ptr<Model> find(const std::string& name) const;
  static bool is_ready(const Model& model, Need need);
  void release(Model& model, Need need);

  // The rest runs on the pool's thread. What takes the lock lets go of it while it waits.
  void run();
  bool tidy(Lock& lock);
  Clock::time_point next_bedtime() const;
  void serve(const std::shared_ptr<Model>& model, Lock& lock);
  bool load(Model& model, Lock& lock);
  bool wake(Model& model, Lock& lock);
  bool evict(const Model& newcomer, const Filter& qualifies, Lock& lock);
  void stop(Model& model, Lock& lock);
  static nlohmann::json ask(const Model& model, const nlohmann::json& question, Lock& lock);
  void settle_tickets(const Model& model, const std::optional<std::string>& failure);
  WorkOrder order_for(const Model& model) const;
  int count(const Filter& qualifies) const;

  const Options options_;
  mutable std::mutex mutex_;  // guards all below, and the models and tickets
  std::condition_variable changed_;
  std::vector<std::shared_ptr<Model>> models_;
  std::list<std::shared_ptr<Ticket>> queue_;
  std::string auto_device_;
  bool closing_ = false;
  std::jthread thread_;
};

}  // namespace sluice::server
