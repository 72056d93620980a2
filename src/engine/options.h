#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "backend/backend.h"
#include "cache/digest.h"

namespace sluice {

// Drafting never changes a reply: a drafted token is kept only if the model then draws it.
struct DraftOptions {
  enum class Source {
    None,
    Lookup,
    Model,  // a smaller one
    Head,   // the plan's Draft pass
    Best,   // Model settles on one of the others
  };
  Source source = Source::None;
  int min_tokens = 0;  // above 0, it drafts this many even where that does not pay
  int max_tokens = 15;
  bool with_lookup = false;  // beside a model or a head, for where the reply copies
  // For benchmarks on random weights: the mean tokens that a round yields, whatever its drafts are.
  std::optional<double> synthetic_length;
  std::string head_type;  // that was asked for, as --spec-type names it; empty: any

  int most_tokens() const { return source == Source::None ? 0 : max_tokens; }
  bool takes_file() const { return source != Source::None && source != Source::Lookup; }
  bool wants_block_drafter() const { return head_type.starts_with("draft-dflash"); }
  bool uses_lookup() const { return source == Source::Lookup || (source != Source::None && with_lookup); }
};

struct EngineOptions {
  int max_queue = 256;         // requests that may wait, beyond those that run
  bool launch_ahead = true;    // keeps two steps in flight; of no use where the host itself computes
  bool prompts_first = false;  // no sequence generates while another has prompt left, so that a batch runs in step
  DraftOptions draft;
  // Bytes of RAM for pages that leave the device. Unset: a quarter of what is free once the model is loaded, up to 8
  // GiB.
  std::optional<int64_t> cache_ram = 0;
  std::filesystem::path cache_dir;         // empty: nothing goes to disk
  int64_t cache_disk = int64_t{32} << 30;  // bytes
  Digest cache_identity{};                 // with a folder, Model sets it
  // When the disk falls behind and no RAM can hold its backlog, the engine waits for it: at most this long at once.
  std::chrono::seconds longest_disk_wait{2};
  // Throws if the weights' files have changed, since a back end may read a table from them at any step. Any thread
  // may call it.
  std::function<void()> check_files = [] {};

  bool caches_on_disk() const { return !cache_dir.empty() && cache_disk > 0; }
};

// What a stopped engine had cached, in the host's memory alone. It is for one later engine of the same workload.
class TieredCache;
using KeptConversations = std::shared_ptr<TieredCache>;

// What a back end compiles. The plan must outlive the engine.
struct Workload {
  const Plan* plan = nullptr;
  Limits limits;
};

}  // namespace sluice
