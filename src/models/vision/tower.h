#pragma once

// A tower is a model's image encoder, with the rules by which its processor sizes and cuts an image. Each kind has one
// file in this folder.

#include <array>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/token.h"
#include "checkpoint/checkpoint.h"
#include "image/image.h"
#include "plan/builder.h"

namespace sluice {

// Bounds on the tokens that an image becomes. A 0 leaves the model's own.
struct ImageTokens {
  int least = 0;
  int most = 0;
};

// Fails, naming the option, if they are out of range or of order.
void check_image_tokens(ImageTokens tokens);

// An image as a model takes it.
struct Tiling {
  std::string text;          // in place of the placeholder, with a run of Tower::Traits::row_token for each tile
  std::vector<Image> tiles;  // each is encoded alone
};

// What the Image pass takes for one tile. The patches of one token are consecutive.
struct Patches {
  std::vector<float> rows;  // [patches, pixel columns + extra columns]
  std::vector<Cell> cells;
  std::vector<Token> tokens;  // rows of the tower's own tables
};

class Tower {
 public:
  struct Traits {
    const Checkpoint* checkpoint = nullptr;       // that has its weights
    std::vector<std::string_view> architectures;  // how those of the text models that it serves begin
    std::string_view placeholder;                 // what a chat template writes for an image
    std::string_view row_token;                   // that holds the place of each of an image's rows
    int patch_size = 0;                           // in pixels, along each side
    int merge = 1;                                // patches along each side of a token
    int most_tokens = 0;                          // of one tile
    int deepstack = 0;                            // further rows of a token, which are added after the first layers
    bool has_axes = false;                        // in the text model, RoPE turns a token by its row and column too
    bool bidirectional = false;                   // in the text model, a tile's tokens may all see each other

    // A pixel becomes (its value from 0 to 1 - mean) / deviation.
    std::array<float, Image::kChannels> mean{};
    std::array<float, Image::kChannels> deviation{1, 1, 1};
    bool channels_last = false;  // a patch is [y, x, channel], and not [channel, y, x]
    int extra_columns = 0;       // after a patch's pixels, which `locate` fills

    int pixel_columns() const { return Image::kChannels * patch_size * patch_size; }
    int token_size() const { return patch_size * merge; }
  };

  // The checkpoint is an mmproj file or a model's folder, and must outlive the tower. Null for a folder that has no
  // tower of a known kind.
  static std::unique_ptr<Tower> open(const Checkpoint& checkpoint, ImageTokens tokens, const Checkpoint& text_model);
  virtual ~Tower() = default;

  const Traits& traits() const { return traits_; }

  // Fails if the model's processor would refuse the image. Any thread may call it.
  virtual Tiling cut(const Image& image) const = 0;
  // It reuses the memory of `patches`.
  void lay_out(const Image& tile, Patches& patches) const;

  // Appends the ops of the Image pass. Fails, naming it, on a weight that they lack or leave unused.
  virtual void encode(PlanBuilder& plan) const = 0;

 protected:
  // Gives the patch at `cell`, in a grid of `size`, its extra columns, and returns its token.
  virtual Token locate(Cell cell, Cell size, std::span<float> extra) const = 0;

  Traits traits_;
};

}  // namespace sluice
