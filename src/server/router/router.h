#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/router/model_pool.h"
#include "server/routes.h"

namespace sluice::server {

// Several models behind one port, as llama.cpp's router has them. A request goes to the worker of the model it names.
class Router {
 public:
  struct Options {
    std::function<std::vector<CatalogEntry>()> read_catalog;
    ModelPool::Options pool;
    bool autoloads = true;
  };

  // Begins to load the models that ask for it.
  explicit Router(Options options);

  void answer(const Visit& visit);
  size_t model_count() const { return pool_.statuses().size(); }

 private:
  ModelStatus resolve(const std::string& name);
  std::vector<CatalogEntry> read_catalog() const;
  void refresh();
  void forward(const Visit& visit);
  void list(Exchange& exchange);
  void load(Exchange& exchange);
  void unload(Exchange& exchange);
  void report(const Visit& visit) const;

  const Options options_;
  const os::Flag never_;  // the server drains before the router ends, so nothing cuts a worker's connections
  ModelPool pool_;
};

}  // namespace sluice::server
