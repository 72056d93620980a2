// Flash attention. Keys are taken a page at a time within segments that end at fixed positions, and the segments'
// results are merged in order. So a query has the same bits whether one thread does it all or many share its segments.

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "backend/cpu/ops.h"
#include "backend/cpu/prefetch.h"

namespace sluice::cpu {
namespace {

constexpr int kSegmentTokens = 4 * kPageTokens;
// Queries that meet a page together. They are heads of one KV head, for consecutive rows.
constexpr int kBlockQueries = 48;
// The widest step whose segments there is room to share out, at the full context.
constexpr int kSplitTokens = 4;
// With fewer tasks than this for each thread, some would stand idle.
constexpr int kTasksPerThread = 4;
constexpr int kQueriesAhead = 4;

// For each query, its weighted sum of values over some of its keys, followed by the softmax of those.
class Partials {
 public:
  Partials(float* data, int width) : values_{data, stride(width)} {}

  static int64_t stride(int width) { return round_up(width, kPanelRows) + kPanelRows; }

  Rows values() const { return values_; }
  RunningSoftmax& softmax(int query) const { return *reinterpret_cast<RunningSoftmax*>(values_[query] + width()); }

  void clear(int queries) const {
    std::fill_n(values_.data, queries * values_.stride, 0.0F);
    for (int query = 0; query < queries; ++query) softmax(query) = {std::numeric_limits<float>::lowest(), 0};
  }

  void shrink(int query, float factor) const {
    for (float& value : std::span(values_[query], width())) value *= factor;
  }

  // Merging in a segment of which a query saw nothing changes nothing.
  void merge(const Partials& later, int queries) const {
    for (int query = 0; query < queries; ++query) {
      RunningSoftmax& mine = softmax(query);
      const RunningSoftmax theirs = later.softmax(query);
      const float max = std::max(mine.max, theirs.max);
      const float keep = std::exp(mine.max - max);
      const float add = std::exp(theirs.max - max);
      mine = {max, mine.sum * keep + theirs.sum * add};
      std::transform(values_[query], values_[query] + width(), later.values_[query], values_[query],
                     [&](float a, float b) { return a * keep + b * add; });
    }
  }

 private:
  int64_t width() const { return values_.stride - kPanelRows; }

  Rows values_;
};

int first_visible(const Attention& op, int position) {
  return op.window > 0 ? std::max(0, position - op.window + 1) : 0;
}

int last_visible(const Context& context, const Attention& op, const FlatRow& token) {
  const bool sees_run =
      op.visibility == Visibility::Run || (op.visibility == Visibility::Image && token.run->bidirectional);
  return sees_run ? token.position + context.run_around(token).after : token.position;
}

// A bit for each position of the page that begins at `page`, set if the row's chosen blocks let it see that position.
uint64_t chosen_in_page(const Context& context, const ChosenBlocks& blocks, int64_t row, int page) {
  const auto bits = [page](int begin, int end) {
    const int count = std::min(end, page + kPageTokens) - std::max(begin, page);
    return count > 0 ? ~uint64_t{0} >> (kPageTokens - count) << std::max(begin - page, 0) : 0;
  };
  const int end = context.token(blocks.numbers, row).position + 1;
  const int size = blocks.block;
  const float* first = context[blocks.numbers][row];
  const float* last = first + std::min(context.plan[blocks.numbers].width, end / size);
  const int first_block = page / size;
  uint64_t chosen = bits(round_down(end, size), end);
  for (const float* at = std::lower_bound(first, last, static_cast<float>(first_block)); at < last; ++at) {
    const int begin = static_cast<int>(*at) * size;
    if (begin >= page + kPageTokens) break;
    chosen |= bits(begin, begin + size);
  }
  return chosen;
}

}  // namespace

// Queries of one run. For any one KV head, query q is head q % ratio of those that share it, in row q / ratio.
struct FlashAttention::Block {
  int64_t first;
  int queries;
  int begin;  // the keys that any of them sees
  int end;
  int64_t partial;  // where its segments' partials start, in queries

  int first_segment() const { return begin / kSegmentTokens; }
  int segments() const { return ceil_div(end, kSegmentTokens) - first_segment(); }
};

// One thread's work on one block and KV head.
class FlashAttention::Worker {
 public:
  static int64_t scratch_floats(int width) {
    const int64_t page = HeadPage::bytes(Format::F16, width) / int64_t{sizeof(float)};
    return kBlockQueries * (2 * kPageTokens + 3 * Partials::stride(width)) + 2 * page;
  }

