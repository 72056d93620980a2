#pragma once

// Codes that are entries of a codebook. The codebook is kept as F16 pairs, so a lane gets each of its pairs with one
// load, ready to multiply; the two or four lanes that an entry spans share its index.
// To write, `weight(column, bottom)` gives the block that holds that weight of the slab, and its index there.

#include "backend/cuda/weights/codes.cuh"
#include "checkpoint/codebook_blocks.h"

namespace sluice::cuda {

constexpr uint32_t kShifts = float_to_f16(blocks::kIq1Shift) * 0x00010001U;

template <class Block>
struct alignas(128) PairTable {
  static constexpr int kPairsPerEntry = Block::kWidth / 2;
  uint32_t pairs[kPairsPerEntry << Block::kIndexBits] = {};

  constexpr PairTable() {
    uint32_t halves[8] = {};
    uint32_t* next = halves;
    for (const int level : Block::Codebook::kLevels) *next++ = float_to_f16(Block::kUnit * static_cast<float>(level));
    next = pairs;
    for (const uint32_t entry : Block::Codebook::kEntries) {
      for (int i = 0; i < Block::kWidth; i += 2) {
        *next++ = halves[Block::digit(entry, i)] | halves[Block::digit(entry, i + 1)] << 16;
      }
    }
  }
};

template <class Block>
static __device__ constexpr PairTable<Block> kPairTable{};

// Products read a copy in shared memory. It has a line of all 32 banks for each low byte of an index, and the entries
// with that byte are repeated to fill the line. So lanes meet in a bank seldom, and with 256 entries never.
constexpr int kLineBytes = 128;
constexpr int kCodebookBytes = 256 * kLineBytes;

SLUICE_DEVICE uint32_t staged_codebook() { return end_of_shared_memory() - kCodebookBytes; }

// A bit for each of a lane's pairs, where bit(block, index of the pair's first weight) is true.
SLUICE_DEVICE uint32_t bit_plane(int lane, auto weight, auto bit) {
  uint32_t plane = 0;
#pragma unroll
  for (int at = 0; at < 16; ++at) {
    const int step = at % 4;
    const int index = at / 8 + at / 4 % 2 * 2;
    const auto [block, i] = weight(pair_column(lane, step, index), index % 2);
    plane |= (bit(block, i) ? 1U : 0U) << at;
  }
  return plane;
}

// Where a pair's bit is in a plane.
constexpr int plane_bit(int step, int index) { return index % 2 * 8 + index / 2 * 4 + step; }

// A step's four bits of a plane, each in the byte of its pair.
SLUICE_DEVICE uint32_t bits_as_bytes(uint32_t plane, int step) { return (plane | plane << 12) >> step & 0x01010101; }

// The signs of the first weights of a lane's pairs, and above them those of the second.
SLUICE_DEVICE uint32_t sign_planes(int lane, auto weight) {
  return bit_plane(lane, weight, [](const auto& block, int i) { return blocks::negative(block, i); }) |
         bit_plane(lane, weight, [](const auto& block, int i) { return blocks::negative(block, i + 1); }) << 16;
}

SLUICE_DEVICE half2 with_signs(uint32_t pair, uint32_t planes, int step, int index) {
  return bits_as<half2>(pair ^ (planes << (15 - plane_bit(step, index)) & 0x80008000));
}

// The kinds of signs. Each keeps kLaneBytes at `own`, and kSharedBytes at `shared`.

struct LaneSigns {
  static constexpr int kLaneBytes = 4, kSharedBytes = 0;
  uint32_t planes;

  SLUICE_DEVICE static LaneSigns read(const std::byte* own, const std::byte* /*shared*/) {
    return {load<uint32_t>(own)};
  }
  SLUICE_DEVICE static void write(std::byte* own, std::byte* /*shared*/, int lane, auto weight) {
    store(own, sign_planes(lane, weight));
  }
  SLUICE_DEVICE half2 apply(uint32_t pair, int step, int index) const { return with_signs(pair, planes, step, index); }
};

// Seven planes of the eight, for formats too small to afford the last, which is their parity.
struct EvenSigns {
  static constexpr int kLaneBytes = 0, kSharedBytes = 14;
  uint32_t words[4];

