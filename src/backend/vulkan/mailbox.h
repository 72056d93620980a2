#pragma once

#include <array>

#include "backend/common/host_half.h"
#include "backend/common/page_tables.h"
#include "backend/vulkan/device/recorder.h"
#include "backend/vulkan/weights/uploader.h"

namespace sluice::vulkan {

// All that a generated step's commands depend on. The rest is read from memory, so that they can be used again.
struct StepShape {
  static constexpr int kShallowPositions = 1024;

  int tokens = 0;
  int runs = 0;
  int outputs = 0;
  Pass::Kind pass = Pass::Kind::Text;
  VocabularyGap gap;
  bool is_shallow = false;  // whether every position is below kShallowPositions

  static StepShape of(const FlatStep& step);
  auto operator<=>(const StepShape&) const = default;
};

// As the shaders take a pool's tables.
struct PageTables {
  Address pages = 0;
  uint32_t size = 0;
};

// Where the shaders find a step.
struct StepAddresses {
  Address description = 0;
  Address token_rows = 0;
  Address output_rows = 0;
  Address runs = 0;
  Address outputs = 0;
  Address last_drawn = 0;
  Address kept_logits = 0;
  Address results = 0;
};

// Carries steps to the device and results back, through host memory that the shaders reach. It has a place for each
// step in flight.
class Mailbox {
 public:
  Mailbox(const Plan& plan, const Limits& limits, Arena& workspace, Arena& host, Uploader* uploader);

  PageTables tables(int pool) const;
  Address port(int index) const { return ports_.at(index).address; }
  float* relayed_rows(int port) const { return ports_.at(port).host<float>(); }
  const Place& media_port() const { return media_port_; }

  void post(const FlatStep& step);
  // Records the first dispatch of a step, which fetches what was posted.
  StepAddresses begin(Recorder& recorder, const Pipeline* pipeline, const StepShape& shape, int place) const;
  Delivery delivery(int place) const;

 private:
  struct Flight {
    Place description;
    Place edits;
    Place logits;
    Place draws;
  };

  int vocabulary_;
  PageTableMirror tables_;
  Address description_ = 0;
  Address pages_ = 0;
  Address last_drawn_ = 0;
  std::vector<Place> ports_;
  Place media_port_;
  const float* host_port_ = nullptr;
  std::array<Flight, Program::kMaxStepsInFlight> flights_;
};

}  // namespace sluice::vulkan
