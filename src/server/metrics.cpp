// GET /metrics.

#include <algorithm>

#include "engine/engine.h"
#include "server/exposition.h"

namespace sluice::server {

void metrics(const Call& call) {
  const EngineMetrics engine = call.service.engine.metrics();
  Exposition page(call.service.name);
  for (const char* name : {"sluice_requests_running", "vllm:num_requests_running"}) {
    page.add(name, "Sequences in the batch", engine.running);
  }
  for (const char* name : {"sluice_requests_waiting", "vllm:num_requests_waiting"}) {
    page.add(name, "Sequences that are queued or paused", engine.waiting);
  }
  for (const char* name : {"sluice_cache_usage_ratio", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"}) {
    page.add(name, "Share of the cache in use, from 0 to 1", 1.0 * engine.used_pages / std::max(1, engine.pages));
  }
  page.add("sluice_cache_pages", "Pages in the cache", engine.pages);
  page.add("sluice_cache_pages_used", "Pages that running sequences hold", engine.used_pages);
  page.add("sluice_cache_pages_reusable", "Idle pages that hold a prefix", engine.cached_pages);
  page.add("sluice_cache_ram_bytes", "RAM that holds pages which have left the device", engine.cache_ram_bytes);

  page.declare("sluice_requests_total", "Sequences that have ended");
  page.sample(R"(end="completed")", engine.completed_requests);
  page.sample(R"(end="cancelled")", engine.cancelled_requests);
  page.sample(R"(end="failed")", engine.failed_requests);
  page.add("sluice_pauses_total", "Times that a sequence gave way for want of cache", engine.pauses);
  page.add("sluice_prompt_tokens_total", "Tokens of prompts", engine.prompt_tokens);
  page.add("sluice_cached_tokens_total", "Tokens of prompts that were found in the cache", engine.cached_tokens);
  page.add("sluice_generated_tokens_total", "Tokens generated", engine.generated_tokens);
  page.add("sluice_drafted_tokens_total", "Tokens drafted", engine.drafted_tokens);
  page.add("sluice_accepted_tokens_total", "Drafted tokens that were kept", engine.accepted_tokens);
  page.declare("sluice_steps_total", "Steps of the model");
  page.sample(R"(role="prompt")", engine.prompt_steps);
  page.sample(R"(role="generated")", engine.generated_steps);
  page.declare("sluice_step_seconds_total", "Time spent in steps");
  page.sample(R"(role="prompt")", engine.prompt_seconds);
  page.sample(R"(role="generated")", engine.generated_seconds);

  page.respond(call.exchange, call.counts, call.connections);
}

}  // namespace sluice::server
