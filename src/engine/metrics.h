#pragma once

#include <cstdint>

namespace sluice {

struct EngineMetrics {
  // Now.
  int running = 0;
  int waiting = 0;  // queued or paused
  int pages = 0;    // over all pools
  int used_pages = 0;
  int cached_pages = 0;         // kept for reuse, and not in use
  int64_t cache_ram_bytes = 0;  // of pages in the RAM tier
  int64_t cache_ram_limit = 0;

  // Since the start.
  int64_t completed_requests = 0;  // ended by a stop token or by length
  int64_t cancelled_requests = 0;
  int64_t failed_requests = 0;
  int64_t prompt_tokens = 0;  // of the requests that have started
  int64_t cached_tokens = 0;  // of those
  int64_t generated_tokens = 0;
  int64_t drafted_tokens = 0;
  int64_t accepted_tokens = 0;
  int64_t pauses = 0;
  int64_t prompt_steps = 0;
  int64_t generated_steps = 0;
  double prompt_seconds = 0;  // spent in steps of each role
  double generated_seconds = 0;
};

}  // namespace sluice
