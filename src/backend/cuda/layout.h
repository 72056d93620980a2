#pragma once

#include "backend/cuda/lowering.h"
#include "backend/cuda/mailbox.h"
#include "backend/cuda/weights/streamer.h"

namespace sluice::cuda {

struct Arenas {
  Arena weights;
  Arena cache;
  Arena workspace;
};

// What a layout that loads needs for its offloaded weights.
struct Hosting {
  bool pins = false;  // whether they are copied to pinned memory
  const HostProductsMaker* make_products = nullptr;
};

// A plan laid out in memory, with a stage for each op. With arenas that only count, it loads nothing, and lists what it
// must refuse instead of throwing. The plan and the limits must outlive it.
class Layout {
  Arenas arenas_;

 public:
  Layout(const Gpu& gpu, const BackendOptions& options, const Plan& plan, const Limits& limits, Arenas arenas,
         Hosting hosting = {});
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  PagedCache cache;
  Mailbox mailbox;
  MediaPort media;
  Offloaded offloaded;
  Streamer streamer;
  WorkSharing sharing;
  ExpertTraffic traffic;
  NgramTables ngrams;
  std::vector<Stage> stages;
  Assessment assessment;

 private:
  Residence* residence_of(const Plan& plan, const Offload& offload, int index);
  void lower_next(Lowering& lowering);
};

}  // namespace sluice::cuda
