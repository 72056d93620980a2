#include "backend/common/ngram_table.h"

#include <algorithm>
#include <functional>

#include "base/thread_pool.h"

namespace sluice {
namespace {

// A multiple of every format's block. A longer row is read in pieces.
constexpr int64_t kPieceColumns = 1024;

void decode_row(const Weight& weight, const MappedFile* file, const std::byte* row, float* out) {
  std::array<std::byte, kPieceColumns * sizeof(float)> copy;
  for (int64_t first = 0; first < weight.columns; first += kPieceColumns) {
    const std::span values(out + first, std::min(kPieceColumns, weight.columns - first));
    const std::span stored(row + stored_bytes(weight.format, first), stored_bytes(weight.format, std::ssize(values)));
    if (file != nullptr) file->copy(stored, copy.data());
    decode(weight.format, file != nullptr ? copy.data() : stored.data(), values);
    for (float& value : values) value *= weight.scale;
  }
}

}  // namespace

NgramTable::NgramTable(const Plan& plan, const NgramEmbed& op) : hash_(op.hash) {
  int64_t first_row = 0;
  for (const Weight& weight : op.table) {
    const auto file = std::ranges::find_if(plan.files, [&](const MappedFile* each) {
      const std::span<const std::byte> bytes = each->bytes();
      return std::less_equal{}(bytes.data(), weight.data) && std::less{}(weight.data, bytes.data() + bytes.size());
    });
    parts_.push_back({&weight, file != plan.files.end() ? *file : nullptr, first_row});
    first_row += weight.rows;
  }
}

// Calls visit(part, the row's bytes) for each head in turn.
void NgramTable::for_each_row(const Ngram& ngram, const auto& visit) const {
  const size_t heads_per_order = hash_.heads.size() / (hash_.order() - 1);
  uint64_t hash = ngram[0] * hash_.multipliers[0];
  bool is_cut = false;
  for (int back = 1; back < hash_.order(); ++back) {
    is_cut = is_cut || ngram[back] == kBeforeStart || ngram[back] == hash_.boundary;
    hash ^= (is_cut ? hash_.boundary : ngram[back]) * hash_.multipliers[back];
    for (const NgramHash::Head& head : std::span(hash_.heads).subspan((back - 1) * heads_per_order, heads_per_order)) {
      const int64_t row = head.first_row + static_cast<int64_t>(hash % head.rows);
      const Part& part = *(std::ranges::upper_bound(parts_, row, {}, &Part::first_row) - 1);
      visit(part, part.weight->row(row - part.first_row));
    }
  }
}

// All rows are asked for before the first is awaited, so that a disk fetches them together.
void NgramTable::read(const Ngram& ngram, float* out) const {
  for_each_row(ngram, [](const Part& part, const std::byte* row) {
    if (part.file != nullptr) part.file->read_ahead({row, static_cast<size_t>(part.weight->row_bytes())});
  });
  for_each_row(ngram, [&](const Part& part, const std::byte* row) {
    decode_row(*part.weight, part.file, row, out);
    out += part.weight->columns;
  });
}

void NgramTable::read(ThreadPool& pool, const Ngram* ngrams, int count, float* out) const {
  const int64_t width = std::ssize(hash_.heads) * parts_.front().weight->columns;
  pool.for_each(count, [&](int64_t row, int /*thread*/) { read(ngrams[row], out + row * width); });
}

}  // namespace sluice