  SLUICE_DEVICE static EvenSigns read(const std::byte* /*own*/, const std::byte* shared) {
    return {
        {load<uint32_t>(shared), load<uint32_t>(shared + 4), load<uint32_t>(shared + 8), load<uint16_t>(shared + 12)}};
  }
  SLUICE_DEVICE static void write(std::byte* /*own*/, std::byte* shared, int lane, auto weight) {
    const uint32_t planes = sign_planes(lane, weight);
    store<uint16_t>(shared + lane % 4 * 4, planes);
    if (lane % 4 != 3) store<uint16_t>(shared + lane % 4 * 4 + 2, planes >> 16);
  }
  SLUICE_DEVICE half2 apply(uint32_t pair, int step, int index) const {
    const uint32_t all = words[0] ^ words[1] ^ words[2] ^ words[3];
    uint32_t planes = words[3] | ((all ^ all << 16) & 0xffff0000);
#pragma unroll
    for (int other = 0; other < 3; ++other) planes = own_pair() == other ? words[other] : planes;
    return with_signs(pair, planes, step, index);
  }
};

// IQ1_M: whether each entry is raised or lowered.
struct EntryShifts {
  static constexpr int kLaneBytes = 0, kSharedBytes = 2;
  uint32_t plane;

  SLUICE_DEVICE static EntryShifts read(const std::byte* /*own*/, const std::byte* shared) {
    return {load<uint16_t>(shared)};
  }
  SLUICE_DEVICE static void write(std::byte* /*own*/, std::byte* shared, int lane, auto weight) {
    store<uint16_t>(shared, bit_plane(lane, weight, [](const auto& block, int i) { return block.lowered(i / 8); }));
  }
  SLUICE_DEVICE half2 apply(uint32_t pair, int step, int index) const {
    return __hadd2(bits_as<half2>(pair), with_signs(kShifts, plane * 0x00010001, step, index));
  }
};

// IQ1_S, whose shifts go with its scales.
struct NoSigns {
  static constexpr int kLaneBytes = 0, kSharedBytes = 0;

  SLUICE_DEVICE static NoSigns read(const std::byte* /*own*/, const std::byte* /*shared*/) { return {}; }
  SLUICE_DEVICE static void write(std::byte* /*own*/, std::byte* /*shared*/, int /*lane*/, auto /*weight*/) {}
  SLUICE_DEVICE half2 apply(uint32_t pair, int /*step*/, int /*index*/) const { return bits_as<half2>(pair); }
};

template <class Block>
using SignsOf = std::conditional_t<
    Block::kSigns == blocks::Signs::None, std::conditional_t<Block::kGroup == 32, NoSigns, EntryShifts>,
    std::conditional_t<Block::kSigns == blocks::Signs::Even && Block::kWidth == 8, EvenSigns, LaneSigns>>;

// A byte of each index in one plane, then the lanes' signs. Shared signs and the indices' other bits go with the
// scales.
template <class Block>
struct CodebookCodes {
  using Signs = SignsOf<Block>;
  static constexpr int kEntryLanes = Block::kWidth / 2;
  static constexpr int kHighBits = Block::kIndexBits - 8;
  static constexpr int kPlaneBytes = 2 * 4 / kEntryLanes;
  static constexpr int kIndexBytes = 32 / kEntryLanes * 16;
  static constexpr int kBytes = kIndexBytes + 32 * Signs::kLaneBytes;
  static constexpr int kSharedBytes = Signs::kSharedBytes + kHighBits * kPlaneBytes;

  uint32_t low[kSteps];
  uint32_t high[3];
  Signs signs;

  static constexpr SlabPlace place(unsigned lane) { return {lane / kEntryLanes * 16, kIndexBytes + lane * 4}; }

