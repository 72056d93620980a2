#pragma once

// The parts that towers share.

#include <string>
#include <string_view>
#include <vector>

#include "models/vision/tower_reader.h"
#include "plan/builder.h"

namespace sluice::models::vision {

constexpr int kMaxPatchSize = 128;
constexpr int kMaxMerge = 64;
constexpr int kMaxTowerLayers = 256;

// A vision transformer's settings.
struct Encoder {
  int layers = 0;
  Heads heads;
  float epsilon = 0;
  Activation activation = Activation::Gelu;
  Rope rope;
};

// "v.blk.3.attn_q"
std::string in_layer(int layer, std::string_view name);

std::string repeated(std::string_view text, int count);

// The first half of a head's pairs turn by one axis, and the others by the other.
Rope grid_rope(int head_size, float base, Rope::Axis first, Rope::Axis second);

// A copy of these rows of the weight, in this order.
Weight gathered(PlanBuilder& plan, const Weight& weight, const std::vector<int64_t>& rows);

// Every patch attends to all of its tile. [patches, queries * size]
Value attend(PlanBuilder& plan, Value qkv, const Encoder& encoder, HeadNorms norms = {}, float scale = 0);

// Attention and a feed-forward without a gate, each after a layer norm.
Value encoder_layer(PlanBuilder& plan, TowerReader& tower, const Encoder& encoder, int layer, Value x);

// The mean of each token's patches. [tokens, width]
Value pooled(PlanBuilder& plan, Value x, int patches);

// SigLIP (arXiv 2303.15343) takes square tiles of one size, and has a learned embedding for each patch.
class Siglip : public Tower {
 protected:
  // transformers' defaults for the kind.
  struct Usual {
    int width;
    int heads;
    int patch_size;
  };
  // `names` has what follows the encoder.
  Siglip(const Checkpoint& checkpoint, FolderNames names, Usual usual);

  Token locate(Cell cell, Cell size, std::span<float> /*extra*/) const final {
    return cell.row * size.column + cell.column;
  }
  void set_merge(int merge);
  // [patches, width]
  Value encode_patches(PlanBuilder& plan, TowerReader& tower) const;

  TowerReader reader_;
  Encoder encoder_;
  int tile_size_;
};

}  // namespace sluice::models::vision
