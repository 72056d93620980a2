// The process of one model behind the router. server/router/worker.h has what the two say to each other.

#include <algorithm>
#include <memory>
#include <thread>

#include "backend/devices.h"
#include "base/log.h"
#include "base/machine.h"
#include "base/os/signals.h"
#include "cli/command_line.h"
#include "cli/loading.h"
#include "cli/served_model.h"
#include "server/model_routes.h"
#include "server/router/worker.h"

namespace sluice::cli {
namespace {

using nlohmann::json;
using server::Footprint;
using server::WorkOrder;

constexpr int64_t kDefaultMargin = int64_t{1} << 30;  // for the next worker's driver, and a small model
constexpr int kLargestMarginShare = 8;

struct Placed {
  std::unique_ptr<Model> model;  // null if the device is too full to open
  Footprint footprint;
};

void answer(const os::ProcessChannel& control, const json& message) {
  control.send(message.dump(-1, ' ', false, json::error_handler_t::replace));
}

// By the models on the devices that `device` may mean: cuda is cuda:0, and auto is any.
int64_t taken_on(const WorkOrder& order, const std::string& device) {
  int64_t bytes = 0;
  for (const auto& [name, taken] : order.taken) bytes += device == "auto" || name.starts_with(device) ? taken : 0;
  return bytes;
}

// A model that is split is booked on its first card. The others' drivers say what is free there.
int64_t bytes_of(const MemoryPlan& memory) {
  return memory.assessment.shares.front().total() + memory.cards.front().driver_bytes;
}

// Whether the want of memory has put weights in RAM, or made the context short.
bool is_cramped(const Model& model) {
  const MemoryPlan& memory = model.memory();
  const int64_t available = memory.cards.front().available;
  const bool is_full = bytes_of(memory) > available - available / kLargestMarginShare;
  const bool is_short =
      model.options().sizing.context == 0 && memory.context < std::min(model.info().trained_context, kAgentContext);
  return (is_full && is_short) || (memory.offloads_products() && !memory.placed_by_flags);
}

// A default context takes all the memory that is free, so it gives some back, unless that would cramp it.
std::unique_ptr<Model> leaving_margin(std::unique_ptr<Model> model, const ServeArguments& arguments,
                                      ModelOptions options) {
  const int64_t available = model->memory().cards.front().available;
  const int64_t margin = arguments.models_margin.value_or(std::min(kDefaultMargin, available / kLargestMarginShare));
  if (options.sizing.context > 0 || is_cramped(*model) || bytes_of(model->memory()) + margin <= available) return model;
  options.device = model->backend().device().name;
  options.sizing.cards = {.shares = model->options().sizing.cards.shares};
  options.sizing.memory_cap = std::max<int64_t>(1, available - margin);
  std::unique_ptr<Model> smaller = open_model(arguments.model.source, options);
  return smaller->memory().fits() && !is_cramped(*smaller) ? std::move(smaller) : std::move(model);
}

// The preset's --vram, which that of the command line does not replace, since it means something else. 0 is none.
int64_t own_memory_cap(const WorkOrder& order) {
  OptionTable table;
  ModelArguments own;
  declare(table, own);
  for (const KeyValue& setting : order.settings) {
    if (table.find_key(setting.key) == table.find_flag("--vram")) table.take_settings({&setting, 1});
  }
  table.apply();
  return own.options.sizing.memory_cap;
}

// `budget` is --vram on the server's own command line, which all models share.
Placed place(const ServeArguments& arguments, const WorkOrder& order, int64_t budget) {
  ModelOptions options = served_model_options(arguments);
  if (const int64_t own = own_memory_cap(order); own > 0 && own < budget) options.sizing.memory_cap = own;
  Footprint footprint{.is_auto_device = options.device == "auto", .idle_seconds = arguments.sleep_idle_seconds};
  if (footprint.is_auto_device && !order.auto_device.empty())
    options.device =
        order.auto_device.substr(0, order.auto_device.find(':'));  // its kind, of which it may take several

  if (const int64_t taken = taken_on(order, options.device); taken > 0) {
    // The host counts as free what another model has mapped, or reserved and not yet written.
    if (budget == 0 && options.device == "cpu") budget = usable_memory().total_bytes;
    int64_t& cap = options.sizing.memory_cap;
    if (budget > 0) cap = std::clamp<int64_t>(budget - taken, 1, cap > 0 ? cap : budget);
    try {
      open_backend(options.device, options.backend);
    } catch (const Error&) {
      const auto is_meant = [&](const auto& each) {
        return options.device == "auto" || each.first.starts_with(options.device);
      };
      footprint.device = std::ranges::find_if(order.taken, is_meant)->first;
      return {nullptr, footprint};
    }
  }

  std::unique_ptr<Model> model = open_model(arguments.model.source, options);
  if (order.leaves_room && model->memory().fits()) model = leaving_margin(std::move(model), arguments, options);
  const MemoryPlan& memory = model->memory();
  const DeviceInfo card = model->backend().cards().front();
  footprint.device = card.name;
  footprint.bytes = bytes_of(memory);
  footprint.capacity = budget > 0 ? budget : card.free_bytes + card.driver_bytes + taken_on(order, footprint.device);
  footprint.fits = memory.fits();
  footprint.is_cramped = is_cramped(*model);
  const bool room_would_help = memory.assessment.refusals.empty() && order.taken.contains(footprint.device) &&
                               footprint.bytes <= footprint.capacity;
  if (!room_would_help) memory.require_runnable();
  return {std::move(model), footprint};
}

void obey_sleep_orders(const os::ProcessChannel& control, server::Sleeper& engine) {
  const os::Flag& stop = os::stop_signal();
  while (const std::optional<std::string> order = control.receive(stop)) {
    try {
      if (json::parse(*order) == "sleep") {
        engine.sleep();
      } else {
        engine.wake();
      }
      answer(control, nullptr);
    } catch (const std::exception& error) {
      answer(control, {{"error", error.what()}});
      break;
    }
  }
  stop.raise();
}

void work(const ServeArguments& common, const os::ProcessChannel& control, const os::ProcessChannel& connections) {
  const os::Flag never;
  const auto order = json::parse(control.receive(never).value()).get<WorkOrder>();
  ServeArguments arguments = parse_serve(common.words, order.settings);
  log::start_timestamps();
  require_no_key(order.settings, *common.worker);  // the preset may be newer than the router
  ModelSource& source = arguments.model.source;
  if (source.empty() && order.is_cached) source.repository = *common.worker;
  if (source.empty() && !order.path.empty()) {
    source.path = order.path;
    source.mmproj_beside = hub::mmproj_beside(source.path);
  }
  require(!source.empty(), "{}", kNoModelInPreset);
  source.hub.offline = true;  // a request never starts a download

  const Placed placed = place(arguments, order, common.model.options.sizing.memory_cap);
  answer(control, placed.footprint);
  if (!control.receive(never) || !placed.model) return;

  const ServedModel served(*placed.model, arguments, *common.worker, std::nullopt);
  const server::Service& service = served.service();
  const os::Flag& stop = os::stop_signal();
  server::Server server(connections, http_limits(common));
  std::jthread orders;
  // The router then starts it afresh.
  const auto end_if_failed = [&] {
    if (service.engine.failure()) stop.raise();
  };
  const auto respond = [&](const server::Visit& visit) {
    try {
      server::answer_with(service, visit);
    } catch (...) {
      end_if_failed();
      throw;
    }
    end_if_failed();
  };
  server.run(respond, [&] {
    answer(control, server::model_json(service));
    orders = std::jthread([&] { obey_sleep_orders(control, service.engine); });
  });
}

}  // namespace

void serve_as_worker(const ServeArguments& arguments) {
  const auto control = os::ProcessChannel::inherited(server::kControlChannel);
  const auto connections = os::ProcessChannel::inherited(server::kConnectionChannel);
  os::end_with_parent();
  os::ignore_second_signal();  // systemd signals every process of a service, and then the router does too
  log::set_prefix(fmt::format("[{}] ", *arguments.worker));
  try {
    work(arguments, control, connections);
  } catch (const std::exception& error) {
    answer(control, {{"error", error.what()}});  // which the router logs
  }
}

}  // namespace sluice::cli
