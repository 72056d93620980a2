#include <algorithm>
#include <cmath>

#include "backend/cpu/ops.h"
#include "backend/cpu/prefetch.h"
#include "plan/properties.h"

namespace sluice::cpu {
namespace {

constexpr int kRowsAhead = 2;

void turn(float& x, float& y, float cosine, float sine) {
  const float turned = x * cosine - y * sine;
  y = x * sine + y * cosine;
  x = turned;
}

void rotate(const Rope& rope, const float* turns, float* __restrict head) {
  const size_t pairs = rope.frequencies.size();
  if (rope.pairing == Rope::Pairing::Adjacent) {
    for (size_t i = 0; i < pairs; ++i) turn(head[2 * i], head[2 * i + 1], turns[i], turns[pairs + i]);
  } else {
    for (size_t i = 0; i < pairs; ++i) turn(head[i], head[pairs + i], turns[i], turns[pairs + i]);
  }
}

void normalise(const Kernels& kernels, const std::optional<Norm>& norm, const float* in, int size, float* out) {
  if (norm) {
    kernels.rms_norm(in, norm->weight.data(), norm->epsilon, size, out);
  } else {
    std::copy_n(in, size, out);
  }
}

// Normalises a head into `out` and rotates it there.
void prepare_head(const Kernels& kernels, const RopeAndStore& op, const std::optional<Norm>& norm, const float* turns,
                  const float* in, float* out) {
  normalise(kernels, norm, in, op.heads.size, out);
  rotate(op.rope, turns, out);
}

// A token's heads that go with one KV head.
void prefetch_heads(const RopeAndStore& op, int64_t head, const float* qkv, const float* out) {
  const int64_t size = op.heads.size;
  const int64_t queries = op.heads.queries / op.heads.kv * size;
  prefetch_to_read(qkv + head * queries, queries);
  prefetch_to_write(out + head * queries, queries);
  if (!op.stores) return;
  prefetch_to_read(qkv + (op.heads.queries + head) * size, size);
  prefetch_to_read(qkv + (op.heads.queries + op.heads.kv + head) * size, size);
}

// What follows the rotation, for queries that meet these keys.
void finish_queries(const Rope& rope, const CacheView& keys, int position, std::span<float> queries) {
  if (rope.query_period > 0) {
    const int periods = position / rope.query_period;
    const auto scale = static_cast<float>(1 + rope.query_gain * std::log1p(periods));
    for (float& x : queries) x *= scale;
  }
  transform_hadamard(queries, keys.hadamard);
}

const Rope* rope_of(const Op& op) {
  if (const auto* store = std::get_if<RopeAndStore>(&op)) return &store->rope;
  const auto* latent = std::get_if<RopeAndStoreLatent>(&op);
  return latent != nullptr ? &latent->rope : nullptr;
}

}  // namespace

Rotations::Rotations(const Capacity& capacity, Carver& carver) {
  for (const Op& op : capacity.plan.ops) {
    const Rope* rope = rope_of(op);
    if (rope == nullptr) continue;
    const int patches = capacity.plan[properties(op).reads.front()].patches;
    if (find(*rope, patches > 0) != nullptr) continue;
    const int64_t width = 2 * std::ssize(rope->frequencies);
    tables_.push_back({rope, patches > 0, {carver.take<float>(capacity.rows({.patches = patches}) * width), width}});
  }
}

const Rotations::Table* Rotations::find(const Rope& rope, bool is_for_patches) const {
  const auto found = std::ranges::find_if(tables_, [&](const Table& table) {
    return table.is_for_patches == is_for_patches && table.rope->axes == rope.axes &&
           table.rope->magnitude == rope.magnitude && table.rope->frequencies == rope.frequencies;
  });
  return found == tables_.end() ? nullptr : &*found;
}

void Rotations::prepare(const Context& context) const {
  context.pool.for_ranges(std::ssize(context.tokens), 4, [&](int64_t begin, int64_t end, int /*thread*/) {
    for (const auto& [rope, is_for_patches, turns] : tables_) {
      if (is_for_patches != (context.step.pass == Pass::Kind::Image)) continue;
      const size_t pairs = rope->frequencies.size();
      for (int64_t row = begin; row < end; ++row) {
        const Turn turn = context.tokens[row].turn();
        for (size_t i = 0; i < pairs; ++i) {
          const int position = rope->axes.empty() ? turn.position : turn.along(rope->axes[i]);
          // In F32 an angle would be off by a hundredth at the end of a long context.
          const double angle = position * static_cast<double>(rope->frequencies[i]);
          turns[row][i] = static_cast<float>(rope->magnitude * std::cos(angle));
          turns[row][pairs + i] = static_cast<float>(rope->magnitude * std::sin(angle));
        }
      }
    }
  });
}

void Rotations::run(const Context& context, const RopeAndStore& op) const {
  const Rows table = find(op.rope, context.plan[op.qkv].patches > 0)->turns;
  const Rows qkv = context[op.qkv];
  const Rows out = context[op.out];
  const int64_t rows = context.rows(op.qkv);
  const int64_t size = op.heads.size;
  const int ratio = op.heads.queries / op.heads.kv;

  // Head by head, because neighbouring positions of a head share cache lines.
  context.pool.for_ranges(rows * op.heads.kv, 1, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::array<float, kMaxHeadSize> padded;
    std::fill(padded.begin() + size, padded.begin() + round_up(size, kPanelRows), 0.0F);
    for (int64_t index = begin; index < end; ++index) {
      const int64_t row = index % rows;
      const auto head = static_cast<int>(index / rows);
      const float* turns = table[context.token_index(op.qkv, row)];
      if (row + kRowsAhead < rows) prefetch_heads(op, head, qkv[row + kRowsAhead], out[row + kRowsAhead]);
      for (int query = head * ratio; query < (head + 1) * ratio; ++query) {
        prepare_head(context.kernels, op, op.query_norm, turns, qkv[row] + query * size, out[row] + query * size);
      }
      finish_queries(op.rope, op.keys, context.token(op.qkv, row).rope_position(),
                     std::span(out[row] + size * head * ratio, size * ratio));
      if (!op.stores) continue;
      const auto& [run, position, token] = context.tokens[row];
      const float* key = qkv[row] + (op.heads.queries + head) * size;
      prepare_head(context.kernels, op, op.key_norm, turns, key, padded.data());
      transform_hadamard(std::span(padded).first(size), op.keys.hadamard);
      context.page(op.keys, *run, position, head).store_key(context.kernels, position % kPageTokens, padded.data());
      normalise(context.kernels, op.value_norm, key + op.heads.kv * size, op.heads.size, padded.data());
      transform_hadamard(std::span(padded).first(size), op.values.hadamard);
      context.page(op.values, *run, position, head).store_value(context.kernels, position % kPageTokens, padded.data());
    }
  });
}

