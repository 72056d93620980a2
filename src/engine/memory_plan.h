#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backend/backend.h"
#include "engine/layer_split.h"
#include "engine/options.h"
#include "engine/placement.h"

namespace sluice {

// What an agent's prompts need. Rather than have less by default, a model takes another card, or another model's room.
constexpr int kAgentContext = 32768;

// What the user asks for. A 0 leaves the choice to the memory plan.
struct Sizing {
  int context = 0;  // tokens in all sequences together
  int parallel = 1;
  bool unified = true;  // false: each sequence has context / parallel tokens to itself
  int prompt_rows = 0;
  int64_t memory_cap = 0;       // bytes of each card's, its driver's share included
  bool scores_prompts = false;  // makes room for Request::on_logits to get many rows a step
  Placement placement;
  CardChoice cards;
  bool ram_keeps_states = false;  // so that the device needs few recurrent states besides those in use
};

// The limits that serve `sizing`, whose context and prompt rows are set, with drafts of up to `draft_tokens`.
Limits limits_for(const Plan& plan, const Sizing& sizing, int draft_tokens = 0);

struct MemoryPlan {
  struct Card {
    std::string name;
    int64_t driver_bytes = 0;
    int64_t available = 0;  // for the driver too

    int64_t budget() const { return available > driver_bytes ? available - driver_bytes : 0; }
  };

  int context = 0;
  Workload model;
  Workload draft_model;      // has no plan if there is none
  Assessment assessment;     // the model's kernels, and the memory and refusals of both
  int64_t driver_bytes = 0;  // on top of theirs
  int64_t available = 0;     // for all of that
  std::vector<Card> cards;   // among which those are shared out, as in Assessment::shares
  bool placed_by_flags = false;
  std::string note;  // for the summary: what was left out, and why

  bool fits() const;
  bool fits_its_cards() const;
  // Whether any weights but embedding tables and the image encoder stay in the host's memory.
  bool offloads_products() const;
  // Fails, with the numbers, if anything cannot run or does not fit.
  void require_runnable() const;
  // One line.
  std::string summary() const;
};

// Reads no weight. The default context is `trained_context`, or as much of it as fits. A GPU offloads weights
// rather than go below a useful context.
MemoryPlan plan_memory(const Backend& backend, const Plan& plan, int trained_context, Sizing sizing,
                       int draft_tokens = 0, const Plan* draft_plan = nullptr);

// Such as "4.58 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace sluice
