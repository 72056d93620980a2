#include "backend/cuda/ngram_tables.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <thread>

#include "backend/cuda/lowering.h"
#include "backend/cuda/ops/ngrams.h"
#include "base/machine.h"
#include "base/thread_pool.h"

namespace sluice::cuda {

struct NgramTables::Table {
  int op;
  int pool;
  NgramTable rows;
  NgramArgs fixed;
  PinnedMemory pinned;

  NgramArgs arguments(const Batch& batch) const {
    NgramArgs args = fixed;
    args.sequences = batch.of(ValueInfo::Rows::Tokens, pool);
    args.tokens = batch.tokens;
    args.rows = batch.shape.rows;
    return args;
  }
};

class NgramTables::Reader {
 public:
  explicit Reader(const std::vector<Table>& tables)
      : tables_(tables), pool_(std::min(usable_processors(), kMostThreads)), thread_([this] { serve(); }) {}
  ~Reader() {
    steps_ = kStopping;
    steps_.notify_one();
    thread_.join();
  }
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;

  void count_steps(int more) {
    if (steps_.fetch_add(more) == 0) steps_.notify_one();
  }

 private:
  static constexpr int kMostThreads = 16;
  static constexpr int kStopping = -1;

  void serve() {
    for (steps_.wait(0); steps_ != kStopping; steps_.wait(0)) {
      for (const Table& table : tables_) {
        const NgramExchange& exchange = table.fixed.exchange;
        const std::atomic_ref pending(exchange.flags->pending);
        if (pending.load(std::memory_order_acquire) == 0) continue;
        table.rows.read(pool_, exchange.ngrams, exchange.flags->rows, exchange.rows);
        pending.store(0, std::memory_order_release);
      }
      std::this_thread::yield();
    }
  }

  const std::vector<Table>& tables_;
  ThreadPool pool_;
  std::atomic<int> steps_ = 0;  // in flight
  std::thread thread_;
};

NgramTables::NgramTables(const Plan& plan, const Limits& limits, const PagedCache& cache, const Arena& workspace) {
  if (workspace.counting()) return;
  const int64_t rows = std::max(limits.prompt_rows, bucket_for(limits.generated_rows));
  for (int index = 0; index < std::ssize(plan.ops); ++index) {
    const auto* op = std::get_if<NgramEmbed>(&plan.ops[index]);
    if (op == nullptr) continue;
    NgramArgs args{.order = op->hash.order(), .history = cache[{op->slot}], .width = plan[op->out].width};
    const auto lay_out = [&](Arena arena) {
      args.exchange = {arena.take<NgramExchange::Flags>(1), arena.take<Ngram>(rows),
                       arena.take<float>(rows * args.width)};
      return arena.used();
    };
    PinnedMemory pinned = allocate_pinned(lay_out({}));
    std::memset(pinned.get(), 0, lay_out(Arena(pinned.get())));
    tables_.push_back({index, plan.slots[op->slot].pool, NgramTable(plan, *op), args, std::move(pinned)});
  }
  if (!tables_.empty()) reader_ = std::make_unique<Reader>(tables_);
}

NgramTables::~NgramTables() = default;

void NgramTables::expect_step() {
  if (reader_) reader_->count_steps(1);
}

void NgramTables::finish_step() {
  if (reader_) reader_->count_steps(-1);
}

void NgramTables::ask(const Batch& batch, OpRange ops) const {
  for (const Table& table : tables_) {
    if (ops.contains(table.op)) ask_for_ngram_rows(batch.queue, table.arguments(batch));
  }
}

void NgramTables::take(const Batch& batch, int op, float* out) const {
  NgramArgs args = std::ranges::find(tables_, op, &Table::op)->arguments(batch);
  args.out = out;
  take_ngram_rows(batch.queue, args);
}

Stage lower(Lowering& lowering, const NgramEmbed& op) {
  return {{"rows from the file", "rows from the file"},
          [&tables = lowering.ngrams, index = lowering.op, out = lowering.floats(op.out)](const Batch& batch) {
            tables.take(batch, index, out);
          }};
}

}  // namespace sluice::cuda