  SLUICE_DEVICE static CodebookCodes read(const std::byte* tile, const SlabPlace& place) {
    const uint4 low = load<uint4>(tile + place.codes);
    const std::byte* shared = tile + place.scales - kSharedBytes;
    CodebookCodes codes{{low.x, low.y, low.z, low.w}, {}, Signs::read(tile + place.high_bits, shared)};
#pragma unroll
    for (int bit = 0; bit < kHighBits; ++bit) {
      using Planes = std::conditional_t<kPlaneBytes == 2, uint16_t, uint32_t>;
      codes.high[bit] = load<Planes>(shared + Signs::kSharedBytes + bit * kPlaneBytes);
    }
    return codes;
  }

  // Lanes that share bytes write the same ones.
  SLUICE_DEVICE static void write(std::byte* tile, const SlabPlace& place, int lane, auto weight) {
    uint32_t low[kSteps] = {};
#pragma unroll
    for (int pair = 0; pair < 4 * kSteps; ++pair) {
      const auto [block, i] = weight(pair_column(lane, pair / 4, pair % 4), pair % 2);
      low[pair / 4] |= (block.entry(i / Block::kWidth) & 255U) << pair % 4 * 8;
    }
    store(tile + place.codes, uint4{low[0], low[1], low[2], low[3]});
    std::byte* shared = tile + place.scales - kSharedBytes;
    Signs::write(tile + place.high_bits, shared, lane, weight);
#pragma unroll 1
    for (int bit = 0; bit < kHighBits; ++bit) {
      const auto is_set = [&](const Block& block, int i) { return block.entry(i / Block::kWidth) >> (8 + bit) & 1; };
      store<uint16_t>(shared + Signs::kSharedBytes + bit * kPlaneBytes + lane % 4 / kEntryLanes * 2,
                      bit_plane(lane, weight, is_set));
    }
  }

  SLUICE_DEVICE half2 pair(int step, int index, int /*zero*/) const {
    const uint32_t entry = permute(low[step], high_bytes(step), 0xcc40 + index * 0x11);
    return signs.apply(kPairTable<Block>.pairs[entry * kEntryLanes + own_pair() % kEntryLanes], step, index);
  }

  // The same from shared memory. A dot product of bytes picks out the index, scales it and adds it at once.
  SLUICE_DEVICE half2 staged_pair(int step, int index) const {
    uint32_t address = staged_codebook() + lane_index() * 4 % kCopiesBytes;
    if constexpr (kHighBits == 0) {
      address = __dp4a(low[step], uint32_t{kLineBytes} << 8 * index, address);
    } else {
      const uint32_t two = __byte_perm(low[step], high_bytes(step), index < 2 ? 0x5140 : 0x7362);
      address = __dp4a(two, uint32_t{kLineBytes | kCopiesBytes << 8} << index % 2 * 16, address);
    }
    return signs.apply(*shared_pointer<uint32_t>(address), step, index);
  }

  // Bytes 16 * chunk onwards of the staged codebook.
  SLUICE_DEVICE static uint4 staged_chunk(unsigned chunk) {
    const unsigned entry = chunk * 16 / kLineBytes + chunk * 16 % kLineBytes / kCopiesBytes * 256;
    const uint32_t* pairs = kPairTable<Block>.pairs + entry * kEntryLanes;
    if constexpr (kEntryLanes == 4) {
      return load<uint4>(pairs);
    } else {
      const uint2 once = load<uint2>(pairs);
      return {once.x, once.y, once.x, once.y};
    }
  }

 private:
  static constexpr int kCopiesBytes = kLineBytes >> kHighBits;  // of one entry, in a line

  SLUICE_DEVICE uint32_t high_bytes(int step) const {
    uint32_t bytes = 0;
#pragma unroll
    for (int bit = 0; bit < kHighBits; ++bit) {
      const uint32_t plane = kPlaneBytes == 2 ? high[bit] : __byte_perm(high[bit], 0, own_pair() < 2 ? 0x4410 : 0x4432);
      bytes |= bits_as_bytes(plane, step) << bit;
    }
    return bytes;
  }
};

}  // namespace sluice::cuda