  Worker(const Context& context, const Attention& op, const Block& block, int head, float* scratch)
      : context_(context),
        op_(op),
        block_(block),
        head_(head),
        ratio_(op.heads.queries / op.heads.kv),
        scores_{scratch, kPageTokens},
        queries_{scores_[kBlockQueries], Partials::stride(op.heads.size)},
        segment_(queries_[kBlockQueries], op.values.width),
        total_(segment_.values()[kBlockQueries], op.values.width),
        spare_{total_.values()[kBlockQueries], kPageTokens} {}

  void attend_all() const {
    load_queries();
    total_.clear(block_.queries);
    for (int segment = 0; segment < block_.segments(); ++segment) {
      attend(segment, segment_);
      total_.merge(segment_, block_.queries);
    }
    finish();
  }

  void attend_segment(int segment, float* partials) const {
    load_queries();
    attend(segment, shared(segment, partials));
  }

  void merge_segments(float* partials) const {
    total_.clear(block_.queries);
    for (int segment = 0; segment < block_.segments(); ++segment)
      total_.merge(shared(segment, partials), block_.queries);
    finish();
  }

 private:
  const FlatRow& token(int query) const { return context_.token(op_.out, (block_.first + query) / ratio_); }

  int64_t query_head(int query) const { return int64_t{head_} * ratio_ + (block_.first + query) % ratio_; }

  float* head_in(Value value, int query) const {
    const Rows rows = context_[value];
    return rows[(block_.first + query) / ratio_] + query_head(query) * (rows.stride / op_.heads.queries);
  }

  Partials shared(int segment, float* partials) const {
    const int64_t query =
        (block_.partial + int64_t{segment} * block_.queries) * op_.heads.kv + int64_t{head_} * block_.queries;
    return {partials + query * Partials::stride(op_.values.width), op_.values.width};
  }

  void load_queries() const {
    for (int query = 0; query < block_.queries; ++query) {
      if (query + kQueriesAhead < block_.queries)
        prefetch_to_read(head_in(op_.queries, query + kQueriesAhead), op_.heads.size);
      const float* in = head_in(op_.queries, query);
      std::transform(in, in + op_.heads.size, queries_[query], [scale = op_.scale](float x) { return x * scale; });
    }
  }

  // Finds what each query sees of the page. Returns whether any sees something.
  bool narrow_to_chosen(int page, std::span<uint64_t> chosen, HeadPage::Visit& visit) const {
    uint64_t any = 0;
    for (int query = 0; query < block_.queries; ++query) {
      const int64_t line = block_.first + query;
      const bool is_new_row = query == 0 || line % ratio_ == 0;
      chosen[query] = is_new_row ? chosen_in_page(context_, *op_.blocks, line / ratio_, page) : chosen[query - 1];
      any |= chosen[query];
    }
    visit.begin = std::countr_zero(any);
    visit.end = kPageTokens - std::countl_zero(any);
    return any != 0;
  }

  void attend(int segment, const Partials& partials) const {
    const Kernels& kernels = context_.kernels;
    const Run& run = *token(0).run;
    const int start = (block_.first_segment() + segment) * kSegmentTokens;
    const int stop = std::min(start + kSegmentTokens, block_.end);
    std::array<int, kBlockQueries> begins;
    std::array<int, kBlockQueries> ends;
    for (int query = 0; query < block_.queries; ++query) {
      begins[query] = first_visible(op_, token(query).position);
      ends[query] = last_visible(context_, op_, token(query)) + 1;
    }
    // Room for a page of keys and one of values, in forms that the cache does not hold.
    auto* key_room = reinterpret_cast<std::byte*>(spare_[kBlockQueries]);
    std::byte* value_room = key_room + HeadPage::bytes(Format::F16, op_.heads.size);

    partials.clear(block_.queries);
    for (int page = std::max(start, round_down(block_.begin, kPageTokens)); page < stop; page += kPageTokens) {
      HeadPage::Visit visit{kernels, block_.queries, std::max(block_.begin - page, 0),
                            std::min(stop - page, kPageTokens), spare_};
      std::array<uint64_t, kBlockQueries> chosen;
      if (op_.blocks && !narrow_to_chosen(page, chosen, visit)) continue;
      HeadPage values = context_.page(op_.values, run, page, head_);
      const HeadPage keys =
          context_.page(op_.keys, run, page, head_).unpacked(kernels, key_room, HeadPage::Holds::Keys);
      keys.score(visit, queries_, scores_, values);
      for (int query = 0; query < block_.queries; ++query) {
        for (int key = 0; op_.blocks && key < kPageTokens; ++key) {
          if ((chosen[query] >> key & 1) == 0) scores_[query][key] = -std::numeric_limits<float>::infinity();
        }
        const float shrink = kernels.weigh_page(scores_[query], begins[query] - page, ends[query] - page, op_.softcap,
                                                partials.softmax(query));
        if (shrink != 1) partials.shrink(query, shrink);
      }
      values = op_.values.slot == op_.keys.slot ? keys.keys_as_values(op_.values.width, visit.end, value_room)
                                                : values.unpacked(kernels, value_room, HeadPage::Holds::Values);
      const int next = std::min(page + kPageTokens, block_.end - 1);
      values.mix(visit, scores_, partials.values(), context_.page(op_.keys, run, next, head_));
    }
  }

