// The ops that choose the blocks of sparse attention. A page of their slot is laid out as one of keys, but with the
// blocks' keys first, so that scoring them reads no other.

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "backend/cpu/ops.h"

namespace sluice::cpu {
namespace {

constexpr int kTaskPages = 16;

// The blocks that end in one page.
struct PageBlocks {
  int first;
  int count;

  PageBlocks(int page, int block)
      : first(page * kPageTokens / block), count((page + 1) * kPageTokens / block - first) {}
};

int place_in_page(int position, int block) {
  const PageBlocks blocks(position / kPageTokens, block);
  const int earlier = position / block - blocks.first;
  return (position + 1) % block == 0 ? earlier : blocks.count + position % kPageTokens - earlier;
}

void rotate(const Rope& rope, Turn turn, float* heads, int count, int size) {
  const size_t pairs = rope.frequencies.size();
  const bool adjacent = rope.pairing == Rope::Pairing::Adjacent;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const int position = rope.axes.empty() ? turn.position : turn.along(rope.axes[pair]);
    const double angle = position * static_cast<double>(rope.frequencies[pair]);
    const auto cosine = static_cast<float>(rope.magnitude * std::cos(angle));
    const auto sine = static_cast<float>(rope.magnitude * std::sin(angle));
    for (int64_t head = 0; head < count; ++head) {
      float& x = heads[head * size + (adjacent ? 2 * pair : pair)];
      float& y = heads[head * size + (adjacent ? 2 * pair + 1 : pairs + pair)];
      const float turned = x * cosine - y * sine;
      y = x * sine + y * cosine;
      x = turned;
    }
  }
}

void store_key(const Context& context, const StoreBlockKeys& op, const FlatRow& token, const float* own) {
  const auto [heads, size, block, slot] = op.indexer;
  std::array<float, kMaxHeadSize> key{};
  std::transform(own, own + size, key.begin(), [](float x) { return f16_to_float(float_to_f16(x)); });
  if ((token.position + 1) % block == 0) {
    std::array<float, kMaxHeadSize> earlier;
    for (int position = token.position - block + 1; position < token.position; ++position) {
      const int place = place_in_page(position, block);
      const std::byte* panel =
          context.page({slot}, *token.run, position, 0).elements<std::byte>() +
          stored_bytes(Format::F16, int64_t{round_down(place, kPanelRows)} * round_up(size, kPanelRows));
      context.kernels.for_format(Format::F16).decode_row(panel, place % kPanelRows, size, earlier.data());
      for (int i = 0; i < size; ++i) key[i] += earlier[i];
    }
    for (int i = 0; i < size; ++i) key[i] /= static_cast<float>(block);
    context.kernels.rms_norm(key.data(), op.key_norm.weight.data(), op.key_norm.epsilon, size, key.data());
    rotate(op.rope, FlatRow{token.run, token.position - block + 1}.turn(), key.data(), 1, size);
  }
  context.page({slot}, *token.run, token.position, 0)
      .store_key(context.kernels, place_in_page(token.position, block), key.data());
}

// Sets the scores of the token's complete blocks that end in the page.
void score_page(const Context& context, const SelectBlocks& op, int64_t row, int page, float* scores) {
  constexpr int kHeadsAtOnce = 8;
  const auto [heads, size, block, slot] = op.indexer;
  const FlatRow& token = context.tokens[row];
  const PageBlocks blocks(page, block);
  const int count = std::min(blocks.count, (token.position + 1) / block - blocks.first);
  if (count <= 0) return;
  const HeadPage keys = context.page({slot}, *token.run, page * kPageTokens, 0);
  const HeadPage next = context.page({slot}, *token.run, std::min((page + 1) * kPageTokens, token.position), 0);
  std::array<float, size_t{kHeadsAtOnce} * kPageTokens> products;
  std::fill_n(scores + blocks.first, count, 0.0F);
  for (int64_t first = 0; first < heads; first += kHeadsAtOnce) {
    const auto rows = static_cast<int>(std::min<int64_t>(kHeadsAtOnce, heads - first));
    keys.score({context.kernels, rows, 0, count}, {context[op.queries][row] + first * size, size},
               {products.data(), kPageTokens}, next);
    // With 0 first, max passes over a NaN, which could not be ranked.
    for (int head = 0; head < rows; ++head) {
      for (int i = 0; i < count; ++i) scores[blocks.first + i] += std::max(0.0F, products[head * kPageTokens + i]);
    }
  }
}

// `ranked` is room for the scores.
void choose(std::span<const float> scores, float* ranked, std::span<float> out) {
  if (scores.size() <= out.size()) return std::iota(out.begin(), out.end(), 0.0F);
  std::ranges::copy(scores, ranked);
  float* const last = ranked + out.size() - 1;
  std::nth_element(ranked, last, ranked + scores.size(), std::greater{});
  int64_t ties = std::count(ranked, last + 1, *last);
  auto next = out.begin();
  for (size_t block = 0; block < scores.size(); ++block) {
    if (scores[block] > *last || (scores[block] == *last && ties-- > 0)) *next++ = static_cast<float>(block);
  }
}

}  // namespace

