#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backend/offload.h"
#include "backend/options.h"
#include "backend/step.h"
#include "plan/plan.h"

namespace sluice {

// Takes the time of each op that a step has run, from one op on.
using OnTimeline = std::function<void(Role role, int first_op, std::span<const double> seconds)>;

// The largest step and cache that a program must serve.
struct Limits {
  int sequences = 1;
  int positions = 0;       // in one sequence
  int prompt_rows = 0;     // tokens in a Prompt step
  int generated_rows = 1;  // tokens in a Generated step
  int outputs = 1;         // in any step
  std::vector<int> pages;  // in each of the plan's pools
  Offload offload;         // empty, unless the device offloads
  int draft_rows = 0;      // drafted tokens in a step, if the plan has a state
  int port_rows = 0;       // in each port that stays on the device
  std::vector<int> split;  // the layers that each of several cards takes; empty: the first takes all
  OnTimeline on_timeline;  // unless it is empty, the program times its ops, which slows them
};

// Bytes of the device's own memory.
struct MemoryUse {
  int64_t weights = 0;
  int64_t cache = 0;
  int64_t workspace = 0;
  int64_t offloaded = 0;  // in the host's memory, and so not in the total

  int64_t total() const { return weights + cache + workspace; }
  MemoryUse& operator+=(const MemoryUse& more) {
    weights += more.weights;
    cache += more.cache;
    workspace += more.workspace;
    offloaded += more.offloaded;
    return *this;
  }
};

struct KernelChoice {
  std::string prompt;
  std::string generated;
};

// What compile would do, worked out quickly and without reading a weight.
struct Assessment {
  std::vector<KernelChoice> kernels;  // one an op
  std::vector<std::string> refusals;  // everything that cannot run, by name
  MemoryUse memory;
  std::vector<MemoryUse> shares;  // of that memory, by card, if there are several
};

struct DeviceInfo {
  std::string name;  // as --device takes it: cpu, cuda:0
  std::string description;
  std::string identity;  // its model and driver, which with the build decide its bits
  int64_t total_bytes = 0;
  int64_t free_bytes = 0;
  int64_t driver_bytes = 0;  // that the driver takes for this process, already left out of free_bytes
  bool offloads = false;     // whether it can leave weights in the host's memory
  // Whether a token has the same bits in both roles, so that the cache may serve generated tokens to a prompt.
  bool roles_agree = false;
  int preferred_prompt_rows = 0;  // the default of -ub
  int64_t desktop_bytes = 0;      // of free_bytes, which are left to a desktop by default
  // Whether the host's memory is a good place for an embedding table even when the device has room for it.
  bool reads_tables_in_host = false;
};

// Some of the bytes of a page, which has every slot of its pool end to end, and their place in a HostBlock.
struct PagePart {
  int pool = 0;
  int64_t first = 0;  // within the page
  int64_t bytes = 0;
  int64_t offset = 0;  // within the block
};

// Host memory for pages. Its copies take effect in order with the program's steps, and may be queued as those are. It
// is destroyed before its program.
class HostBlock {
 public:
  virtual ~HostBlock() = default;

  // Bytes that a queued copy uses may be touched only after a fence.
  virtual std::span<std::byte> bytes() const = 0;
  virtual void save(PageId from, const PagePart& part) = 0;
  virtual void load(PageId to, const PagePart& part) = 0;
};

// A plan that is ready to run, with its weights and cache. One thread at a time uses it, and no step allocates.
class Program {
 public:
  static constexpr int kMaxStepsInFlight = 2;

  virtual ~Program() = default;

  // Queues a step. Steps and page copies take effect in the order of the calls.
  virtual void submit(const Step& step) = 0;

  // Waits for the oldest step in flight. One result an output, valid until the next submit.
  virtual std::span<const OutputResult> collect() = 0;

  // Copies a page in every slot of the pool, so that a sequence can go on from part of a shared page.
  virtual void copy_page(int pool, PageId from, PageId to) = 0;

  // The rows of a port that relays, which the host may touch while no step is in flight.
  virtual float* relayed_rows(int /*port*/) { return nullptr; }

  virtual int64_t page_bytes(int pool) const = 0;
  // Null if the host has no memory for it. Any thread may call this at any time.
  virtual std::unique_ptr<HostBlock> make_host_block(int64_t bytes) = 0;

  // A call that returns once all that is queued now has taken effect. Any thread may make it while the program lasts.
  using Fence = std::function<void()>;
  virtual Fence fence() = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual const DeviceInfo& device() const = 0;
  // More than one if it splits plans, and `device` is then their sum.
  virtual std::vector<DeviceInfo> cards() const { return {device()}; }
  virtual Assessment assess(const Plan& plan, const Limits& limits) const = 0;

  // Throws if the assessment has a refusal. The back end, the plan and its checkpoint must outlive the program.
  virtual std::unique_ptr<Program> compile(const Plan& plan, const Limits& limits) = 0;

  // Times a large read of the device's memory, in bytes a second.
  virtual double measure_bandwidth() = 0;
};

}  // namespace sluice
