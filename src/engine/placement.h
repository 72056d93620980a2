#pragma once

// Which weights a GPU leaves in the host's memory.

#include <filesystem>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "backend/offload.h"
#include "plan/plan.h"

namespace sluice {

// What the user asks for. With any of the first three, only embedding tables are offloaded too to make the model fit.
struct Placement {
  std::optional<int> gpu_layers;           // the last ones
  std::optional<int> host_expert_layers;   // the first ones
  std::set<int> named_expert_layers;       // whose experts stay in RAM too
  std::optional<double> resident_percent;  // of the experts
  ExpertUsage profile;                     // empty: all are used alike
  Offload::Worker worker = Offload::Worker::Faster;
  std::optional<bool> adapts;  // unset: it does
  std::filesystem::path profile_to_write;
  bool encoder_in_host = false;  // the image encoder

  bool concerns_experts() const {
    return host_expert_layers > 0 || !named_expert_layers.empty() || resident_percent || !profile.empty() ||
           worker != Offload::Worker::Faster;
  }
  bool is_explicit() const {
    return gpu_layers || host_expert_layers || !named_expert_layers.empty() || resident_percent;
  }
};

// A plan's weights in the order in which they leave the device: embedding tables, of which a token reads one row; then
// the image encoder; then experts, from the least used; then the layers' other matrices; and last the output head.
class OffloadOrder {
 public:
  OffloadOrder(const Plan& plan, Placement placement);

  int size() const { return static_cast<int>(pieces_.size()); }
  bool has_experts() const { return experts_ > 0; }
  Offload first(int count) const;
  Offload as_asked(bool with_tables = false) const;

 private:
  struct Piece {
    int op;
    int layer;              // -1 outside the layers
    int expert = -1;        // -1: all the op's matrices
    bool is_spare = false;  // generation hardly misses it
    bool encodes = false;
  };
  Offload offload_of(const std::vector<Piece>& pieces) const;

  Placement placement_;
  std::vector<Piece> pieces_;
  std::map<int, size_t> expert_layers_;  // by op, its place in a profile
  int layers_ = 0;
  int experts_ = 0;
};

// Such as "1536 of 6144 experts". Empty if nothing is offloaded.
std::string describe_offload(const Plan& plan, const Offload& offload);

}  // namespace sluice