BlockIndex::BlockIndex(const Capacity& capacity, Carver& carver) {
  int64_t blocks = 0;
  for (const Op& op : capacity.plan.ops) {
    if (const auto* select = std::get_if<SelectBlocks>(&op))
      blocks = std::max<int64_t>(blocks, capacity.limits.positions / select->indexer.block);
  }
  scores_ = {carver.take<float>(capacity.threads * blocks), blocks};
  ranked_ = {carver.take<float>(capacity.threads * blocks), blocks};
}

void BlockIndex::run(const Context& context, const StoreBlockKeys& op) const {
  const int heads = op.indexer.heads;
  const int size = op.indexer.size;
  const int rows = context.rows(op.out);
  // A block's key is made of the others, which must be stored by then.
  for (const bool completes : {false, true}) {
    context.pool.for_ranges(rows, kPanelRows, [&](int64_t begin, int64_t end, int /*thread*/) {
      for (int64_t row = begin; row < end; ++row) {
        const FlatRow& token = context.tokens[row];
        if (((token.position + 1) % op.indexer.block == 0) != completes) continue;
        const float* in = context[op.in][row];
        float* out = context[op.out][row];
        for (int first = 0; first < heads * size; first += size)
          context.kernels.rms_norm(in + first, op.query_norm.weight.data(), op.query_norm.epsilon, size, out + first);
        rotate(op.rope, token.turn(), out, heads, size);
        store_key(context, op, token, in + int64_t{heads} * size);
      }
    });
  }
}

void BlockIndex::run(const Context& context, const SelectBlocks& op) const {
  const int wanted = context.plan[op.out].width;
  const auto complete = [&](int64_t row) { return (context.tokens[row].position + 1) / op.indexer.block; };
  for (int first = 0; first < context.rows(op.out); first += context.pool.size()) {
    const int rows = std::min(context.pool.size(), context.rows(op.out) - first);
    int pages = 0;
    for (int row = first; row < first + rows; ++row) {
      if (complete(row) > wanted) pages = std::max(pages, context.tokens[row].position / kPageTokens + 1);
    }
    context.pool.for_each(int64_t{rows} * ceil_div(pages, kTaskPages), [&](int64_t task, int /*thread*/) {
      const int64_t row = first + task % rows;
      const auto begin = static_cast<int>(task / rows * kTaskPages);
      for (int page = begin; page < begin + kTaskPages && complete(row) > wanted; ++page)
        score_page(context, op, row, page, scores_[row - first]);
    });
    context.pool.for_each(rows, [&](int64_t index, int thread) {
      choose(std::span(scores_[index], complete(first + index)), ranked_[thread],
             std::span(context[op.out][first + index], wanted));
    });
  }
}

}  // namespace sluice::cpu