  void finish() const {
    for (int query = 0; query < block_.queries; ++query) {
      if (query + kQueriesAhead < block_.queries)
        prefetch_to_write(head_in(op_.out, query + kQueriesAhead), op_.values.width);
      const float* sums = total_.values()[query];
      const auto [max, total] = total_.softmax(query);
      const float inverse = 1 / (op_.sinks.empty() ? total : total + std::exp(op_.sinks[query_head(query)] - max));
      std::transform(sums, sums + op_.values.width, head_in(op_.out, query), [&](float sum) { return sum * inverse; });
    }
  }

  const Context& context_;
  const Attention& op_;
  const Block& block_;
  int head_;
  int ratio_;
  Rows scores_;
  Rows queries_;
  Partials segment_;
  Partials total_;
  Rows spare_;
};

FlashAttention::FlashAttention(const Capacity& capacity, Carver& carver) {
  int ratio = 0;
  int width = 0;
  int64_t token_floats = 0;
  for (const Op& op : capacity.plan.ops) {
    const auto* attention = std::get_if<Attention>(&op);
    if (attention == nullptr) continue;
    const Heads& heads = attention->heads;
    ratio = std::max(ratio, heads.queries / heads.kv);
    width = std::max(width, heads.size);
    token_floats = std::max(token_floats, heads.queries * Partials::stride(heads.size));
  }
  blocks_ = carver.take<Block>(capacity.token_rows() * ceil_div(ratio, kBlockQueries));
  scratch_ = {carver.take<float>(capacity.threads * Worker::scratch_floats(width)), Worker::scratch_floats(width)};
  partial_floats_ = kSplitTokens * token_floats * ceil_div(int64_t{capacity.limits.positions}, kSegmentTokens);
  partials_ = carver.take<float>(partial_floats_);
}

void FlashAttention::run(const Context& context, const Attention& op) const {
  const int ratio = op.heads.queries / op.heads.kv;
  int64_t blocks = 0;
  int64_t partials = 0;
  int segments = 0;
  int64_t first = 0;
  const auto token = [&](int64_t row) -> const FlatRow& { return context.token(op.out, row); };
  int64_t rows = 0;
  for (const Run& run : context.step.runs) {
    while (rows < context.rows(op.out) && token(rows).run == &run) ++rows;
    for (const int64_t last = rows * ratio; first < last;) {
      const auto queries = static_cast<int>(std::min<int64_t>(kBlockQueries, last - first));
      const Block block{first, queries, first_visible(op, token(first / ratio).position),
                        last_visible(context, op, token((first + queries - 1) / ratio)) + 1, partials};
      blocks_[blocks++] = block;
      segments = std::max(segments, block.segments());
      partials += int64_t{block.segments()} * queries;
      first += queries;
    }
  }

  // A head's blocks follow each other, so that they find its pages in the processor's cache; the longest go first.
  const int64_t tasks = blocks * op.heads.kv;
  const auto block_of = [&](int64_t task) -> const Block& { return blocks_[blocks - 1 - task % blocks]; };
  const auto worker = [&](int64_t task, int thread) {
    return Worker(context, op, block_of(task), static_cast<int>(task / blocks), scratch_[thread]);
  };
  const bool split = segments > 1 && tasks < int64_t{kTasksPerThread} * (context.pool.size() - 1) &&
                     partials * op.heads.kv * Partials::stride(op.heads.size) <= partial_floats_;
  if (!split) return context.pool.for_each(tasks, [&](int64_t task, int thread) { worker(task, thread).attend_all(); });

  context.pool.for_each(tasks * segments, [&](int64_t index, int thread) {
    const auto segment = static_cast<int>(index / tasks);
    if (segment < block_of(index % tasks).segments()) worker(index % tasks, thread).attend_segment(segment, partials_);
  });
  context.pool.for_each(tasks, [&](int64_t task, int thread) { worker(task, thread).merge_segments(partials_); });
}

}  // namespace sluice::cpu
