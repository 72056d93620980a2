#pragma once

#include "backend/cuda/lowering.h"
#include "backend/cuda/mailbox.h"

namespace sluice::cuda {

struct Arenas {
  Arena weights;
  Arena cache;
  Arena workspace;
  Arena offloaded;
};

// A plan laid out in memory, with a stage for each op. With arenas that only count, it loads nothing, and lists what it
// must refuse instead of throwing. The plan and the limits must outlive it.
class Layout {
  Arenas arenas_;

 public:
  Layout(const Gpu& gpu, const BackendOptions& options, const Plan& plan, const Limits& limits, Arenas arenas,
         const CpuExperts* cpu);
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  PagedCache cache;
  Mailbox mailbox;
  MediaPort media;
  Offloaded offloaded;
  ExpertTraffic traffic;
  NgramTables ngrams;
  std::vector<Stage> stages;
  Assessment assessment;
  // A prompt step of this many tokens reads so much of the offloaded matrices that copying them whole is faster.
  int rows_that_stream = 1;
  int first_image_turn = 0;  // among the matrices that stream

 private:
  Residence* residence_of(const Plan& plan, const Offload& offload, int index);
  void lower_next(Lowering& lowering);
};

}  // namespace sluice::cuda