void Rotations::run(const Context& context, const RopeAndStoreLatent& op) const {
  const Rows turns = find(op.rope)->turns;
  const int width = context.plan[op.out].width;
  const auto rank = static_cast<int>(op.norm.weight.size());
  context.pool.for_ranges(context.rows(op.out), kPanelRows, [&](int64_t begin, int64_t end, int /*thread*/) {
    std::array<float, kMaxHeadSize> padded{};
    for (int64_t row = begin; row < end; ++row) {
      float* out = context[op.out][row];
      std::copy_n(context[op.queries][row], width, out);
      for (int head = 0; head < width; head += op.keys.width) rotate(op.rope, turns[row], out + head + rank);
      finish_queries(op.rope, op.keys, context.tokens[row].rope_position(), std::span(out, width));

      std::copy_n(context[op.latent][row], op.keys.width, padded.data());
      context.kernels.rms_norm(padded.data(), op.norm.weight.data(), op.norm.epsilon, rank, padded.data());
      rotate(op.rope, turns[row], &padded[rank]);
      transform_hadamard(std::span(padded).first(op.keys.width), op.keys.hadamard);
      const auto& [run, position, token] = context.tokens[row];
      context.page(op.keys, *run, position, 0).store_key(context.kernels, position % kPageTokens, padded.data());
    }
  });
}

}  // namespace sluice::cpu
