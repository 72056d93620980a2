#pragma once

// The CPU's half of the work on weights in RAM. A device asks through memory that both can reach, so its step needs no
// call from the host.

#include <atomic>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "backend/common/host_exchange.h"
#include "backend/common/stored_weights.h"

namespace sluice {

// What a device may ask about: an op's experts, or one dense matrix.
struct HostSubject {
  std::vector<const StoredPart*> parts;
  std::vector<HostProducts::Expert> experts;  // none for a dense matrix
  Gating gating;
  int used = 0;       // experts a token
  int tile_rows = 0;  // as tiles_in_share counts them

  int64_t bytes() const;  // of one expert
};

class HostWorker {
 public:
  // It keeps `exchange.cpu_seconds` up to date.
  HostWorker(std::unique_ptr<HostProducts> products, std::vector<HostSubject> subjects, const HostExchange& exchange);
  ~HostWorker();
  HostWorker(const HostWorker&) = delete;
  HostWorker& operator=(const HostWorker&) = delete;

  // Its thread watches for questions while any step has begun and not ended, and otherwise sleeps.
  void begin_step();
  void end_step();

 private:
  void serve();
  void answer(const HostQuestion& question);
  // Both return their cpu_effort.
  float run_experts(const HostSubject& subject, const HostQuestion& question);
  float multiply(const HostSubject& subject, const HostQuestion& question);

  std::unique_ptr<HostProducts> products_;
  std::vector<HostSubject> subjects_;
  HostExchange exchange_;
  std::vector<HostProducts::Visit> visits_;
  std::vector<HostProducts::Rows> rows_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<uint32_t> begun_ = 0;
  std::atomic<uint32_t> ended_ = 0;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace sluice
