#include "backend/cuda/gqa.h"

#include <cmath>

#include "backend/cuda/arena.h"
#include "backend/cuda/device/card.h"
#include "backend/cuda/ops/attention.h"
#include "backend/cuda/ops/rope_and_store.h"

namespace sluice::cuda {
namespace {

constexpr int64_t kElementBytes = 2;

Heads heads_of(const sluice_gqa_args& args) { return {args.heads, args.kv_heads, args.head_size}; }

struct Workspace {
  std::byte* queries;
  DecodeWorkspace decode;

  Workspace(const sluice_gqa_args& args, Arena& arena)
      : queries(arena.take(kElementBytes * args.batch * args.tokens * args.heads * args.head_size)) {
    if (args.tokens != 1) return;
    decode = {arena.take(DecodeWorkspace::ticket_bytes(heads_of(args), args.batch)),
              arena.take(DecodeWorkspace::partial_bytes(heads_of(args), args.batch))};
  }
};

HeadCache contiguous_cache(const sluice_gqa_args& args, const void* data, int capacity) {
  const int64_t head_bytes = kElementBytes * capacity * args.head_size;
  // The past is only read, but one view serves both caches.
  return {static_cast<std::byte*>(const_cast<void*>(data)), args.kv_heads * head_bytes, head_bytes, args.head_size};
}

std::array<HeadSource, 3> sources_of(const sluice_gqa_args& args) {
  const int64_t query_width = int64_t{args.heads} * args.head_size;
  const int64_t kv_width = int64_t{args.kv_heads} * args.head_size;
  const bool packed = args.k == nullptr;
  const auto source = [&](const void* separate, int64_t width, int64_t packed_offset, const void* norm) {
    return HeadSource{.rows = packed ? static_cast<const std::byte*>(args.q) + packed_offset * kElementBytes : separate,
                      .pitch = packed ? query_width + 2 * kv_width : width,
                      .norm = norm,
                      .epsilon = args.norm_epsilon,
                      .norm_size = args.head_size};
  };
  return {source(args.q, query_width, 0, args.q_norm), source(args.k, kv_width, query_width, args.k_norm),
          source(args.v, kv_width, query_width + kv_width, nullptr)};
}

}  // namespace

size_t gqa_workspace_size(const sluice_gqa_args& args) {
  Arena counter;
  const Workspace workspace(args, counter);
  return counter.used();
}

void gqa(const sluice_gqa_args& args, const BackendOptions& options) {
  const Queue queue{static_cast<cudaStream_t>(args.stream), Card::current(options).gpu};
  Arena arena(static_cast<std::byte*>(args.workspace));
  const Workspace workspace(args, arena);
  const Heads heads = heads_of(args);
  const Sequences sequences{.count = args.batch,
                            .tokens = args.tokens,
                            .capacity = args.present_capacity,
                            .past = args.past_lengths,
                            .total = args.total_lengths};
  const KvCache cache{contiguous_cache(args, args.present_k, args.present_capacity),
                      contiguous_cache(args, args.present_v, args.present_capacity),
                      args.dtype == SLUICE_F16 ? ElementType::F16 : ElementType::BF16};
  const Operand queries{.data = workspace.queries, .pitch = args.heads * args.head_size};
  const Operand out{.data = static_cast<std::byte*>(args.out), .pitch = queries.pitch};

  const auto carry_over = [&](const void* past, const HeadCache& present) {
    if (past == nullptr || past == present.data) return;
    copy_past(queue, {sequences, args.kv_heads, args.past_capacity, contiguous_cache(args, past, args.past_capacity),
                      present});
  };
  carry_over(args.past_k, cache.keys);
  carry_over(args.past_v, cache.values);
  const bool splits = args.tokens == 1 && options.enabled(Feature::FlashDecode);
  if (splits) {
    check(cudaMemsetAsync(workspace.decode.tickets, 0, DecodeWorkspace::ticket_bytes(heads, args.batch), queue.stream),
          "clearing the workspace");
  }

  const RopeArgs rope{.sequences = sequences,
                      .heads = heads,
                      .sources = sources_of(args),
                      .rotation = {.pairs = args.cos != nullptr ? args.rotary_size / 2 : 0,
                                   .adjacent = args.rotary_interleaved != 0,
                                   .cos = args.cos,
                                   .sin = args.sin,
                                   .positions = args.position_ids},
                      .cache = cache,
                      .queries = queries,
                      .padded_output = out};
  // Fenced, because the kernels read the lengths before they wait, and the caller's last kernel may have written those.
  if (options.enabled(Feature::Fusion)) {
    rope_and_store(queue.fenced(), rope);
  } else {
    rope_and_store_unfused(queue, rope);
  }

  const AttentionArgs attention{
      .sequences = sequences,
      .heads = heads,
      .cache = cache,
      .queries = queries,
      .out = out,
      .out_element = cache.element,
      .scale = args.scale != 0 ? args.scale : 1 / std::sqrt(static_cast<float>(args.head_size)),
      .softcap = args.softcap,
      .window = args.window,
      .value_size = args.head_size};
  if (splits) return decode_attention(queue, attention, workspace.decode);
  prompt_attention(queue, attention);
}

}  // namespace sluice::cuda
