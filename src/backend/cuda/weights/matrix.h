#pragma once

// Weights on the device. A matrix is cut into tiles of 16 rows, each stored whole, slab after slab. Within a slab the
// codes are in the order of mma's fragments, so a lane decodes its own share from aligned 16-byte loads.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/cuda/device/operand.h"
#include "checkpoint/format.h"

namespace sluice::cuda {

constexpr int kTileRows = 16;
// K-quants put the scales that 256 columns share in a header before every four slabs.
constexpr int kSpanSlabs = 4;

struct TileGeometry {
  int slab_bytes = 0;
  int header_bytes = 0;
  int codebook_bytes = 0;  // that a product must leave at the end of its shared memory

  // Of the first `slabs` slabs of a tile, which are whole spans if there are headers.
  constexpr int bytes(int slabs) const { return slabs * slab_bytes + slabs / kSpanSlabs * header_bytes; }
};

// Tensor cores take F16, so other floating-point matrices become F16 at load, scaled by a power of two to suit its
// range.
constexpr Format tiled_format(Format stored) {
  return stored == Format::F32 || stored == Format::BF16 || stored == Format::F8_E4M3 ? Format::F16 : stored;
}

TileGeometry tile_geometry(Format tiled);

// Consecutive rows of one format.
struct Part {
  std::byte* tiles = nullptr;
  Format format = Format::F16;
  TileGeometry geometry;
  int tile_count = 0;
  int first_row = 0;  // in the matrix
  int rows = 0;       // without the last tile's padding
  float scale = 1;    // multiplies every weight
  // Where each expert's tiles start, if they do not follow one another from `tiles`. A null entry is skipped.
  std::byte* const* expert_tiles = nullptr;
};

struct Matrix {
  static constexpr int kMaxParts = 4;
  std::array<Part, kMaxParts> parts;
  int part_count = 0;
  int slabs = 0;
  int offloaded = -1;  // its number among the matrices that have tiles in the host's memory

  constexpr int tile_count() const {
    int count = 0;
    for (int index = 0; index < part_count; ++index) count += parts[index].tile_count;
    return count;
  }
  constexpr int codebook_bytes() const {
    int bytes = 0;
    for (int index = 0; index < part_count; ++index) bytes = std::max(bytes, parts[index].geometry.codebook_bytes);
    return bytes;
  }
  constexpr int64_t bytes(const Part& part, int tiles) const { return int64_t{tiles} * part.geometry.bytes(slabs); }
  constexpr std::byte* tile(const Part& part, int index, int expert = 0) const {
    if (part.expert_tiles != nullptr) return part.expert_tiles[expert] + bytes(part, index);
    return part.tiles + bytes(part, expert * part.tile_count + index);
  }
};

}  // namespace sluice::cuda
